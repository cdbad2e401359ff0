"""The kernels as PyTorch operators, with their shapes and autograd."""

from typing import Any

import torch
from torch import Tensor

from axialformer.backends.triton import launch
from axialformer.dropout import Dropout
from axialformer.plan.patterns import Pattern, Sequences


def _call(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> launch.Attention:
    """Put an operator's flat arguments together again."""
    bias, query_rows, key_rows, first, end, seed, rate, query_gaps, key_gaps, shared = rest
    sequences = Sequences(query_rows, query_gaps), Sequences(key_rows, key_gaps, shared=shared)
    dropout = None if seed is None else Dropout(rate, seed)
    return launch.Attention(query, key, value, Pattern(*sequences, first, end, bias), dropout)


def _empty_results(*arguments: Any) -> list[Tensor]:
    call = _call(*arguments)
    query, count = call.query, 2 if call.pattern.bias is None else 3
    statistics = [query.new_empty(call.logits_shape()[:4], dtype=torch.float32) for _ in range(count)]
    return [query.new_empty(query.shape), *statistics]


def _empty_grads(bias_needs_grad: bool, tensors: list[Any], *_: object) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[: 3 + bias_needs_grad]]


@torch.library.custom_op("axialformer::triton_attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    query_rows: Tensor,
    key_rows: Tensor,
    first: Tensor | None,
    end: Tensor | None,
    seed: Tensor | None,
    rate: float,
    query_gaps: bool,
    key_gaps: bool,
    shared: bool,
) -> list[Tensor]:
    """Return the output, then the peak, the inverse total and, with a bias, the shift."""
    tensors = query, key, value, bias, query_rows, key_rows, first, end, seed
    results = _empty_results(*tensors, rate, query_gaps, key_gaps, shared)
    launch.forward(_call(*tensors, rate, query_gaps, key_gaps, shared), results)
    return results


@torch.library.custom_op("axialformer::triton_attention_backward", mutates_args=())
def attention_backward(
    bias_needs_grad: bool,
    tensors: list[Tensor | None],
    rate: float,
    query_gaps: bool,
    key_gaps: bool,
    shared: bool,
    results: list[Tensor],
    output_grad: Tensor,
) -> list[Tensor]:
    """Return the gradients of the query, key and value, followed by that of the bias if it needs one."""
    arguments: list[Any] = [*tensors, rate, query_gaps, key_gaps, shared]
    grads = _empty_grads(bias_needs_grad, tensors)
    launch.backward(_call(*arguments)._replace(output_grad=output_grad), results, grads)
    return grads


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.options = inputs[9:]
    ctx.save_for_backward(*inputs[:9], *output)
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, result_grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved = list(ctx.saved_tensors)
    grads = attention_backward(ctx.needs_input_grad[3], saved[:9], *ctx.options, saved[9:], result_grads[0])
    return (*grads, *[None] * (13 - len(grads)))


attention.register_fake(_empty_results)
attention_backward.register_fake(_empty_grads)
attention.register_autograd(_backward, setup_context=_save)
