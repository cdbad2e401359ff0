"""The kernels for listed pairs as PyTorch operators, with their shapes and autograd."""

from typing import Any

import torch
from torch import Tensor

from axialformer.backends.triton import pair_launch
from axialformer.backends.triton.pair_launch import PairAttention


def _empty_results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(*query.shape[:2], 2, dtype=torch.float32)


def _empty_grads(wanted: list[int], tensors: list[Any], *_: object) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in wanted]


@torch.library.custom_op("axialformer::triton_pair_attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    features: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    offsets: Tensor,
    order: Tensor,
    seed: Tensor | None,
    rate: float,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the peak and inverse total of each query and head."""
    call = PairAttention(query, key, value, features, weight, bias, queries, keys, offsets, order, seed, rate)
    results = _empty_results(query)
    pair_launch.forward(call, *results)
    return results


@torch.library.custom_op("axialformer::triton_pair_attention_backward", mutates_args=())
def attention_backward(
    wanted: list[int],
    tensors: list[Tensor | None],
    rate: float,
    output: Tensor,
    statistics: Tensor,
    output_grad: Tensor,
) -> list[Tensor]:
    """Return the gradients of the tensors at the ``wanted`` indices."""
    grads = _empty_grads(wanted, tensors)
    named = {PairAttention._fields[index]: grad for index, grad in zip(wanted, grads, strict=True)}
    pair_launch.backward(PairAttention._make([*tensors, rate]), output, statistics, output_grad, named)
    return grads


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.rate = inputs[-1]
    ctx.save_for_backward(*inputs[:-1], *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, output_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, output, statistics = ctx.saved_tensors
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]
    grads = iter(attention_backward(wanted, tensors, ctx.rate, output, statistics, output_grad))
    return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


attention.register_fake(_empty_results)
attention_backward.register_fake(_empty_grads)
attention.register_autograd(_backward, setup_context=_save)
