"""Rotary time: queries and keys are turned as they are loaded, and their gradients are turned back."""

import triton
import triton.language as tl

from axialformer.backends.triton.job import Job
from axialformer.backends.triton.masks import Own
from axialformer.backends.triton.views import Site, Vectors, load_vectors


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(tile.to(tl.float32), [tile.shape[0], tile.shape[1] // 2, 2]))


@triton.jit
def turned(
    job: Job, turns: Vectors, site: Site, at: Own, tile: tl.tensor, sign: tl.constexpr = 1
) -> tl.tensor:
    """``turns`` is None or ``(frames, batch, head_dim)``: each pair's cosine and sine."""
    if turns is not None:
        frames = (at.positions // (job.frame_size >> 2)).to(tl.int64)
        cos, sin = _halves(load_vectors(turns, site.batch, frames, at.present))
        real, imaginary = _halves(tile)
        pairs = tl.join(real * cos - sign * imaginary * sin, sign * real * sin + imaginary * cos)
        tile = tl.reshape(pairs, tile.shape).to(tile.dtype)
    return tile


@triton.jit
def load_queries(job: Job, site: Site, at: Own) -> tl.tensor:
    return turned(job, job.query_turns, site, at, load_vectors(job.query, site.head, at.rows, at.present))


@triton.jit
def load_keys(job: Job, site: Site, at: Own) -> tl.tensor:
    return turned(job, job.key_turns, site, at, load_vectors(job.key, site.head, at.rows, at.present))
