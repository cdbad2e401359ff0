"""A state of fixed size, whose tensors a compiled or exported graph can take and return."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from axialformer.plan.clocks import extremes
from axialformer.plan.patterns import GAP
from axialformer.stream.cache import Held
from axialformer.stream.ledger import Ledger
from axialformer.stream.state import StreamState

EXACT = 2**53  # the state keeps times in float64, whatever the clock


def restored(times: Tensor, dtype: torch.dtype) -> Tensor:
    lowest = extremes(dtype)[0]
    return times.clamp(min=lowest).to(dtype).where(times > max(lowest, extremes(torch.float32)[0]), lowest)


def empty_memory(
    like: Tensor, heads: int, shape: tuple[int, int, int], frames: bool, rotated: bool, owed: Tensor | None
) -> Held:
    """``like`` is ``(dim,)``, with the dtype and device. ``shape`` is that of the ledger's rows."""
    batch, _, length = shape
    rows = like.new_full(shape, GAP, dtype=torch.int64)
    ledger = Ledger(
        times=like.new_full((batch, length), extremes(torch.float64)[0], dtype=torch.float64),
        rows=rows,
        personal=like.new_full((batch, length), frames, dtype=torch.bool),
        numbers=rows.new_full((batch, length), GAP),
        seen=rows.new_zeros(batch, 1),
        size=rows.numel(),
        rotated=rotated,
        owed=owed,
    )
    return Held(ledger, like.new_zeros(rows.numel(), heads, 2, len(like) // heads))


def _flatten(state: StreamState) -> tuple[list[Tensor], Any]:
    """A state of growing size is one leaf, which no graph can take."""
    if state._broken is None:
        return [], state
    settings = [
        (held.ledger.size, held.ledger.rotated, held.ledger.owed is not None) for held in state._memories
    ]
    return state.tensors(), (state._model, tuple(settings))


def _unflatten(tensors: Iterable[Any], context: Any) -> StreamState:
    if isinstance(context, StreamState):
        return context
    (model, settings), rest = context, iter(tensors)
    latest, frames, started, broken, kinds = (next(rest) for _ in range(5))
    memories = []
    for size, rotated, owes in settings:
        items, times, rows, personal, numbers, seen = (next(rest) for _ in range(6))
        ledger = Ledger(
            times, rows, personal, numbers, seen, size, rotated, owed=next(rest) if owes else None
        )
        memories.append(Held(ledger, items))
    return StreamState(tuple(memories), latest, frames, started, model, broken, kinds)


def _with_keys(state: StreamState) -> tuple[list[tuple[Any, Any]], Any]:
    tensors, context = _flatten(state)
    return [(pytree.SequenceKey(index), tensor) for index, tensor in enumerate(tensors)], context


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


pytree.register_pytree_node(
    StreamState,
    _flatten,
    _unflatten,
    serialized_type_name="axialformer.StreamState",
    to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: _as_tuples(json.loads(text)),
    flatten_with_keys_fn=_with_keys,
)
