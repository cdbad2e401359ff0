"""The arithmetic of one tile, which the forward and backward kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from axialformer.kernels.views import Site, View, pointers

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# A weight is dropped when a random number of this many bits falls below a threshold.
RANDOM_BITS = tl.constexpr(24)


class Dropout(NamedTuple):
    seed: Tensor
    threshold: int
    gain: float


class Scoring(NamedTuple):
    """How the products of queries and keys become weights."""

    scale: float
    bias: View | None
    dropout: Dropout | None
    precision: tl.constexpr


class Statistics(NamedTuple):
    """Per query, what the backward pass needs in place of the attention matrix: views or loaded values.

    Attributes:
        peak: The largest logit. Kept apart from the total, which a huge bias would round away.
        inverse_total: One over the sum of ``exp(logit - peak)``.
        baseline: The output times its gradient, which the softmax subtracts from each weight's gradient.
    """

    peak: Any
    inverse_total: Any
    baseline: Any


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, scoring: Scoring, total: tl.tensor = None) -> tl.tensor:
    """Return ``total + left @ right`` in float32, multiplying in the dtype of ``right``."""
    left = left.to(right.dtype)
    if INTERPRETED:  # The interpreter would multiply the bits of bfloat16 as integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=scoring.precision)


@triton.jit
def masked_logits(
    row_vectors: tl.tensor,
    column_vectors: tl.tensor,
    allowed: tl.tensor,
    scoring: Scoring,
    site: Site,
    queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    """``queries`` and ``keys`` are positions that broadcast to the tile, whichever way round it lies."""
    logits = matmul(row_vectors, tl.trans(column_vectors), scoring) * scoring.scale
    if scoring.bias is not None:
        inside = (queries < site.query_count) & (keys < site.key_count)
        logits += tl.load(pointers(scoring.bias, site, queries, keys), inside, 0.0).to(tl.float32)
    return tl.where(allowed, logits, float("-inf"))


@triton.jit
def dropout_factors(
    dropout: Dropout,
    site: Site,
    queries: tl.tensor,
    key_tile_index: tl.tensor,
    key_tile: tl.constexpr,
    transposed: tl.constexpr = False,
) -> tl.tensor:
    """Return what each weight is multiplied by. It depends on the seed and the pair, not on the tiling."""
    if dropout is None:
        factors = 1.0
    else:
        # Each index has a word of Philox's key or counter to itself, so none overflows into another.
        # One draw yields four words, for four neighbouring keys.
        quads = key_tile_index * (key_tile // 4) + tl.arange(0, key_tile // 4)
        quads, queries = tl.broadcast(quads[None, :], queries[:, None])
        seed = tl.load(dropout.seed) + site.head
        a, b, c, d = tl.philox(seed, quads, queries, site.group.to(tl.int32), site.batch.to(tl.int32))
        words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
        factors = tl.where((words >> (32 - RANDOM_BITS)).to(tl.int32) < dropout.threshold, 0.0, dropout.gain)
        if transposed:
            factors = tl.trans(factors)
    return factors


@triton.jit
def load_statistic(view: View, site: Site, queries: tl.tensor) -> tl.tensor:
    return tl.load(pointers(view, site, None, queries), queries < site.query_count, 0.0)


@triton.jit
def store_statistic(view: View, site: Site, queries: tl.tensor, values: tl.tensor) -> None:
    tl.store(pointers(view, site, None, queries), values, queries < site.query_count)
