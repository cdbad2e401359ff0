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


class Rows(NamedTuple):
    """A tile's rows: where they are, whether they count, and their windows."""

    positions: Any
    present: Any
    first: Any
    end: Any


@triton.jit
def mask_bits(mask: View, site: Site, positions: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Pack a tile's mask into one integer, which is 0 when the tile can be skipped.

    Every thread can test that integer, where each would otherwise load the mask bytes that it needs.
    Without a mask it is a constant, which leaves a loop free of branches, so that it is pipelined.
    """
    if mask is None:
        bits = 1
    else:
        flags = tl.load(pointers(mask, site, positions), positions < count, 0) != 0
        flags = flags.to(tl.uint64 if positions.shape[0] > 32 else tl.uint32)
        bits = tl.sum(flags << tl.arange(0, positions.shape[0]).to(flags.dtype))
    return bits


@triton.jit
def present(mask: View, bits: tl.tensor, positions: tl.tensor, count: tl.tensor) -> tl.tensor:
    if mask is None:
        flags = positions < count
    else:
        flags = (bits >> tl.arange(0, positions.shape[0]).to(bits.dtype)) & 1 != 0
    return flags


@triton.jit
def load_rows(
    masks: Masks, site: Site, positions: tl.tensor, row_count: tl.tensor, column_count: tl.tensor
) -> Rows:
    counted = positions < row_count
    if masks.rows is not None:
        counted = tl.load(pointers(masks.rows, site, positions), counted, 0) != 0
    if masks.first is None:
        first = tl.full(positions.shape, 0, tl.int32)
        end = tl.where(counted, column_count, 0)
    else:
        first = tl.load(pointers(masks.first, site, positions), counted, 0).to(tl.int32)
        end = tl.load(pointers(masks.end, site, positions), counted, 0).to(tl.int32)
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
    if masks.first is not None:
        allowed &= (columns[None, :] >= rows.first[:, None]) & (columns[None, :] < rows.end[:, None])
    return allowed
