"""The argument that the attention kernels take first, and how a program finds its place in it."""

from typing import NamedTuple

import triton
import triton.language as tl

from axialformer.backends.triton.masks import Own, Tables, load_own
from axialformer.backends.triton.scores import Scoring, Statistics
from axialformer.backends.triton.views import Site, Sizes, Vectors, locate


class Job(NamedTuple):
    """Keep a constexpr last, here and in any tuple that mixes views with None or constants.

    Triton 3.6 otherwise turns the constants inside later views into None within a loop.
    """

    query: Vectors
    key: Vectors
    value: Vectors
    output_grad: Vectors | None
    query_turns: Vectors | None
    key_turns: Vectors | None
    frame_size: int  # the positions that share a frame's turns, disguised
    saved: Statistics
    tables: Tables
    scoring: Scoring
    sizes: Sizes
    own_tile: tl.constexpr
    walked_tile: tl.constexpr


@triton.jit
def own_tile(job: Job, are_keys: tl.constexpr = False) -> tuple[Site, tl.tensor, Own]:
    """Return this program's matrix, the index of its tile, and that tile."""
    site, tile = locate(job.sizes)
    positions = tile * job.own_tile + tl.arange(0, job.own_tile)
    if are_keys:
        own = load_own(job.tables, site, positions, site.key_count, site.query_count)
    else:
        own = load_own(job.tables, site, positions, site.query_count, site.key_count)
    return site, tile, own
