"""From a call's masks, clocks and bias to what a layer's queries read."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from axialformer.plan.call import Plan
from axialformer.plan.clocks import Reach, dense_window, frame_clock, spans
from axialformer.plan.host import sent
from axialformer.plan.links import Listed, Numbering, listed
from axialformer.plan.modes import is_eager, is_eager_cpu, is_exporting
from axialformer.plan.patterns import GAP, Notes, Pattern, Sequences, reaches
from axialformer.plan.rows import Axis, along


class Reading(NamedTuple):
    axis: Axis
    pattern: Pattern
    reads: Tensor | None  # (count, 1): whether a row has anything to read; None if all do
    listed: Listed | None = None  # if only listed pairs are read


def sorted_frames(plan: Plan, reach: Reach) -> Tensor:
    """The frames' times, checked for this window, and where ``Plan.clock`` has them."""
    times = plan.inputs.times
    if (
        plan.counts_frames()
        and not torch.compiler.is_compiling()
        and any(each % 1 for each in reach.limits())
    ):
        warnings.warn(
            f"Window(past={reach.past}, future={reach.future}) counts frames, because times is None. "
            "If it is in seconds, pass times",
            stacklevel=2,
        )
    if times is None:
        return plan.clock("times").times
    if plan.cache is not None and times is plan.cache.times:
        return plan.cache.clock
    clock = plan.once(("frames", *reach), frame_clock, *plan.clock("times"), reach.limits(), plan.blind)
    return clock if plan.cache is None else clock.maximum(plan.cache.before)


def spells_out(plan: Plan) -> bool:
    """Whether windows compare every pair of times. That needs no search, and no refusal of disorder."""
    clocks = plan.inputs.times is not None or plan.inputs.context_times is not None
    return plan.dense or (plan.blind and (clocks or is_exporting()))


def own_keys(plan: Plan, axis: Axis) -> Sequences:
    key_mask = plan.inputs.key_mask
    return _own(plan, axis).without(None if key_mask is None else along(axis, key_mask))


def _own(plan: Plan, axis: Axis) -> Sequences:
    return plan.once(("sequences", axis), plan.packing.sequences, axis)


def self_reading(plan: Plan, axis: Axis, reach: Reach | None) -> Reading:
    """Tokens read the others of their own sequence."""
    bias = plan.inputs.pair_bias if axis == "agents" else None
    clock = None if reach is None else sorted_frames(plan, reach)
    pattern = _pattern(plan, axis, own_keys(plan, axis), clock, reach, bias)
    if reach == (math.inf, 0) and pattern.first is not None and _rises(plan, clock):
        pattern = pattern._replace(notes=pattern.notes._replace(causal=True))
    return _reading(plan, axis, pattern, "spatial_pairs" if axis == "agents" else "temporal_pairs", None)


def _rises(plan: Plan, clock: Tensor | None) -> bool:
    """Whether the host can tell that no two frames share a time."""
    if plan.inputs.times is None or clock is None:
        return True
    if not is_eager_cpu(clock):
        return False
    later, real = clock[:, 1:] > clock[:, :-1], plan.clock("times").real
    return bool((later if real is None else later | ~real[:, 1:]).all())


def other_reading(
    plan: Plan,
    keys: Sequences,
    clock: Tensor | None,
    reach: Reach | None,
    pairs: str,
    numbering: Numbering | None,
) -> Reading:
    """Tokens read a context or a stream's memory, with one sequence for each clip or for each agent."""
    axis: Axis = "clip" if keys.rows.shape[1] == 1 else "time"
    return _reading(plan, axis, _pattern(plan, axis, keys, clock, reach, None), pairs, numbering)


def _reading(plan: Plan, axis: Axis, pattern: Pattern, name: str, numbering: Numbering | None) -> Reading:
    """``name`` is the input that may list pairs."""
    pairs = getattr(plan.inputs, name)
    if pairs is None:
        biased = axis == "agents" and pattern.bias is not None
        reads_itself = name != "context_pairs" and plan.inputs.key_mask is None and not biased
        reads = None if reads_itself or pattern.notes.all_read else _reads(plan, axis, pattern)
        # What is made from a learned bias belongs to one layer's graph, which may be checkpointed.
        keeps = is_eager(plan.x) and not (pattern.bias is not None and pattern.bias.requires_grad)
        notes = pattern.notes._replace(
            all_read=reads is None and pattern.bias is None, memo={} if keeps else None
        )
        return Reading(axis, pattern._replace(notes=notes), reads)
    links = listed(plan, name, pairs, axis, pattern, numbering)
    return Reading(axis, pattern, links.reads, links)


def _pattern(
    plan: Plan, axis: Axis, keys: Sequences, clock: Tensor | None, reach: Reach | None, bias: Tensor | None
) -> Pattern:
    queries = _own(plan, axis)
    if reach is None or clock is None:
        return Pattern(queries, keys, bias=bias)

    def by_position(frames: Tensor) -> Tensor:
        agents = plan.x.shape[2] if axis == "clip" else 1
        return along(axis, frames.unsqueeze(2).expand(-1, -1, agents, *frames.shape[2:]))

    times = sorted_frames(plan, reach)
    if spells_out(plan):
        return Pattern(queries, keys, bias=by_position(dense_window(times, clock, reach)).unsqueeze(2))
    first, end = spans(times, clock, reach)
    if not plan.on_host:
        return Pattern(queries, keys, by_position(first), by_position(end))
    bounds = torch.stack((first, end))
    notes = Notes(all_read=not keys.gaps and bool((end > first).all()), spans=bounds)
    first, end = by_position(sent(bounds, plan.x).flatten(0, 1)).chunk(2)
    return Pattern(queries, keys, first, end, None, notes)


def _reads(plan: Plan, axis: Axis, pattern: Pattern) -> Tensor | None:
    _, keys, first, end, bias, _ = pattern
    eager = is_eager_cpu(plan.x)
    if bias is not None and eager and bias.numel() and bias.detach().amin() > -math.inf:
        bias = None
    readable = keys.rows != GAP if keys.gaps else None
    if keys.rows.shape[2] == 0:
        reads = keys.rows.new_zeros((1, 1, 1), dtype=torch.bool)
    elif bias is not None:
        allowed = (bias != -math.inf).any(2)
        if readable is None or is_exporting():
            reads = (allowed if readable is None else allowed & readable.unsqueeze(2)).any(3)
        else:  # as a product, so that a bias which many sequences share is not copied for each
            reads = torch.einsum("bgqk,bgk->bgq", allowed.float(), readable.float()) > 0
    elif readable is not None:
        reads = reaches(readable, first, end)
    elif first is not None and end is not None:
        reads = end > first
    else:
        return None
    if eager and reads.all():
        return None
    return plan.packing.pack(plan.packing.ungrouped(axis, reads).unsqueeze(-1).to(torch.int32)) != 0
