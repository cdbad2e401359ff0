"""The keys and values that a stream remembers, as rows that are only ever added at the end."""

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    pairs: Tensor  # the store's rows up to ``end``, with their graph in train mode
    store: Store
    end: int

    @classmethod
    def of(cls, ledger: Ledger, pairs: Tensor) -> "Held":
        return cls(ledger, pairs, Store(pairs.detach(), len(pairs)), len(pairs))


class _Joined(torch.autograd.Function):
    """``cat``, for a result that is already in place."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor, whole: list[Tensor]) -> Tensor:
        ctx.sizes = len(old), len(new)
        return whole[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *gradient.split_with_sizes(ctx.sizes), None


@dataclass
class Cache:
    """One step's view of a stream. Temporal and cross layers take their memories in the order that they run."""

    old: tuple[Held, ...] | None
    times: Tensor  # (batch or 1, time): the caller's, or frames since the start
    clock: Tensor  # (batch, time): the same, checked, and sorted even where frames are empty
    before: Tensor  # (batch, 1): the time of each clip's last frame
    started: Tensor  # (batch, agents): the slot has had a token
    frames: Tensor | None  # (batch, 1): frames so far, if they stand in for times
    new: list[Held] = field(default_factory=list)

    def next(self) -> Held | None:
        if self.old is not None and len(self.new) >= len(self.old):
            raise RuntimeError("cannot stream: a hook has run a temporal or cross layer more than once")
        return None if self.old is None else self.old[len(self.new)]


class Memory:
    """One layer's passage from its old rows to its new ones. ``kept`` is as from ``Ledger.pruned``."""

    def __init__(self, cache: Cache, ledger: Ledger, kept: int | Tensor) -> None:
        self._cache, self._held, self.ledger, self._kept = cache, cache.next(), ledger, kept

    @property
    def pairs(self) -> Tensor | None:
        return None if self._held is None else self._held.pairs

    def add(self, new: Tensor) -> Tensor:
        """Return the rows that the new ledger numbers."""
        _, old, store, end = self._held or Held.of(self.ledger, new[:0])
        if old.dtype != new.dtype and len(old):
            raise TypeError(f"keys must be {old.dtype}, like the stream so far, got {new.dtype}")
        if old.dtype != new.dtype or not store.claim(end, len(new)):
            # Room differs by layer, so that the layers do not all copy on the same frame.
            steps = _LEAST_STEPS + len(self._cache.new)
            spare = max(self.ledger.size // 4, steps * self._cache.started.numel())
            store = Store(new.new_empty(len(old) + len(new) + spare, *new.shape[1:]), len(old) + len(new))
            store.buffer[: len(old)], end = old.detach(), len(old)
        # Each ``data`` counts its own versions, so later writes do not spoil what autograd has saved.
        store.buffer.data[end : end + len(new)] = new.detach()
        pairs = store.buffer[end - len(old) : end + len(new)].data
        if torch.is_grad_enabled():
            pairs = _Joined.apply(old, new, [pairs])
        if isinstance(self._kept, Tensor):
            self._held = Held.of(self.ledger, pairs.index_select(0, self._kept))
        else:
            self._held = Held(self.ledger, pairs[self._kept :], store, end + len(new))
        return self._held.pairs

    def keep(self) -> None:
        assert self._held is not None
        self._cache.new.append(self._held._replace(ledger=self.ledger))
