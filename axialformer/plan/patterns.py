"""Who reads whom: the one description that every back end takes."""

from typing import NamedTuple

from torch import Tensor

GAP = -1


def broadcast_strides(tensor: Tensor) -> list[int]:
    """For a kernel: 0 along each axis of size 1."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


class Sequences(NamedTuple):
    """Rows of a matrix, arranged as ``(batch, group)`` sequences of one length.

    Attributes:
        rows: ``(batch, group, length)``, int64, with any strides: the row at each position, or ``GAP``.
        gaps: Whether ``rows`` may hold a ``GAP``.
        grid: If the matrix is a whole grid, its ``(batch, group, length)``, which broadcast to those of
            ``rows``. Every position that is no gap then holds its own row of that grid.
        interleaved: The grid is stored as ``(batch, length, group)``.
        shared: Whether a row may stand in several sequences.
    """

    rows: Tensor
    gaps: bool = False
    grid: tuple[int, int, int] | None = None
    interleaved: bool = False
    shared: bool = False

    def without(self, kept: Tensor | None) -> "Sequences":
        """Make gaps where ``kept``, which broadcasts to ``rows``, is False."""
        return self if kept is None else self._replace(rows=self.rows.where(kept, GAP), gaps=True)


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
