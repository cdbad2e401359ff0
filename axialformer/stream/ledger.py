"""Which of a layer's remembered rows each agent may read, and when they happened."""

from typing import NamedTuple

import torch
from torch import Tensor

from axialformer.plan.clocks import extremes
from axialformer.plan.patterns import GAP

_TOLERATED = 64  # unreadable rows that are never worth a copy


class Ledger(NamedTuple):
    """Entries in time order. Layers with equal windows share one ledger."""

    times: Tensor  # (batch, length)
    rows: Tensor  # (batch, agents or 1, length): the row that each reads there, or GAP
    personal: Tensor  # (batch, length): it was given for each agent, so it goes when the agent does
    size: int  # rows held, readable or not
    rotated: bool = False
    owed: Tensor | None = None  # (batch, agents): the slot has yet to get its timeless context

    def joined(self, new: "Ledger") -> "Ledger":
        """The new rows follow ours. The entries are not in order until they are pruned."""
        rows = (new.rows + self.size).where(new.rows != GAP, GAP)
        if not self.times.shape[1]:
            return new._replace(rows=rows, size=self.size + new.size)
        if new.times.dtype != self.times.dtype:
            raise TypeError(
                f"context_times must be {self.times.dtype}, like the stream so far, got {new.times.dtype}"
            )
        if new.rotated != self.rotated:
            raise ValueError("context_times must come with all of a stream's context, or with none of it")
        groups = max(self.rows.shape[1], rows.shape[1])
        rows = torch.cat([each.expand(-1, groups, -1) for each in (self.rows, rows)], 2)
        times, personal = torch.cat((self.times, new.times), 1), torch.cat((self.personal, new.personal), 1)
        return new._replace(times=times, rows=rows, personal=personal, size=self.size + new.size)

    def pruned(self, horizon: Tensor) -> tuple["Ledger", int | Tensor]:
        """Drop what is unreadable or older than each clip's ``horizon``, and sort the rest.

        Also returns how many rows to cut from the front or, if too many others are unreadable, which to keep.
        """
        readable = self.rows != GAP
        keep = readable.any(1) & (self.times.to(horizon.dtype) >= horizon)
        dropped = keep.shape[1] - max(keep.sum(1).tolist(), default=0)
        times, order = self.times.where(keep, extremes(self.times.dtype)[0]).sort(dim=1, stable=True)
        times, order = times[:, dropped:], order[:, dropped:]
        rows = self.rows.where(keep[:, None], GAP).gather(
            2, order[:, None].expand(-1, self.rows.shape[1], -1)
        )
        readable = rows != GAP
        live = int(readable.sum())
        kept: int | Tensor = int(rows.where(readable, self.size).min()) if live else self.size
        size = self.size - kept
        if size <= 2 * live + _TOLERATED:
            rows = (rows - kept).clamp_(min=GAP)
        else:  # as when one clip pauses while another runs on
            kept = rows[readable].unique()
            rows, size = torch.searchsorted(kept, rows).where(readable, GAP), len(kept)
        return self._replace(times=times, rows=rows, personal=self.personal.gather(1, order), size=size), kept

    def forgetting(self, clips: Tensor, slots: Tensor) -> "Ledger":
        """Forget whole ``(batch,)`` clips, and what the ``(batch, agents)`` slots alone can read."""
        gone, owed = clips[:, None, None], self.owed
        if self.rows.shape[1] == slots.shape[1]:
            gone = gone | (slots[:, :, None] & self.personal[:, None])
        if owed is not None:
            owed = owed | clips[:, None] | (slots & self.personal.any(1, keepdim=True))
        times = self.times.masked_fill(clips[:, None], extremes(self.times.dtype)[0])
        return self._replace(times=times, rows=self.rows.masked_fill(gone, GAP), owed=owed)

    def to(self, device: torch.device | str) -> "Ledger":
        return Ledger(*(each.to(device) if isinstance(each, Tensor) else each for each in self))  # type: ignore[arg-type]
