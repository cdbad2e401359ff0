"""Which rows a tile holds, which pairs count, and which tiles hold any.

A program owns a tile of queries and walks the keys, except in the key gradient, where they swap.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from axialformer.backends.triton.views import Site, View, pointers

_SCAN = tl.constexpr(128)  # positions that are searched for rows at once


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
    """A tile on the other axis, and its index. ``readable`` is ``present``, laid out for the logits."""

    step: Any
    positions: Any
    rows: Any
    present: Any
    readable: Any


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
def load_walked(tables: Tables, site: Site, step: tl.tensor, tile: tl.constexpr, count: tl.tensor) -> Walked:
    positions = step * tile + tl.arange(0, tile)
    present = positions < count
    rows = tl.load(pointers(tables.walked, site, positions), present, -1)
    readable = present
    if tables.walks_gaps:
        present = rows >= 0
        # Packed into one integer that all threads test, or each would load the many rows that it needs.
        shifts = tl.arange(0, tile).to(tl.uint64 if tile > 32 else tl.uint32)
        readable = (tl.sum(present.to(shifts.dtype) << shifts) >> shifts) & 1 != 0
    return Walked(step, positions, rows, present, readable)


@triton.jit
def tile_range(own: Own, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the range of walked tiles that the windows span: empty if they all are."""
    reading = own.first < own.end
    end = tl.max(tl.where(reading, own.end, 0))
    return tl.min(tl.where(reading, own.first, end)) // tile, (end + tile - 1) // tile


@triton.jit
def walk(
    tables: Tables, site: Site, own: Own, tile: tl.constexpr, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The same, less the tiles of gaps at either end. A loop that tested each tile would not be pipelined."""
    start, stop = tile_range(own, tile)
    if tables.walks_gaps:
        limit = tl.minimum(stop * tile, count)
        firsts, ends = tl.full([_SCAN], 0, tl.int32) + stop * tile, tl.full([_SCAN], 0, tl.int32)
        for base in tl.range(start * tile, limit, _SCAN, num_stages=1):
            positions = base + tl.arange(0, _SCAN)
            present = tl.load(pointers(tables.walked, site, positions), positions < limit, -1) >= 0
            firsts = tl.where(present, tl.minimum(firsts, positions), firsts)
            ends = tl.where(present, positions + 1, ends)
        start, stop = tl.min(firsts) // tile, (tl.max(ends) + tile - 1) // tile
    return start, stop


@triton.jit
def allowed_pairs(tables: Tables, own: Own, walked: Walked) -> tl.tensor:
    allowed = own.present[:, None] & walked.readable[None, :]
    if tables.first is not None:
        positions = walked.positions[None, :]
        allowed &= (positions >= own.first[:, None]) & (positions < own.end[:, None])
    return allowed
