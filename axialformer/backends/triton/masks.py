"""Which rows a tile holds, which pairs count, and which tiles hold any.

A program owns a tile of queries and walks the keys, except in the key gradient, where they swap.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from axialformer.backends.triton.views import Site, View, pointers


class Tables(NamedTuple):
    """The rows on both axes. Own position ``i`` meets the walked ones from ``first[i]`` up to ``end[i]``."""

    own: View
    walked: View
    first: View | None
    end: View | None
    walks_gaps: tl.constexpr


class Own(NamedTuple):
    """A program's tile: its positions, their rows, which of them are no gaps, and their windows."""

    positions: Any
    rows: Any
    present: Any
    first: Any
    end: Any


class Walked(NamedTuple):
    """A tile on the other axis, and its index."""

    step: Any
    positions: Any
    rows: Any
    present: Any


@triton.jit
def load_own(
    tables: Tables, site: Site, positions: tl.tensor, own_count: tl.tensor, walked_count: tl.tensor
) -> Own:
    rows = tl.load(pointers(tables.own, site, positions), positions < own_count, -1)
    present = rows >= 0
    if tables.first is None:
        first = tl.full(positions.shape, 0, tl.int32)
        end = tl.where(present, walked_count, 0)
    else:
        first = tl.load(pointers(tables.first, site, positions), present, 0).to(tl.int32)
        end = tl.load(pointers(tables.end, site, positions), present, 0).to(tl.int32)
    return Own(positions, rows, present, first, end)


@triton.jit
def load_walked(
    tables: Tables, site: Site, step: tl.tensor, tile: tl.constexpr, count: tl.tensor
) -> tuple[Walked, tl.tensor]:
    """Return a tile, and whether any of it is present."""
    positions = step * tile + tl.arange(0, tile)
    present = positions < count
    rows = tl.load(pointers(tables.walked, site, positions), present, -1)
    if tables.walks_gaps:
        # Packed into one integer that all threads test, or each would load the many rows that it needs.
        shifts = tl.arange(0, tile).to(tl.uint64 if tile > 32 else tl.uint32)
        bits = tl.sum((rows >= 0).to(shifts.dtype) << shifts)
        present, any_present = (bits >> shifts) & 1 != 0, bits != 0
    else:
        # A constant, which leaves the caller's loop free of branches, so that it can be pipelined.
        any_present = True
    return Walked(step, positions, rows, present), any_present


@triton.jit
def tile_range(own: Own, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the range of walked tiles that the windows span: empty if they all are."""
    reading = own.first < own.end
    end = tl.max(tl.where(reading, own.end, 0))
    return tl.min(tl.where(reading, own.first, end)) // tile, (end + tile - 1) // tile


@triton.jit
def allowed_pairs(tables: Tables, own: Own, walked: Walked) -> tl.tensor:
    allowed = own.present[:, None] & walked.present[None, :]
    if tables.first is not None:
        positions = walked.positions[None, :]
        allowed &= (positions >= own.first[:, None]) & (positions < own.end[:, None])
    return allowed
