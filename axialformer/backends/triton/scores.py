"""The arithmetic of one tile, which the forward and backward kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from axialformer.backends.triton.views import Site, View, pointers

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# A weight is dropped when a random number of this many bits falls below a threshold.
RANDOM_BITS = tl.constexpr(24)
# Logits are kept in base 2, whose exponential is one instruction.
LOG2_E = tl.constexpr(1.4426950408889634)
# The lowest finite float32. A running maximum starts here, so that it never gives inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Draws(NamedTuple):
    seed: Tensor
    threshold: int
    gain: float


class Scoring(NamedTuple):
    """How the products of queries and keys become weights.

    ``guarded`` says that a window or a bias may hide a key from only some of a tile's queries.
    """

    scale: float
    bias: View | None
    dropout: Draws | None
    guarded: tl.constexpr
    precision: tl.constexpr


class Statistics(NamedTuple):
    """Per query, what the backward pass needs in place of the attention matrix: views or loaded values.

    Attributes:
        peak: The largest logit.
        inverse_total: One over the sum of ``exp2(logit - peak)``.
        baseline: The output times its gradient, which the softmax subtracts from each weight's gradient.
        shift: The largest bias. It is taken off the bias first, so that a huge one rounds no product away.
    """

    peak: Any
    inverse_total: Any
    baseline: Any
    shift: Any


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, scoring: Scoring, total: tl.tensor = None) -> tl.tensor:
    """Return ``total + left @ right`` in float32, multiplying in the dtype of ``right``."""
    left = left.to(right.dtype)
    if INTERPRETED:  # The interpreter would multiply the bits of bfloat16 as integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=scoring.precision)


@triton.jit
def is_finite(tile: tl.tensor) -> tl.tensor:
    return tl.abs(tile.to(tl.float32)) < float("inf")


@triton.jit
def load_bias(
    scoring: Scoring, site: Site, queries: tl.tensor, keys: tl.tensor, allowed: tl.tensor
) -> tl.tensor:
    """Return the bias, or 0, with -inf where a pair is not allowed. The positions broadcast to the tile."""
    if scoring.bias is None:
        bias = 0.0
    else:
        inside = (queries < site.query_count) & (keys < site.key_count)
        loaded = tl.load(pointers(scoring.bias, site, queries, keys), inside, 0.0)
        if loaded.dtype == tl.float64:  # What is finite must stay so, or it would become a mask.
            loaded = tl.where((loaded < LOWEST) & (loaded != float("-inf")), LOWEST, loaded)
        bias = loaded.to(tl.float32)
    return tl.where(allowed, bias, float("-inf"))


@triton.jit
def masked_logits(
    own: tl.tensor, walked: tl.tensor, bias: tl.tensor, shift: tl.tensor, scoring: Scoring
) -> tl.tensor:
    """Forbidden pairs are selected away, since -inf added to NaN is NaN."""
    logits = matmul(own, tl.trans(walked), scoring) * (scoring.scale * LOG2_E)
    if scoring.bias is not None:
        logits += (bias - shift) * LOG2_E
    return tl.where(bias == float("-inf"), float("-inf"), logits)


@triton.jit
def dropout_factors(
    dropout: Draws,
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
