"""Which pairs count, and which tiles hold any.

A tile's rows are queries and its columns keys, except in the key gradient, where they swap.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from axialformer.kernels.views import Site, View, pointers


class Masks(NamedTuple):
    """Row ``i`` meets the columns from ``first[i]`` up to ``end[i]``, where both masks are True."""

    rows: View | None
    columns: View | None
    first: View | None
    end: View | None
    windowed: tl.constexpr


class Rows(NamedTuple):
    """A tile's rows: where they are, whether they count, and their windows."""

    positions: Any
    present: Any
    first: Any
    end: Any


@triton.jit
def load_columns(
    mask: View, site: Site, positions: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return which of a tile's columns are present, and whether any is."""
    counted = positions < count
    if mask is None:
        # A constant, which leaves the caller's loop free of branches, so that it can be pipelined.
        any_counted = True
    else:
        # Packed into one integer that all threads test, or each would load the many bytes that it needs.
        flags = tl.load(pointers(mask, site, positions), counted, 0) != 0
        shifts = tl.arange(0, positions.shape[0]).to(tl.uint64 if positions.shape[0] > 32 else tl.uint32)
        bits = tl.sum(flags.to(shifts.dtype) << shifts)
        counted, any_counted = (bits >> shifts) & 1 != 0, bits != 0
    return counted, any_counted


@triton.jit
def load_rows(
    masks: Masks, site: Site, positions: tl.tensor, row_count: tl.tensor, column_count: tl.tensor
) -> Rows:
    counted = positions < row_count
    if masks.rows is not None:
        counted = tl.load(pointers(masks.rows, site, positions), counted, 0) != 0
    if masks.windowed:
        first = tl.load(pointers(masks.first, site, positions), counted, 0).to(tl.int32)
        end = tl.load(pointers(masks.end, site, positions), counted, 0).to(tl.int32)
    else:
        first = tl.full(positions.shape, 0, tl.int32)
        end = tl.where(counted, column_count, 0)
    return Rows(positions, counted, first, end)


@triton.jit
def tile_range(rows: Rows, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the range of column tiles that the rows' windows span: empty if no row has any column."""
    reading = rows.first < rows.end
    end = tl.max(tl.where(reading, rows.end, 0))
    return tl.min(tl.where(reading, rows.first, end)) // tile, (end + tile - 1) // tile


@triton.jit
def allowed_pairs(masks: Masks, rows: Rows, columns: tl.tensor, columns_present: tl.tensor) -> tl.tensor:
    allowed = rows.present[:, None] & columns_present[None, :]
    if masks.windowed:
        allowed &= (columns[None, :] >= rows.first[:, None]) & (columns[None, :] < rows.end[:, None])
    return allowed
