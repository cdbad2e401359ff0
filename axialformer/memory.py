"""The keys and values that one layer of a stream can still read."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.windows import extremes


@dataclass
class _Store:
    """A buffer that successive memories share. Entries are only ever added, so older memories stay valid."""

    buffer: Tensor  # (batch, group, heads, 2, capacity, head_dim)
    written: int


@dataclass(frozen=True)
class Memory:
    store: _Store
    times: Tensor  # (batch, length), sorted
    readable: Tensor  # (batch, group, length)
    rotated: bool

    @classmethod
    def of(cls, key: Tensor, value: Tensor, times: Tensor, readable: Tensor, rotated: bool) -> "Memory":
        """Take ``(batch, group, length, heads, head_dim)`` keys and values."""
        pairs = torch.stack((key.transpose(2, 3), value.transpose(2, 3)), 3)
        return cls(_Store(pairs, times.shape[1]), times, readable, rotated)

    @property
    def length(self) -> int:
        return self.times.shape[1]

    @property
    def pairs(self) -> Tensor:
        return self.store.buffer.narrow(4, 0, self.length)

    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        key, value = self.pairs.transpose(2, 4).unbind(3)
        return key, value

    def has_room(self, entries: int) -> bool:
        """Whether writing after the last entry disturbs neither a sibling memory nor autograd."""
        buffer = self.store.buffer
        return (
            self.store.written == self.length
            and self.length + entries <= buffer.shape[4]
            and not (torch.is_grad_enabled() or buffer.requires_grad)
            and (torch.is_inference_mode_enabled() or not buffer.is_inference())
        )

    def appended(self, new: "Memory") -> "Memory":
        """Write into the room that is there."""
        self.store.written += new.length
        self.store.buffer.narrow(4, self.length, new.length).copy_(new.pairs)
        groups = max(self.readable.shape[1], new.readable.shape[1])
        readable = torch.cat([each.readable.expand(-1, groups, -1) for each in (self, new)], 2)
        return Memory(self.store, torch.cat((self.times, new.times), 1), readable, self.rotated)

    def compacted(self, horizon: Tensor, room: int, groups: int = 1) -> "Memory":
        """Copy, in time order, what is readable and no older than each clip's ``horizon``, leaving room."""
        keep = self.readable.any(1) & (self.times.to(horizon.dtype) >= horizon)
        times, order = self.times.where(keep, extremes(self.times.dtype)[0]).sort(dim=1, stable=True)
        start = self.length - max(keep.sum(1).tolist(), default=0)
        times, order = times[:, start:], order[:, start:]
        keep = keep.gather(1, order)
        pairs = self.pairs.expand(-1, max(groups, self.pairs.shape[1]), -1, -1, -1, -1)
        if order.shape[1] == 0:
            buffer = F.pad(pairs.narrow(4, 0, 0), (0, 0, 0, room))
        else:
            index = F.pad(order, (0, room))[:, None, None, None, :, None].expand(
                *pairs.shape[:4], -1, pairs.shape[5]
            )
            buffer = pairs.gather(4, index)
            clips, fillers = (~keep).nonzero(as_tuple=True)  # a clip with less to keep than its neighbours
            buffer[clips, :, :, :, fillers] = 0
        readable = self.readable.take_along_dim(order[:, None], 2) & keep[:, None]
        return Memory(_Store(buffer, order.shape[1]), times, readable, self.rotated)

    def forgetting(self, clips: Tensor, slots: Tensor) -> "Memory":
        """Forget whole ``(batch,)`` clips, and what the ``(batch, agents)`` slots alone can read."""

        def gone(groups: int) -> Tensor:
            return slots if groups == slots.shape[1] else clips[:, None]

        pairs = self.pairs
        store = self.store
        # A weight of 0 does not hide NaN, and bad input is one reason to reset.
        if not pairs[gone(pairs.shape[1])].sum(dtype=torch.float32).isfinite():
            store = _Store(
                pairs.masked_fill(gone(pairs.shape[1])[:, :, None, None, None, None], 0), self.length
            )
        times = self.times.masked_fill(clips[:, None], extremes(self.times.dtype)[0])
        return Memory(store, times, self.readable & ~gone(self.readable.shape[1])[:, :, None], self.rotated)

    def to(self, device: torch.device | str) -> "Memory":
        return Memory(
            _Store(self.pairs.to(device), self.length),
            self.times.to(device),
            self.readable.to(device),
            self.rotated,
        )

    def detach(self) -> "Memory":
        return replace(self, store=_Store(self.pairs.detach(), self.length))
