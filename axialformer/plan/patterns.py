"""Who reads whom: the one description that every back end takes."""

from typing import NamedTuple

from torch import Tensor

GAP = -1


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
        bias: ``(batch, group, heads, queries, keys)`` by position, in any float dtype, where any axis may have
            size 1. It is added to the logits, and ``-inf`` forbids a pair. At a gap it may hold anything.
    """

    queries: Sequences
    keys: Sequences
    first: Tensor | None = None
    end: Tensor | None = None
    bias: Tensor | None = None
