"""The pair kernels as operators, with their shapes and autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from axialformer.backends.cpu.ops import schema_of


class PairCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    features: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    offsets: Tensor
    keys: Tensor
    order: Tensor
    seed: Tensor | None
    gaps: bool
    dropout: float


def _empty_result(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape, dtype=torch.float32)


def _forward(*arguments: Any) -> Tensor:
    from axialformer.backends.cpu import pair_launch

    result = _empty_result(*arguments)
    pair_launch.forward(PairCall(*arguments), result)
    return result


def _empty_grads(gradient: Tensor, features_need: bool, bias_needs: bool, *arguments: Any) -> list[Tensor]:
    call = PairCall(*arguments)
    (_, heads, size), pairs = call.query.shape, call.keys.shape[0]
    pair_dim = 0 if call.features is None else call.features.shape[1]
    shapes = [
        call.query.shape,
        (call.key.shape[0], heads, 2, size),
        (pairs if features_need else 0, pair_dim),
    ]
    return [
        gradient.new_empty(shape)
        for shape in (*shapes, (heads, 2, size, pair_dim), (pairs if bias_needs else 0, heads))
    ]


def _backward(gradient: Tensor, features_need: bool, bias_needs: bool, *arguments: Any) -> list[Tensor]:
    from axialformer.backends.cpu import pair_launch

    return pair_launch.backward(PairCall(*arguments), gradient, features_need, bias_needs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-2])
    ctx.settings = inputs[-2:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    tensors, needs = ctx.saved_tensors, ctx.needs_input_grad
    query, held, *rest = _backward_op(gradient, needs[3], needs[5], *tensors, *ctx.settings)
    grads = zip((query, *held.unbind(2), *rest), tensors, needs, strict=False)
    return *(grad.sum_to_size(tensor.shape) if needed else None for grad, tensor, needed in grads), *[
        None
    ] * 6


_SCHEMA = schema_of(PairCall)
attend = torch.library.custom_op(
    "axialformer::cpu_pairs", _forward, mutates_args=(), schema=f"({_SCHEMA}) -> Tensor"
)
_backward_op = torch.library.custom_op(
    "axialformer::cpu_pairs_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor gradient, bool features_need, bool bias_needs, {_SCHEMA}) -> Tensor[]",
)
attend.register_fake(_empty_result)
_backward_op.register_fake(_empty_grads)
attend.register_autograd(_differentiate, setup_context=_save)
