"""The kernels as PyTorch operators, with their shapes and autograd."""

from typing import Any

import torch
from torch import Tensor

from axialformer.kernels import launch
from axialformer.pattern import Pattern


def _empty_results(query: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    batch, groups, queries, heads, _head_dim = query.shape
    peak = query.new_empty(batch, groups, heads, queries, dtype=torch.float32)
    return torch.empty_like(query), peak, torch.empty_like(peak)


def _empty_grads(
    bias_needs_grad: bool, query: Tensor, key: Tensor, value: Tensor, pattern: list[Tensor | None], *_: object
) -> list[Tensor]:
    bias = Pattern(*pattern).bias
    grads = [torch.empty_like(tensor) for tensor in (query, key, value)]
    return [*grads, bias.new_empty(bias.shape)] if bias is not None and bias_needs_grad else grads


@torch.library.custom_op("axialformer::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_mask: Tensor | None,
    key_mask: Tensor | None,
    first: Tensor | None,
    end: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, dense and in the query's axis order, and two statistics for the backward pass."""
    pattern = Pattern(query_mask, key_mask, first, end, bias)
    results = _empty_results(query)
    launch.forward(launch.Attention(query, key, value, pattern, seed, dropout), *results)
    return results


@torch.library.custom_op("axialformer::attention_backward", mutates_args=())
def attention_backward(
    bias_needs_grad: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: list[Tensor | None],
    seed: Tensor | None,
    dropout: float,
    results: list[Tensor],
    output_grad: Tensor,
) -> list[Tensor]:
    """Return the gradients of the query, key and value, followed by that of the bias if it needs one."""
    call = launch.Attention(query, key, value, Pattern(*pattern), seed, dropout, output_grad)
    grads = _empty_grads(bias_needs_grad, query, key, value, pattern)
    launch.backward(call, results, grads)
    return grads


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.dropout = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, output_grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    output, peak, inverse_total, query, key, value, *pattern, seed = ctx.saved_tensors
    results, bias_needs_grad = [output, peak, inverse_total], ctx.needs_input_grad[7]
    grads = attention_backward(
        bias_needs_grad, query, key, value, pattern, seed, ctx.dropout, results, output_grad
    )
    return (*grads[:3], *Pattern(bias=grads[3] if bias_needs_grad else None), None, None)


attention.register_fake(_empty_results)
attention_backward.register_fake(_empty_grads)
attention.register_autograd(_backward, setup_context=_save)
