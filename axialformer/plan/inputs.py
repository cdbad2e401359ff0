"""A call's arguments, checked against its tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from axialformer.pairs import Pairs
from axialformer.plan.checks import Shape, check_boolean, check_clock, check_floating, check_shape


class Inputs(NamedTuple):
    """Everything that a caller gives but the tokens."""

    context: Tensor | None = None
    mask: Tensor | None = None
    key_mask: Tensor | None = None
    times: Tensor | None = None
    context_mask: Tensor | None = None
    context_times: Tensor | None = None
    pair_bias: Tensor | None = None
    condition: Tensor | None = None
    temporal_pairs: Pairs | None = None
    spatial_pairs: Pairs | None = None
    context_pairs: Pairs | None = None

    def tensors(self) -> list[Tensor]:
        parts = [part for each in self for part in (each if isinstance(each, Pairs) else (each,))]
        return [part for part in parts if isinstance(part, Tensor)]

    def checked(self, x: Tensor, dim: int | None) -> "Inputs":
        """Masks come back at their full shapes, and clocks in 2-D, with a batch axis that may have size 1."""
        check_floating("x", x)
        check_shape("x", x, x.device, {"batch": None, "time": None, "agents": None, "dim": dim})
        batch, time, agents, _ = x.shape
        grid: Shape = {"batch": batch, "time": time, "agents": agents}
        context, mask, key_mask, times, context_mask, context_times = self[:6]
        mask, key_mask = _mask("mask", mask, x, grid), _mask("key_mask", key_mask, x, grid)
        times = _clock("times", times, x, "time", time)
        if isinstance(context, Tensor) and context.dtype == torch.bool:
            raise TypeError("context must have a floating-point dtype, got torch.bool. Pass a mask as mask=")
        if context is not None:
            check_context(context, x, None)
            shared: Shape = {"batch": batch, "length": context.shape[1]}
            context_mask = _mask("context_mask", context_mask, x, shared, {**shared, "agents": agents})
            context_times = _clock("context_times", context_times, x, "length", context.shape[1])
        elif context_mask is not None or context_times is not None:
            raise ValueError("context_mask and context_times describe a context, but context is None")
        for name, pairs in zip(Inputs._fields[8:], self[8:], strict=True):
            if pairs is not None:
                _check_pairs(name, pairs, x)
        return Inputs(context, mask, key_mask, times, context_mask, context_times, *self[6:])


def check_context(context: Tensor, x: Tensor, context_dim: int | None) -> None:
    check_floating("context", context)
    shared: Shape = {"batch": x.shape[0], "length": None, "context_dim": context_dim}
    per_agent: Shape = {"batch": x.shape[0], "length": None, "agents": x.shape[2], "context_dim": context_dim}
    check_shape("context", context, x.device, shared, per_agent)


def check_pair_bias(pair_bias: Tensor, x: Tensor, heads: int) -> None:
    check_floating("pair_bias", pair_bias)
    batch, time, agents, _ = x.shape
    pairs: Shape = {"batch": batch, "time": time, "heads": heads, "agents": agents, "others": agents}
    check_shape("pair_bias", pair_bias, x.device, pairs)


def _check_pairs(name: str, pairs: object, x: Tensor) -> None:
    if not isinstance(pairs, Pairs):
        raise TypeError(f"{name} must be a Pairs or None, got {type(pairs).__name__}")
    for field, column in zip(Pairs._fields, pairs[:4], strict=False):
        if not isinstance(column, Tensor) or column.dtype != torch.int64:
            got = column.dtype if isinstance(column, Tensor) else type(column).__name__
            raise TypeError(f"{name}.{field} must be a tensor of torch.int64, got {got}")
        check_shape(f"{name}.{field}", column, x.device, {"count": None})
        if column.shape != pairs.batch.shape:
            raise ValueError(
                f"{name}.{field} must have the {len(pairs.batch)} entries of {name}.batch, got {len(column)}"
            )
    if pairs.features is not None:
        pairs.with_features(pairs.features)  # which checks them
        check_shape(f"{name}.features", pairs.features, x.device, {"count": None, "pair_dim": None})


def _mask(name: str, mask: Tensor | None, x: Tensor, *shapes: Shape) -> Tensor | None:
    if mask is None:
        return None
    check_boolean(name, mask)
    check_shape(name, mask, x.device, *shapes)
    return mask.expand([-1 if size is None else size for size in shapes[-1].values()][: mask.dim()])


def _clock(name: str, times: Tensor | None, x: Tensor, axis: str, length: int) -> Tensor | None:
    if times is None:
        return None
    check_clock(name, times)
    check_shape(name, times, x.device, {"batch": x.shape[0], axis: length}, {axis: length})
    if times.shape[-1] != length:  # one time for every frame would defeat a causal window
        raise ValueError(f"{name} must have {axis}={length} on its last axis, got {tuple(times.shape)}")
    times = times if times.is_floating_point() else times.long()
    return times if times.dim() == 2 else times[None]
