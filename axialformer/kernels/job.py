"""The argument that every kernel takes first, and how a program finds its place in it."""

from typing import NamedTuple

import triton
import triton.language as tl

from axialformer.kernels.masks import Masks, Rows, load_columns, load_rows
from axialformer.kernels.scores import Scoring, Statistics
from axialformer.kernels.views import Site, Sizes, View, locate


class Job(NamedTuple):
    """Keep a constexpr last, here and in any tuple that mixes views with None or constants.

    Triton 3.6 otherwise turns the constants inside later views into None within a loop.
    """

    query: View
    key: View
    value: View
    output_grad: View | None
    saved: Statistics
    masks: Masks
    scoring: Scoring
    sizes: Sizes
    row_tile: tl.constexpr
    column_tile: tl.constexpr


@triton.jit
def own_rows(job: Job, are_keys: tl.constexpr = False) -> tuple[Site, tl.tensor, Rows]:
    """Return this program's matrix, the index of its tile of rows, and those rows."""
    site, tile = locate(job.sizes)
    positions = tile * job.row_tile + tl.arange(0, job.row_tile)
    if are_keys:
        rows = load_rows(job.masks, site, positions, site.key_count, site.query_count)
    else:
        rows = load_rows(job.masks, site, positions, site.query_count, site.key_count)
    return site, tile, rows


@triton.jit
def columns_at(
    job: Job, site: Site, step: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the positions in tile ``step`` of the columns, which of them are present, and whether any is."""
    positions = step * job.column_tile + tl.arange(0, job.column_tile)
    counted, any_counted = load_columns(job.masks.columns, site, positions, count)
    return positions, counted, any_counted
