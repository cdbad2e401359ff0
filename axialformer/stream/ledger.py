"""Which of a layer's remembered rows each agent may read, and when they happened."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from axialformer.plan.clocks import extremes
from axialformer.plan.patterns import GAP

_TOLERATED = 64  # unreadable rows that are never worth a copy


class Ledger(NamedTuple):
    """Unless its size is fixed, its entries are in time order, and layers with equal windows share it."""

    times: Tensor  # (batch, length)
    rows: Tensor  # (batch, agents or 1, length): the row that each reads there, or GAP
    personal: Tensor  # (batch, length): it was given for each agent, so it goes when the agent does
    numbers: Tensor  # (batch, length): how many entries the clip had had before it, or GAP
    seen: Tensor  # (batch, 1): how many it has had in all
    size: int  # rows held, readable or not
    rotated: bool = False
    shared: bool = False  # a row may stand in several sequences
    owed: Tensor | None = None  # (batch, agents): the slot has yet to get its timeless context
    unpruned: int = 0  # entries added since it was last pruned

    def joined(self, new: "Ledger") -> "Ledger":
        """The new rows follow ours. The entries are not in order until they are pruned."""
        rows = (new.rows + self.size).where(new.rows != GAP, GAP)
        new = new._replace(
            numbers=new.numbers + self.seen,
            seen=new.seen + self.seen,
            size=new.size + self.size,
            shared=new.shared or self.shared,
        )
        if not self.times.shape[1]:
            return new._replace(rows=rows)
        if new.times.dtype != self.times.dtype:
            raise TypeError(
                f"context_times must be {self.times.dtype}, like the stream so far, got {new.times.dtype}"
            )
        if new.rotated != self.rotated:
            raise ValueError("context_times must come with all of a stream's context, or with none of it")
        groups = max(self.rows.shape[1], rows.shape[1])
        rows = torch.cat([each.expand(-1, groups, -1) for each in (self.rows, rows)], 2)
        times, personal, numbers = (
            torch.cat(both, 1)
            for both in ((self.times, new.times), (self.personal, new.personal), (self.numbers, new.numbers))
        )
        return new._replace(times=times, rows=rows, personal=personal, numbers=numbers)

    def pruned(self, horizon: Tensor) -> tuple["Ledger", int | Tensor]:
        """Drop what is unreadable or older than each clip's ``horizon``, and sort the rest.

        Also returns how many rows to cut from the front or, if too many others are unreadable, which to keep.
        """
        keep = self._needed(horizon)
        dropped = keep.shape[1] - max(keep.sum(1).tolist(), default=0)
        order = self.times.where(keep, extremes(self.times.dtype)[0]).argsort(dim=1, stable=True)
        chosen = self._taken(keep, order[:, dropped:])
        rows = chosen.rows
        readable = rows != GAP
        live = int(readable.sum())
        cut = int(rows.where(readable, self.size).min()) if live else self.size
        size = self.size - cut
        if size <= 2 * live + _TOLERATED:
            return chosen._replace(rows=(rows - cut).clamp_(min=GAP), size=size), cut
        kept = rows[readable].unique()  # as when one clip pauses while another runs on
        return chosen._replace(rows=torch.searchsorted(kept, rows).where(readable, GAP), size=len(kept)), kept

    def trimmed(self, horizon: Tensor, length: int) -> tuple["Ledger", Tensor, Tensor]:
        """The same in ``length`` entries, in no order and without reading a value.

        Also returns which rows to keep, and which ``(batch,)`` clips needed more.
        """
        keep = self._needed(horizon)
        chosen = self._taken(keep, keep.float().topk(length, dim=1).indices)
        rows = torch.arange(chosen.rows.numel(), device=keep.device).view(chosen.rows.shape)
        ledger = chosen._replace(rows=rows.where(chosen.rows != GAP, GAP), size=rows.numel())
        return ledger, chosen.rows.flatten().clamp(min=0), keep.sum(1) > length

    def _needed(self, horizon: Tensor) -> Tensor:
        return (self.rows != GAP).any(1) & (self.times.to(horizon.dtype) >= horizon)

    def _taken(self, keep: Tensor, order: Tensor) -> "Ledger":
        keep = keep.gather(1, order)
        rows = self.rows.gather(2, order[:, None].expand(-1, self.rows.shape[1], -1))
        return self._replace(
            times=self.times.gather(1, order).where(keep, extremes(self.times.dtype)[0]),
            rows=rows.where(keep[:, None], GAP),
            personal=self.personal.gather(1, order),
            numbers=self.numbers.gather(1, order).where(keep, GAP),
        )

    def forgetting(self, clips: Tensor, slots: Tensor) -> "Ledger":
        """Forget whole ``(batch,)`` clips, and what the ``(batch, agents)`` slots alone can read."""
        gone, owed = clips[:, None, None], self.owed
        if self.rows.shape[1] == slots.shape[1]:
            gone = gone | (slots[:, :, None] & self.personal[:, None])
        if owed is not None:
            owed = owed | clips[:, None] | (slots & self.personal.any(1, keepdim=True))
        return self._replace(
            times=self.times.masked_fill(clips[:, None], extremes(self.times.dtype)[0]),
            rows=self.rows.masked_fill(gone, GAP),
            numbers=self.numbers.masked_fill(clips[:, None], GAP),
            seen=self.seen.masked_fill(clips[:, None], 0),
            owed=owed,
        )

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Ledger":
        """Change every tensor. Each has the batch as its first axis."""
        changed: list[Any] = [change(each) if isinstance(each, Tensor) else each for each in self]
        return Ledger(*changed)
