"""The keys and values that one layer of a stream can still read."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from axialformer.windows import extremes

_FEWEST_GAPS = 16


class Ledger(NamedTuple):
    """The time of each entry, and who may read it. Layers with equal windows have equal ledgers."""

    times: Tensor  # (batch, length)
    readable: Tensor  # (batch, group, length)
    personal: Tensor  # (batch, length): it was given for each agent, so it goes when the agent does

    def joined(self, new: "Ledger") -> "Ledger":
        groups = max(self.readable.shape[1], new.readable.shape[1])
        readable = torch.cat([each.readable.expand(-1, groups, -1) for each in (self, new)], 2)
        return Ledger(
            torch.cat((self.times, new.times), 1), readable, torch.cat((self.personal, new.personal), 1)
        )

    def after(self, cut: int) -> "Ledger":
        return Ledger(*(each[..., cut:] for each in self))

    def pruned(self, horizon: Tensor, *, in_order: bool) -> tuple["Ledger", int | Tensor]:
        """Drop what is unreadable or older than each clip's ``horizon``, and sort the rest by time.

        Also returns how many entries were cut from the front, if that was enough, or else which were kept.
        """
        keep = self.readable.any(1) & (self.times.to(horizon.dtype) >= horizon)
        most = max(keep.sum(1).tolist(), default=0)
        length = keep.shape[1]
        cut = int(keep.any(0).byte().argmax()) if most else length
        if in_order and length - cut <= 2 * most + _FEWEST_GAPS:
            return self.after(cut), cut
        times, order = self.times.where(keep, extremes(self.times.dtype)[0]).sort(dim=1, stable=True)
        times, order = times[:, length - most :], order[:, length - most :]
        readable = (self.readable & keep[:, None]).take_along_dim(order[:, None], 2)
        return Ledger(times, readable, self.personal.gather(1, order)), order


@dataclass
class _Store:
    """A buffer that successive memories share. Entries are only ever added, so older memories stay valid."""

    buffer: Tensor  # (batch, group, heads, 2, capacity, head_dim)
    written: int


@dataclass(frozen=True)
class Memory:
    ledger: Ledger
    rotated: bool
    store: _Store
    start: int = 0

    @classmethod
    def of(cls, key: Tensor, value: Tensor, ledger: Ledger, rotated: bool) -> "Memory":
        """Take ``(batch, group, length, heads, head_dim)`` keys and values."""
        return cls(ledger, rotated, _Store(torch.stack((key, value), 3).transpose(2, 4), key.shape[2]))

    @property
    def length(self) -> int:
        return self.ledger.times.shape[1]

    @property
    def pairs(self) -> Tensor:
        return self.store.buffer.narrow(4, self.start, self.length)

    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        key, value = self.pairs.transpose(2, 4).unbind(3)
        return key, value

    def _holding(self, pairs: Tensor, ledger: Ledger) -> "Memory":
        return Memory(ledger, self.rotated, _Store(pairs, pairs.shape[4]))

    def pruned(self, ledger: Ledger, kept: int | Tensor) -> "Memory":
        """Follow ``Ledger.pruned``."""
        if isinstance(kept, int):
            return replace(self, ledger=ledger, start=self.start + kept)
        pairs = self.pairs
        pairs = pairs.gather(
            4, kept[:, None, None, None, :, None].expand(*pairs.shape[:4], -1, pairs.shape[5])
        )
        clips, fillers = (~ledger.readable.any(1)).nonzero(as_tuple=True)  # where a clip kept fewer
        pairs[clips, :, :, :, fillers] = 0
        return self._holding(pairs, ledger)

    def joined(self, new: "Memory", ledger: Ledger, spare: int = 0) -> "Memory":
        """Follow ``Ledger.joined``: in place if there is room, else in a copy with ``spare`` room."""
        store, start, added = self.store, self.start, new.pairs
        if not self._has_room(added):
            old = self.pairs
            groups, capacity = max(old.shape[1], added.shape[1]), self.length + new.length + spare
            store = _Store(
                old.new_empty(len(old), groups, *old.shape[2:4], capacity, old.shape[5]), self.length
            )
            store.buffer.narrow(4, 0, self.length).copy_(old)
            start = 0
        store.written += new.length
        store.buffer.narrow(4, start + self.length, new.length).copy_(added)
        return Memory(ledger, self.rotated, store, start)

    def _has_room(self, added: Tensor) -> bool:
        """Whether writing after the last entry disturbs neither a sibling memory nor autograd."""
        buffer, end = self.store.buffer, self.start + self.length
        return (
            self.store.written == end
            and end + added.shape[4] <= buffer.shape[4]
            and added.shape[1] <= buffer.shape[1]
            and not (torch.is_grad_enabled() or buffer.requires_grad)
            and (torch.is_inference_mode_enabled() or not buffer.is_inference())
        )

    def forgetting(self, clips: Tensor, slots: Tensor) -> "Memory":
        """Forget whole ``(batch,)`` clips, and what the ``(batch, agents)`` slots alone can read."""
        times, readable, personal = self.ledger
        gone = clips[:, None, None]
        if readable.shape[1] == slots.shape[1]:
            gone = gone | (slots[:, :, None] & personal[:, None])
        ledger = Ledger(
            times.masked_fill(clips[:, None], extremes(times.dtype)[0]), readable & ~gone, personal
        )
        pairs = self.pairs
        gone = gone.expand_as(readable)
        gone = gone if pairs.shape[1] > 1 else gone.all(1, keepdim=True)
        if pairs[gone.any(2)].sum(dtype=torch.float32).isfinite():
            return replace(self, ledger=ledger)
        # A weight of 0 does not hide NaN, and bad input is one reason to reset.
        return self._holding(pairs.masked_fill(gone[:, :, None, None, :, None], 0), ledger)

    def to(self, device: torch.device) -> "Memory":
        return self._holding(self.pairs.to(device), Ledger(*(each.to(device) for each in self.ledger)))

    def detach(self) -> "Memory":
        return self._holding(self.pairs.detach(), self.ledger)
