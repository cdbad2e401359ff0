"""The keys and values that a stream remembers, as rows that are only ever added at the end."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from axialformer.plan.modes import is_eager
from axialformer.stream.ledger import Ledger

_LEAST_STEPS = 16  # of room for more, when a buffer is made
_claiming = threading.Lock()


@dataclass
class Store:
    """A buffer that successive states share. What is written never changes, so old states stay valid."""

    buffer: Tensor  # (capacity, heads, 2, head_dim)
    written: int

    def claim(self, end: int, count: int) -> bool:
        """Take the rows after ``end``, unless they do not exist or another continuation has taken them."""
        with _claiming:
            free = self.written == end and end + count <= len(self.buffer)
            self.written += count * free
        return free


class Held(NamedTuple):
    """One layer's part of a state."""

    ledger: Ledger
    items: Tensor  # keys beside values: any store's rows up to ``end``, with their graph in train mode
    store: Store | None = None
    end: int = 0


class _Joined(torch.autograd.Function):
    """``cat``, for a result that is already in place."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor, whole: list[Tensor]) -> Tensor:
        ctx.sizes = len(old), len(new)
        return whole[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *gradient.split_with_sizes(ctx.sizes), None


class Cache:
    """One step's view of a stream. The parts that remember take their memories in the order that they run.

    Args:
        old: What each part remembers: a ``Held``, or the state of a part with a ``step`` of its own.
        times: ``(batch or 1, time)``: the caller's, or else frames since the start.
        clock: ``(batch, time)``: the same, checked, and sorted even where frames are empty.
        before: ``(batch, 1)``: the time of each clip's last frame.
        started: ``(batch, agents)``: the slot has had a token.
        counts_frames: The caller gave no times.
        broken: ``(batch,)``, if the size is fixed: the clip went wrong where no error could be raised.
    """

    def __init__(
        self,
        old: tuple[Any, ...] | None,
        times: Tensor,
        clock: Tensor,
        before: Tensor,
        started: Tensor,
        counts_frames: bool,
        broken: Tensor | None,
    ) -> None:
        self.old, self.times, self.clock, self.before, self.started = old, times, clock, before, started
        self.counts_frames, self.broken, self.fixed = counts_frames, broken, broken is not None
        self.new: list[Any] = []

    def next(self) -> Any:
        if self.old is not None and len(self.new) >= len(self.old):
            raise RuntimeError("cannot stream: a hook has run a temporal or cross layer more than once")
        return None if self.old is None else self.old[len(self.new)]

    def refuse(self, wrong: Tensor, message: Callable[[int], str]) -> None:
        """Raise an error for the first clip with anything ``wrong`` or, in a graph, mark them broken."""
        if self.broken is not None and not is_eager(wrong):
            self.broken = self.broken | wrong.reshape(wrong.shape[0], -1).any(1)
        elif wrong.any():
            raise ValueError(message(int(wrong.nonzero()[0, 0])))


class Memory:
    """One layer's passage from its old rows to its new ones.

    Args:
        cache: The step's.
        ledger: What to remember.
        kept: How many rows to cut from the front of the old and new together, or which of them to keep.
    """

    def __init__(self, cache: Cache, ledger: Ledger, kept: int | Tensor) -> None:
        self._cache, self.ledger, self._kept = cache, ledger, kept
        self._held: Held | None = cache.next()

    @property
    def items(self) -> Tensor | None:
        """What is remembered, if it can be read as it is by a step that brings nothing new."""
        return (
            self._held.items
            if self._held is not None and isinstance(self._kept, int) and not self._kept
            else None
        )

    def reserve(self, count: int) -> Tensor | None:
        """Return the rows that this step reads, if the last ``count`` can be left for a kernel to write."""
        held, cut = self._held, self._kept
        if (
            held is None
            or isinstance(cut, Tensor)
            or cut > held.items.shape[0]
            or held.items.dtype is not torch.float32
        ):
            return None
        items, store, end = self._extended(held, count)
        self._held = Held(self.ledger, items[cut:], store, end)
        return self._held.items

    def add(self, new: Tensor) -> Tensor:
        """Return the rows that this step reads."""
        held, kept = self._held, self._kept
        if held is not None and self._cache.fixed:
            whole = torch.cat((held.items, new.to(held.items.dtype)))
            self._held = Held(self.ledger, whole[kept] if isinstance(kept, Tensor) else whole)
            return whole
        if held is None or (held.items.dtype != new.dtype and not len(held.items)):
            held = Held(self.ledger, new[:0])
        if held.items.dtype != new.dtype:
            raise TypeError(f"keys must be {held.items.dtype}, like the stream so far, got {new.dtype}")
        items, store, end = self._extended(held, len(new))
        items[len(held.items) :] = new.detach()
        if torch.is_grad_enabled():
            items = _Joined.apply(held.items, new, [items])
        if isinstance(kept, Tensor):
            self._held = Held(self.ledger, items.index_select(0, kept))
        else:
            self._held = Held(self.ledger, items[kept:], store, end)
        return self._held.items

    def _extended(self, held: Held, count: int) -> tuple[Tensor, Store, int]:
        """The held rows and ``count`` unwritten ones: in place if there is room, else in a copy."""
        _, old, store, end = held
        size = old.shape[0]
        if store is None or not store.claim(end, count):
            # Room differs by layer, so that the layers do not all copy on the same frame.
            spare = max(self.ledger.size // 4, _LEAST_STEPS * self._cache.started.numel())
            spare += len(self._cache.new) * self._cache.started.numel()
            store = Store(old.new_empty(size + count + spare, *old.shape[1:]), size + count)
            store.buffer[:size], end = old.detach(), size
        # Each ``data`` counts its own versions, so later writes do not spoil what autograd has saved.
        return store.buffer[end - size : end + count].data, store, end + count

    def keep(self) -> None:
        assert self._held is not None
        # Made afresh, since a graph in torch 2.11 cannot return what came from ``_replace``.
        _, items, store, end = self._held
        ledger = Ledger(*self.ledger) if self._cache.fixed else self.ledger
        self._cache.new.append(Held(ledger, items, store, end))
