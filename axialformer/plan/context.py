"""A call's context as rows, with who may read each and when."""

from typing import NamedTuple

import torch
from torch import Tensor

from axialformer.plan.call import Clock, Plan
from axialformer.plan.clocks import Reach, compared, context_clock
from axialformer.plan.host import sent
from axialformer.plan.inputs import check_context
from axialformer.plan.patterns import Sequences
from axialformer.plan.readings import spells_out


class Context(NamedTuple):
    features: Tensor  # (batch or 1, length, agents or 1, context_dim), finite wherever it is masked
    sound: Tensor | None  # the same but for its last axis: False where NaN has been taken out of the features
    keys: Sequences  # in time order, if a window searches them
    clock: Tensor | None = None  # (batch or 1, length): each position's time, where `Plan.clock` has it
    times: Tensor | None = None  # (batch or 1, length), in the caller's order, for a rotation
    used: Tensor | None = None  # (batch, length): whether anybody may read the item
    order: Tensor | None = None  # (batch or 1, length): the item at each position, if they have been sorted


def prepared_context(plan: Plan, context_dim: int, reach: Reach | None, rotates: bool) -> Context:
    features, readable, times = (
        _features(plan, context_dim),
        plan.inputs.context_mask,
        plan.inputs.context_times,
    )
    batch, _, agents = plan.x.shape[:3]
    used, sound = plan.context_used(), None
    if readable is not None:
        readable = readable if readable.dim() == 3 else readable.unsqueeze(2)
        assert used is not None
        features = features.where(readable[..., None] if features.shape[2] != 1 else used[..., None, None], 0)
    restricted = plan.packing.mask is not None or reach is not None or plan.inputs.context_pairs is not None
    if restricted and torch.is_grad_enabled():
        # An item that nobody reads must not put NaN in the projection's gradient.
        sound = features.isfinite().all(3, keepdim=True)
        features = features.where(sound, 0)
    if plan.cache is not None or (rotates and times is not None and times.shape[0] != 1):
        features = features.expand(batch, -1, -1, -1)
        sound = None if sound is None else sound.expand(batch, -1, -1, -1)

    clips, length, own, _ = features.shape
    groups = agents if own != 1 or (readable is not None and readable.shape[2] != 1) else 1
    rows = torch.arange(clips * length * own, device=features.device).view(clips, length, own).mT
    shared = (clips == 1 and batch != 1) or (own == 1 and groups != 1)
    keys = Sequences(rows.expand(batch, groups, length), False, (clips, own, length), True, bool(shared))
    keys = keys.without(None if readable is None else readable.mT)
    if reach is None and not rotates:
        return Context(features, sound, keys)

    times, scales, order = _times(plan, length), [] if reach is None else reach.limits(), None
    events = plan.clock("context_times") if length != 0 else Clock(plan.clock("times").times[:, :0], None)
    if not plan.blind and length != 0:
        events = Clock(compared(*plan.clock("times"), *events, scales, plan.cache is not None), events.real)
        times = times if plan.on_host else events.times
    clock = None if reach is None else context_clock(*events, scales, plan.blind)
    if clock is not None and plan.cache is None and not spells_out(plan):  # a stream sorts its own
        clock, order = clock.sort(dim=1, stable=True)
        order = sent(order, rows)
        keys = keys._replace(
            rows=keys.rows.gather(2, order[:, None].expand(batch, groups, length)), grid=None
        )
    return Context(features, sound, keys, clock, times, used, order)


def _features(plan: Plan, context_dim: int) -> Tensor:
    context, x = plan.inputs.context, plan.x
    if context is None and plan.cache is not None:
        return x.new_empty(len(x), 0, 1, context_dim)
    if context is None:
        raise ValueError(
            "context is needed for cross-attention, got None. If there is nothing to read, pass one of "
            f"length 0: shape ({len(x)}, 0, {context_dim})"
        )
    if context.shape[-1] != context_dim:  # all else has been checked
        check_context(context, x, context_dim)
    return context if context.dim() == 4 else context.unsqueeze(2)


def _times(plan: Plan, length: int) -> Tensor:
    times = plan.inputs.context_times
    if times is None and length == 0:
        return plan.frame_times()[:, :0]
    if times is None:
        raise ValueError(
            "context_times is needed, because cross-attention has a window or rotary time, or is in a block "
            "that limits the future. For a context with no times, such as a map, pass "
            "context_window=Window() to a stack or window=Window() to a layer"
        )
    if plan.counts_frames() and times.is_floating_point() and length != 0:
        raise ValueError(
            f"times is needed beside context_times in {times.dtype}, got None: a frame's time would be its "
            "index. If context_times are frame indices, pass them as integers"
        )
    return times
