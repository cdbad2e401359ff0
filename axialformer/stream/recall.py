"""What a step's queries read: the remembered entries, and the new ones."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from axialformer.plan.call import Plan
from axialformer.plan.clocks import Reach, edge
from axialformer.plan.context import Context
from axialformer.plan.links import Numbering
from axialformer.plan.patterns import GAP, Sequences
from axialformer.plan.readings import Reading, other_reading, own_keys, sorted_frames
from axialformer.stream.cache import Cache, Memory
from axialformer.stream.fixed import restored
from axialformer.stream.ledger import Ledger

_Recalled = tuple[Reading, Ledger, int | Tensor]
_PRUNE_EVERY = 16  # frames
_WHOLE_PAST = Reach(math.inf, 0)


def recall_frames(plan: Plan, reach: Reach | None) -> tuple[Reading, Memory]:
    return _recall(plan, _with_frames, reach, reach or _WHOLE_PAST)


def recall_context(
    plan: Plan, context: Context, reach: Reach | None, rotates: bool
) -> tuple[Reading, Memory]:
    return _recall(plan, _with_context, (reach, rotates, context.features.shape[3]), context, reach, rotates)


def _recall(
    plan: Plan, work: Callable[..., _Recalled], key: object, *arguments: object
) -> tuple[Reading, Memory]:
    cache = plan.cache
    assert cache is not None
    held = cache.next()
    old = None if held is None else held.ledger
    if cache.fixed:
        old = held.ledger._replace(times=restored(held.ledger.times, cache.clock.dtype))
        reading, ledger, kept = work(plan, cache, old, *arguments)
    else:
        reading, ledger, kept = plan.once((work, id(old), key), work, plan, cache, old, *arguments)
    return reading, Memory(cache, ledger, kept)


def _entries(times: Tensor, rows: Tensor, size: int, personal: bool) -> Ledger:
    batch, _, length = rows.shape
    numbers = torch.arange(length, device=rows.device).expand(batch, length)
    flags, seen = (
        rows.new_full((batch, length), personal, dtype=torch.bool),
        rows.new_full((batch, 1), length),
    )
    return Ledger(times.expand(batch, length), rows, flags, numbers, seen, size)


def _with_frames(plan: Plan, cache: Cache, old: Ledger | None, reach: Reach) -> _Recalled:
    size = plan.packing.rows.numel() if plan.packing.slots is None else len(plan.packing.slots)
    new = _entries(sorted_frames(plan, reach), own_keys(plan, "time").rows, size, True)
    return _advanced(plan, cache, old, new, reach, "temporal_pairs")


def _with_context(
    plan: Plan, cache: Cache, old: Ledger | None, context: Context, reach: Reach | None, rotates: bool
) -> _Recalled:
    rows, given, mask = context.keys.rows, plan.inputs.context, plan.inputs.context_mask
    owed = None if reach is not None else _owed(plan, cache, old, rows)
    if old is not None and rows.shape[2] == 0:
        same = old if owed is None else old._replace(owed=owed)
        return _read(plan, same, reach, "context_pairs"), _stored(cache, same), 0
    personal = (given is not None and given.dim() == 4) or (mask is not None and mask.dim() == 3)
    if personal and cache.fixed:
        raise ValueError("a state of fixed size takes a context and a context_mask that all agents share")
    times = cache.clock.new_zeros((1, 1)) if context.clock is None else context.clock
    size = context.features.shape[0] * context.features.shape[1] * context.features.shape[2]
    new = _entries(times, rows, size, personal)._replace(rotated=rotates, shared=personal, owed=owed)
    return _advanced(plan, cache, old, new, reach, "context_pairs")


def _owed(plan: Plan, cache: Cache, old: Ledger | None, rows: Tensor) -> Tensor:
    """Check that a timeless context comes with its readers' first frames, and return who still waits."""
    gets, present = (rows != GAP).sum(2) > 0, (plan.packing.rows != GAP).any(1)
    owed = torch.ones_like(present) if old is None or old.owed is None else old.owed
    cache.refuse(
        gets & cache.started,
        lambda _: (
            "context must come with its readers' first frames when cross-attention has no window, since "
            "earlier frames would have read it. For events that arrive later, use Window(future=0)"
        ),
    )
    if plan.inputs.context is not None:
        begins = present.any(1, keepdim=True) & ~cache.started.any(1, keepdim=True)
        return owed & ~(gets | present | begins)
    cache.refuse(
        owed & present,
        lambda clip: (
            f"context is needed, got None: clip {clip} or one of its slots starts anew, and cross-attention "
            "with no window gets its context with its readers' first frames. If there is none, pass one of "
            "length 0"
        ),
    )
    return owed


def _advanced(
    plan: Plan, cache: Cache, old: Ledger | None, new: Ledger, reach: Reach | None, pairs: str
) -> _Recalled:
    """Join the ledgers, and drop what is too old to be read again."""
    joined, limit = new if old is None else old.joined(new), reach or _WHOLE_PAST
    if (
        old is not None
        and not cache.fixed
        and pairs == "temporal_pairs"
        and old.unpruned + new.times.shape[1] < _PRUNE_EVERY
    ):
        joined = joined._replace(unpruned=old.unpruned + new.times.shape[1])  # frames come in order
        return _read(plan, joined, reach, pairs), joined, 0
    clock = torch.cat((cache.before, sorted_frames(plan, limit)), 1)
    if old is None or not cache.fixed:
        soonest = clock[:, 1:2] if clock.shape[1] > 1 else clock
        ledger, kept = joined.pruned(edge(soonest, -1, limit.past, new.times.dtype))
        return _read(plan, ledger, reach, pairs), ledger, kept
    length = old.times.shape[1]
    ledger, rows, overflows = joined.trimmed(
        edge(clock.amax(1, keepdim=True), -1, limit.past, new.times.dtype), length
    )
    size = "frames" if pairs == "temporal_pairs" else "context_length"
    cache.refuse(
        overflows, lambda clip: f"the state is too small: clip {clip} must remember more than {size}={length}"
    )
    return _read(plan, joined, reach, pairs), _stored(cache, ledger), rows


def _stored(cache: Cache, ledger: Ledger) -> Ledger:
    return ledger._replace(times=ledger.times.double()) if cache.fixed else ledger


def _read(plan: Plan, ledger: Ledger, reach: Reach | None, pairs: str) -> Reading:
    keys = Sequences(ledger.rows, gaps=True, shared=ledger.shared)
    return other_reading(plan, keys, ledger.times, reach, pairs, Numbering(ledger.numbers, ledger.seen))
