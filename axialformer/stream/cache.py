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
        broken: ``(batch,)``, for a state of fixed size: the clip has gone wrong where no error could be raised.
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
        """Raise an error for the first clip with anything ``wrong`` or, in a graph, mark those clips as broken."""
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
        if self._held is None or isinstance(self._kept, Tensor):
            return None
        _, old, store, end = self._held
        start = end - old.shape[0] + self._kept
        if store is None or old.dtype is not torch.float32 or start > end or not store.claim(end, count):
            return None
        self._held = Held(self.ledger, store.buffer[start : end + count].data, store, end + count)
        return self._held.items

    def add(self, new: Tensor) -> Tensor:
        """Return the rows that this step reads."""
        if self._held is not None and self._cache.fixed:
            whole = torch.cat((self._held.items, new.to(self._held.items.dtype)))
            self._held = Held(self.ledger, whole[self._kept] if isinstance(self._kept, Tensor) else whole)
            return whole
        _, old, store, end = self._held or Held(self.ledger, new[:0])
        if old.dtype != new.dtype and len(old):
            raise TypeError(f"keys must be {old.dtype}, like the stream so far, got {new.dtype}")
        if store is None or old.dtype != new.dtype or not store.claim(end, len(new)):
            # Room differs by layer, so that the layers do not all copy on the same frame.
            steps = _LEAST_STEPS + len(self._cache.new)
            spare = max(self.ledger.size // 4, steps * self._cache.started.numel())
            store = Store(new.new_empty(len(old) + len(new) + spare, *new.shape[1:]), len(old) + len(new))
            store.buffer[: len(old)], end = old.detach(), len(old)
        # Each ``data`` counts its own versions, so later writes do not spoil what autograd has saved.
        store.buffer.data[end : end + len(new)] = new.detach()
        items = store.buffer[end - len(old) : end + len(new)].data
        if torch.is_grad_enabled():
            items = _Joined.apply(old, new, [items])
        if isinstance(self._kept, Tensor):
            self._held = Held(self.ledger, items.index_select(0, self._kept))
        else:
            self._held = Held(self.ledger, items[self._kept :], store, end + len(new))
        return self._held.items

    def keep(self) -> None:
        assert self._held is not None
        self._cache.new.append(self._held._replace(ledger=self.ledger))
