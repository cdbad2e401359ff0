"""Who reads whom: the one description that every back end takes."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

GAP = -1
T = TypeVar("T")


def broadcast_strides(tensor: Tensor) -> list[int]:
    """For a kernel: 0 along each axis of size 1."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def reaches(flags: Tensor, first: Tensor | None, end: Tensor | None) -> Tensor:
    """Whether each range along the last axis holds a flag. With no ranges, whether that whole axis does."""
    if first is None or end is None:
        return flags.any(-1, keepdim=True)
    before = F.pad(flags, (1, 0)).cumsum(-1, dtype=torch.int32)
    first, end = (before.gather(-1, each.expand(*before.shape[:-1], -1)) for each in (first, end))
    return end > first


class Sequences(NamedTuple):
    """Rows of a matrix, arranged as ``(batch, group)`` sequences of one length.

    Attributes:
        rows: ``(batch, group, length)``, int64, with any strides: the row at each position, or ``GAP``.
        gaps: Whether ``rows`` may hold a ``GAP``.
        grid: If the matrix is a whole grid, its ``(batch, group, length)``, which broadcast to those of
            ``rows``. Every position that is no gap then holds its own row of that grid.
        interleaved: The grid is stored as ``(batch, length, group)``.
        shared: Whether a row may stand in several sequences.
        complete: Every row of the matrix stands in one sequence.
        in_order: They are complete, and list the rows in turn.
    """

    rows: Tensor
    gaps: bool = False
    grid: tuple[int, int, int] | None = None
    interleaved: bool = False
    shared: bool = False
    complete: bool = False
    in_order: bool = False

    def without(self, kept: Tensor | None) -> "Sequences":
        """Make gaps where ``kept``, which broadcasts to ``rows``, is False."""
        if kept is None:
            return self
        return self._replace(rows=self.rows.where(kept, GAP), gaps=True, complete=False, in_order=False)


class Notes(NamedTuple):
    """What the host knows of a pattern, so that nobody need wait to find out. A back end may ignore it.

    Attributes:
        causal: Gaps aside, each query's window is its own position and all before it.
        all_read: Every head of every query that is no gap has something to read.
        spans: ``(2, batch or 1, frames)`` on the host: ``first`` and ``end`` for each frame's queries.
        memo: What back ends have made of the pattern, for the next layer.
    """

    causal: bool = False
    all_read: bool = False
    spans: Tensor | None = None
    memo: dict[Hashable, Any] | None = None


class Pattern(NamedTuple):
    """Each sequence of queries reads the sequence of keys with the same batch and group.

    Every query row stands at one position. Only in a ``grid`` may that position be a gap.

    Attributes:
        queries: The rows that read.
        keys: The rows that may be read. Their batch and group sizes are the queries'.
        first: ``(batch or 1, group or 1, queries)``, int64: the first key position in each query's window.
        end: One past the last. ``first <= end``, and neither falls from one position to the next.
        bias: ``(batch, group, heads, queries, keys)`` by position, in any float dtype, where any axis may
            have size 1. It is added to the logits, and ``-inf`` forbids a pair. At a gap it may be anything.
    """

    queries: Sequences
    keys: Sequences
    first: Tensor | None = None
    end: Tensor | None = None
    bias: Tensor | None = None
    notes: Notes = Notes()

    def once(self, key: Hashable, compute: Callable[..., T], *arguments: object) -> T:
        """Call ``compute(*arguments)``, unless an earlier layer has left its result."""
        memo = self.notes.memo
        if memo is None:
            return compute(*arguments)
        if key not in memo:
            memo[key] = compute(*arguments)
        return memo[key]


class Links(NamedTuple):
    """Listed pairs of rows, sorted by query. They take the place of a pattern's sequences.

    Attributes:
        queries: ``(pairs,)``: the row that reads, or ``GAP`` if the pair is not read.
        keys: ``(pairs,)``: the row that is read, and ``GAP`` at the same pairs.
        offsets: ``(query rows + 1,)``: row ``i`` has the pairs from ``offsets[i]`` to ``offsets[i + 1]``,
            among which there may be gaps. So may there be before the first row's.
        order: ``(pairs,)``: each pair's row of features. It is a permutation.
        gaps: Whether there may be any.
        bias: ``(pairs, heads or 1)``, float32 or float64, added to the logits. ``-inf`` forbids a pair to a
            head, but never to all heads. It is 0 at gaps, and each query's largest is 0.
    """

    queries: Tensor
    keys: Tensor
    offsets: Tensor
    order: Tensor
    gaps: bool = False
    bias: Tensor | None = None
