"""The kernel as a differentiable function, and as operators for the tools that must see inside a call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from axialformer.backends.cpu.job import NOTHING, SELF
from axialformer.plan.modes import constant


class Call(NamedTuple):
    """A sublayer, or any part of one: a stage with no weights is left out.

    ``x`` is ``(rows, dim)``, or for attention alone the ``(rows, heads, head_dim)`` queries.
    """

    x: Tensor
    key: Tensor | None = None
    value: Tensor | None = None
    bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    inward_weight: Tensor | None = None
    inward_bias: Tensor | None = None
    outward_weight: Tensor | None = None
    outward_bias: Tensor | None = None
    # The rest have no gradient.
    query_rows: Tensor | None = None
    key_rows: Tensor | None = None
    first: Tensor | None = None
    end: Tensor | None = None
    reads: Tensor | None = None
    turns: Tensor | None = None
    seed: Tensor | None = None
    core: int = NOTHING
    heads: int = 1
    shared: bool = False
    residual: bool = False
    epsilon: float = 0.0
    weight_dropout: float = 0.0
    update_dropout: float = 0.0

    def weights(self) -> tuple[Any, ...]:
        return self[4:_DIFFERENTIABLE]


_DIFFERENTIABLE, _TENSORS = Call._fields.index("query_rows"), Call._fields.index("core")


def schema_of(arguments: type) -> str:
    kinds = {int: "int", bool: "bool", float: "float", Tensor: "Tensor"}
    return ", ".join(
        f"{kinds.get(kind, 'Tensor?')} {name}" for name, kind in arguments.__annotations__.items()
    )


_SCHEMA = schema_of(Call)


def _empty_results(saves: bool, *arguments: Any, in_place: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and for attention's backward pass its mixed values and two numbers for each head."""
    call = Call(*arguments)
    x, rows = call.x, call.x.shape[0] if saves and call.core >= SELF else 0
    result = x if in_place else x.new_empty(x.shape, dtype=torch.float32)
    mixed = result.new_empty((0 if call.inward_weight is None else rows, x.shape[1]))
    return result, mixed, result.new_empty((rows, call.heads, 2))


def _forward(saves: bool, *arguments: Any, in_place: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    from axialformer.backends.cpu import launch

    results = _empty_results(saves, *arguments, in_place=in_place)
    launch.forward(Call(*arguments), *results)
    return results


def _empty_grads(
    gradient: Tensor, mixed: Tensor, statistics: Tensor, needs: list[bool], *arguments: Any
) -> list[Tensor]:
    call = Call(*arguments)
    keys = 0 if call.key is None else (*call.key.shape[:2], 2, call.key.shape[2])
    bias = call.bias.shape if call.bias is not None and needs[0] else 0
    weights = sum(weight.numel() for weight in call.weights() if weight is not None)
    return [statistics.new_empty(shape) for shape in (call.x.shape, keys, bias, weights)]


def _backward(
    gradient: Tensor, mixed: Tensor, statistics: Tensor, needs: list[bool], *arguments: Any
) -> list[Tensor]:
    from axialformer.backends.cpu import launch

    return launch.backward(Call(*arguments), gradient, mixed, statistics, needs)


_forward_op = torch.library.custom_op(
    "axialformer::cpu_sublayer",
    _forward,
    mutates_args=(),
    schema=f"(bool saves, {_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
_backward_op = torch.library.custom_op(
    "axialformer::cpu_sublayer_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor mixed, Tensor statistics, bool[] needs, {_SCHEMA}) -> Tensor[]",
)


def _is_watched() -> bool:
    """Whether a compiler or a dispatch mode must see an operator, which costs as much as a tiny sublayer."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    call, (result, mixed, statistics) = Call(*inputs[1:]), output
    alone = call.core >= SELF and call.inward_weight is None
    ctx.save_for_backward(result if alone else mixed, statistics, *call[:_TENSORS])
    ctx.settings = call[_TENSORS:]
    ctx.mark_non_differentiable(mixed, statistics)
    ctx.set_materialize_grads(False)


class _Final(torch.autograd.Function):
    """Ties a gradient to all that it came from, so that differentiating it again cannot pass unnoticed."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError('our CPU kernels have no second derivative: use backend="reference"')


def _differentiate(ctx: Any, gradient: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * (1 + len(Call._fields))
    mixed, statistics, *tensors = ctx.saved_tensors
    call, needs = Call(*tensors, *ctx.settings), ctx.needs_input_grad[1 : 1 + _DIFFERENTIABLE]
    function = _backward_op if _is_watched() else _backward
    with torch.no_grad():
        results = function(gradient, mixed, statistics, list(needs[3:]), *call)
    if torch.is_grad_enabled():
        results = [_Final.apply(each, gradient, *call[:_DIFFERENTIABLE]) for each in results]
    x, keys, bias, weights = results
    grads = [x, *((None, None) if call.key is None else keys.unbind(2)), bias]
    grads += weights.split_with_sizes([0 if weight is None else weight.numel() for weight in call.weights()])
    wanted = (
        grad.view_as(tensor) if needed else None
        for grad, tensor, needed in zip(grads, call, needs, strict=False)
    )
    return None, *wanted, *[None] * (len(call) - _DIFFERENTIABLE)


_forward_op.register_fake(_empty_results)
_backward_op.register_fake(_empty_grads)
_forward_op.register_autograd(_differentiate, setup_context=_save)


class _Sublayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_differentiate)


def run(call: Call, spent: bool = False) -> Tensor:
    """Return the result in float32. If ``x`` is ``spent`` it may be written there, where pages are mapped."""
    if torch.compiler.is_compiling():
        call = Call(*call[:-3], *[constant(each) for each in call[-3:]])
    saves = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in call[:_DIFFERENTIABLE]
    )
    if _is_watched() or saves:
        return (_forward_op if _is_watched() else _Sublayer.apply)(saves, *call)[0]
    return _forward(
        False, *call, in_place=spent and call.x.dtype == torch.float32 and call.x.is_contiguous()
    )[0]
