"""The kernel as a differentiable function, and as operators for the tools that must see inside a call."""

import importlib
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from axialformer.backends.cpu.job import NOTHING, SELF
from axialformer.plan.modes import constant, is_watched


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


@cache
def _launcher() -> Any:
    return importlib.import_module("axialformer.backends.cpu.launch")  # and with it Numba


def _empty_result(call: Call) -> Tensor:
    x, weight = call.x, call.inward_weight if call.outward_weight is None else None
    return x.new_empty(x.shape if weight is None else (x.shape[0], weight.shape[0]), dtype=torch.float32)


def _empty_results(saves: bool, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and for attention's backward pass its mixed values and two numbers for each head."""
    x, rows = call.x, call.x.shape[0] if saves and call.core >= SELF else 0
    result = _empty_result(call)
    mixed = result.new_empty((0 if call.inward_weight is None else rows, x.shape[1]))
    return result, mixed, result.new_empty((rows, call.heads, 2))


def _forward(saves: bool, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    results = _empty_results(saves, call)
    _launcher().forward(call, results[0], results[1:])
    return results


def _empty_grads(
    gradient: Tensor, mixed: Tensor, statistics: Tensor, needs: list[bool], *arguments: Any
) -> list[Tensor]:
    call = Call(*arguments)
    shapes = [call.x.shape, (sum(weight.numel() for weight in call.weights() if weight is not None),)]
    shapes += [] if call.key is None else [(*call.key.shape[:2], 2, call.key.shape[2])]
    shapes += [call.bias.shape] if call.bias is not None and needs[0] else []
    return [statistics.new_empty(shape) for shape in shapes]


def _backward(
    gradient: Tensor, mixed: Tensor, statistics: Tensor, needs: list[bool], *arguments: Any
) -> list[Tensor]:
    return _launcher().backward(Call._make(arguments), gradient, mixed, statistics, needs)


_forward_op = torch.library.custom_op(
    "axialformer::cpu_sublayer",
    lambda saves, *arguments: _forward(saves, Call(*arguments)),
    mutates_args=(),
    schema=f"(bool saves, {_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
_backward_op = torch.library.custom_op(
    "axialformer::cpu_sublayer_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor mixed, Tensor statistics, bool[] needs, {_SCHEMA}) -> Tensor[]",
)


def _save(ctx: Any, call: Call, result: Tensor, mixed: Tensor, statistics: Tensor) -> None:
    alone = call.core >= SELF and call.inward_weight is None
    ctx.save_for_backward(result if alone else mixed, statistics, *call[:_TENSORS])
    ctx.settings = call[_TENSORS:]


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _save(ctx, Call(*inputs[1:]), *output)
    ctx.mark_non_differentiable(*output[1:])


class _Final(torch.autograd.Function):
    """Ties a gradient to all that it came from, so that differentiating it again cannot pass unnoticed."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError('our CPU kernels have no second derivative: use backend="reference"')


def _differentiate(ctx: Any, gradient: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    """Return a gradient or None for the first argument, and for each that a ``Call`` starts with."""
    mixed, statistics, *tensors = ctx.saved_tensors
    needs, function = (
        ctx.needs_input_grad[1 : 1 + _DIFFERENTIABLE],
        _backward_op if is_watched() else _backward,
    )
    arguments: tuple[Any, ...] = gradient, mixed, statistics, list(needs[3:]), *tensors, *ctx.settings
    if torch.is_grad_enabled():
        with torch.no_grad():
            results = function(*arguments)
        x, weights, *rest = [_Final.apply(each, gradient, *tensors[:_DIFFERENTIABLE]) for each in results]
    else:
        x, weights, *rest = function(*arguments)
    grads = [x, *((None, None) if tensors[1] is None else rest[0].unbind(2)), rest[-1] if needs[3] else None]
    held = tensors[4:_DIFFERENTIABLE]
    parts = weights.split_with_sizes([0 if weight is None else weight.numel() for weight in held])
    for part, weight, needed in zip(parts, held, needs[4:], strict=True):
        grads.append(None if not needed else part if weight.dim() == 1 else part.view(weight.shape))
    return None, *grads, *[None] * (len(ctx.needs_input_grad) - 1 - _DIFFERENTIABLE)


_forward_op.register_fake(lambda saves, *arguments: _empty_results(saves, Call(*arguments)))
_backward_op.register_fake(_empty_grads)
_forward_op.register_autograd(_differentiate, setup_context=_set_up)


class _Sublayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *differentiable: Tensor | None) -> Tensor:
        results = _forward(True, call)
        _save(ctx, call, *results)
        return results[0]

    backward = staticmethod(_differentiate)


def run(call: Call, spent: bool = False) -> Tensor:
    """Return the result in float32. If ``x`` is ``spent`` it may be written there, where pages are mapped."""
    x = call.x
    differentiable: tuple[Any, ...] = call[:_DIFFERENTIABLE]
    saves = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in differentiable
    )
    if is_watched():
        return _forward_op(saves, *call[:-3], *[constant(each) for each in call[-3:]])[0]
    if saves:
        return _Sublayer.apply(call, *differentiable)
    reuses = spent and x.dtype is torch.float32 and x.is_contiguous()
    result = x if reuses else _empty_result(call)
    _launcher().forward(call, result, None)
    return result
