"""What a step's queries read: the remembered entries, and the new ones."""

import math

import torch
from torch import Tensor

from axialformer.plan.call import Plan
from axialformer.plan.clocks import Reach, edge
from axialformer.plan.context import Context
from axialformer.plan.patterns import GAP, Sequences
from axialformer.plan.readings import Reading, other_reading, own_keys, sorted_frames
from axialformer.stream.cache import Cache, Memory
from axialformer.stream.ledger import Ledger

_Recalled = tuple[Reading, Ledger, int | Tensor]
_WHOLE_PAST = Reach(math.inf, 0)


def recall_frames(plan: Plan, reach: Reach | None) -> tuple[Reading, Memory]:
    cache, old = _next(plan)
    reading, ledger, kept = plan.once(
        ("recall", id(old), reach), _with_frames, plan, old, reach or _WHOLE_PAST
    )
    return reading, Memory(cache, ledger, kept)


def recall_context(
    plan: Plan, context: Context, reach: Reach | None, rotates: bool
) -> tuple[Reading, Memory]:
    cache, old = _next(plan)
    key = ("recall", id(old), id(context))
    reading, ledger, kept = plan.once(key, _with_context, plan, cache, old, context, reach, rotates)
    return reading, Memory(cache, ledger, kept)


def _next(plan: Plan) -> tuple[Cache, Ledger | None]:
    assert plan.cache is not None
    held = plan.cache.next()
    return plan.cache, None if held is None else held.ledger


def _with_frames(plan: Plan, old: Ledger | None, reach: Reach) -> _Recalled:
    clock, slots = sorted_frames(plan, reach), plan.packing.slots
    size = plan.packing.rows.numel() if slots is None else len(slots)
    new = Ledger(clock, own_keys(plan, "time").rows, torch.ones_like(clock, dtype=torch.bool), size)
    return _read(plan, *_advanced(plan, old, new, reach), reach, False)


def _with_context(
    plan: Plan, cache: Cache, old: Ledger | None, context: Context, reach: Reach | None, rotates: bool
) -> _Recalled:
    rows, inputs = context.keys.rows, plan.inputs
    batch, _, length = rows.shape
    owed = None if reach is not None else _owed(plan, cache, old, rows)
    if old is not None and not length:
        return _read(plan, old if owed is None else old._replace(owed=owed), 0, reach, True)
    times = rows.new_zeros((1, length)) if context.clock is None else context.clock
    personal = (inputs.context is not None and inputs.context.dim() == 4) or (
        inputs.context_mask is not None and inputs.context_mask.dim() == 3
    )
    flags = rows.new_full((batch, length), personal, dtype=torch.bool)
    new = Ledger(times.expand(batch, length), rows, flags, context.features.shape[:3].numel(), rotates, owed)
    return _read(plan, *_advanced(plan, old, new, reach or _WHOLE_PAST), reach, True)


def _owed(plan: Plan, cache: Cache, old: Ledger | None, rows: Tensor) -> Tensor:
    """Check that a timeless context comes with its readers' first frames, and return who still waits."""
    gets, present = (rows != GAP).any(2), (plan.packing.rows != GAP).any(1)
    owed = torch.ones_like(present) if old is None or old.owed is None else old.owed
    if (gets & cache.started).any():
        raise ValueError(
            "context must come with its readers' first frames when cross-attention has no window, since "
            "earlier frames would have read it. For events that arrive later, use Window(future=0)"
        )
    if plan.inputs.context is not None:
        begins = present.any(1, keepdim=True) & ~cache.started.any(1, keepdim=True)
        return owed & ~(gets | present | begins)
    if (owed & present).any():
        clip = int((owed & present).any(1).nonzero()[0])
        raise ValueError(
            f"context is needed, got None: clip {clip} or one of its slots starts anew, and cross-attention with "
            "no window gets its context with its readers' first frames. If there is none, pass one of length 0"
        )
    return owed


def _advanced(plan: Plan, old: Ledger | None, new: Ledger, reach: Reach) -> tuple[Ledger, int | Tensor]:
    """Join the ledgers, and drop what no frame of this step or a later one can read."""
    assert plan.cache is not None
    soonest = sorted_frames(plan, reach)[:, :1] if plan.x.shape[1] else plan.cache.before
    return (new if old is None else old.joined(new)).pruned(edge(soonest, -1, reach.past, new.times.dtype))


def _read(plan: Plan, ledger: Ledger, kept: int | Tensor, reach: Reach | None, shared: bool) -> _Recalled:
    keys = Sequences(ledger.rows, gaps=True, shared=shared and ledger.rows.shape[1] > 1)
    return other_reading(plan, keys, ledger.times, reach), ledger, kept
