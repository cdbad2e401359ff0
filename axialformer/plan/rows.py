"""From the ``(batch, time, agents, dim)`` grid to ``(count, dim)`` rows, and back."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from axialformer.plan.patterns import GAP, Sequences

# What one sequence runs over. "clip" is all of a clip's tokens, frame by frame.
Axis = Literal["time", "agents", "clip"]


def along(axis: Axis, grid: Tensor) -> Tensor:
    """View ``(batch, time, agents, ...)`` as ``(batch, group, length, ...)``."""
    if axis == "time":
        return grid.transpose(1, 2)
    return grid if axis == "agents" else grid.flatten(1, 2).unsqueeze(1)


class Packing(NamedTuple):
    """Rows are in the grid's order: its present tokens or, if there are no ``slots``, all of them.

    In that case absent tokens enter as 0, carry values that nobody reads, and leave as 0.
    """

    rows: Tensor  # (batch, time, agents): each token's row, or GAP
    mask: Tensor | None
    slots: Tensor | None  # (count,): each row's place in the flattened grid

    @classmethod
    def of(cls, x: Tensor, mask: Tensor | None, static: bool) -> "Packing":
        shape = x.shape[:3]
        size = shape[0] * shape[1] * shape[2]
        if mask is not None and not static:
            slots = mask.flatten().nonzero()[:, 0]
            if torch.compiler.is_compiling() or len(slots) < size:
                return cls((mask.flatten().cumsum(0) - 1).view(shape).where(mask, GAP), mask, slots)
            mask = None
        rows = torch.arange(size, device=x.device).view(shape)
        return cls(rows if mask is None else rows.where(mask, GAP), mask, None)

    def is_complete(self) -> bool:
        """Whether every row is a token that is present."""
        return self.mask is None or self.slots is not None

    def pack(self, grid: Tensor) -> Tensor:
        """Take ``(batch, time, agents, features)``."""
        if self.slots is not None:
            return grid.flatten(0, 2).index_select(0, self.slots)
        return (grid if self.mask is None else grid.where(self.mask.unsqueeze(-1), 0)).flatten(0, 2)

    def unpack(self, rows: Tensor) -> Tensor:
        shape = (*self.rows.shape, rows.shape[1])
        if self.slots is not None:
            return rows.new_zeros(self.rows.numel(), shape[3]).index_copy_(0, self.slots, rows).view(shape)
        return (
            rows.reshape(shape)
            if self.mask is None
            else rows.reshape(shape).where(self.mask.unsqueeze(-1), 0)
        )

    def spread(self, table: Tensor) -> Tensor:
        """Give each row its frame's entry in ``(batch or 1, time, features)``."""
        batch, _, agents = self.rows.shape
        table = table.expand(batch, -1, -1)
        if self.slots is None:
            return table.unsqueeze(2).expand(-1, -1, agents, -1).flatten(0, 2)
        return table.flatten(0, 1).index_select(0, self.slots // agents)

    def ungrouped(self, axis: Axis, sequences: Tensor) -> Tensor:
        """Undo ``along``, for anything that broadcasts to ``(batch, group, length, ...)``."""
        sequences = sequences.expand(*along(axis, self.rows).shape, *sequences.shape[3:])
        if axis == "clip":
            return sequences.reshape(*self.rows.shape, *sequences.shape[3:])
        return along(axis, sequences)

    def sequences(self, axis: Axis) -> Sequences:
        rows = along(axis, self.rows)
        batch, groups, length = rows.shape
        grid = (batch, groups, length) if self.slots is None else None
        gaps, over_time, complete = self.mask is not None, axis == "time", self.is_complete()
        return Sequences(rows, gaps, grid, over_time, complete=complete, in_order=complete and not over_time)
