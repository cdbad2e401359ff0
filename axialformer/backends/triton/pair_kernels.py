"""The kernels for listed pairs. Each is the only writer of its results: there are no atomics.

No pair is projected. A query times the keys' weight, ``folded``, meets the features directly, and their
weighted sum, ``pooled``, is multiplied by the values' weight afterwards. All arithmetic is float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from axialformer.backends.triton.scores import LOG2_E, LOWEST, RANDOM_BITS, Draws
from axialformer.backends.triton.views import Vectors, load_vectors, store_vectors


class Lists(NamedTuple):
    """What a walk over a query's pairs reads. A constexpr comes last for the reason given in ``Job``.

    ``features`` and ``bias`` have a row for each pair, and ``statistics`` a peak and an inverse total for
    each query and head.
    """

    query: Vectors
    key: Vectors
    value: Vectors
    offsets: Tensor
    keys: Tensor
    order: Tensor
    statistics: Tensor
    features: Vectors | None
    folded: Vectors | None
    bias: Vectors | None
    dropout: Draws | None
    scale: float
    heads: tl.constexpr
    tile: tl.constexpr


class Shares(NamedTuple):
    """A number for each pair and head, 0 if it is not read, that multiplies the vector of its query."""

    numbers: Vectors
    vectors: Vectors


@triton.jit
def _own(offsets: tl.tensor, heads: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's row, head and range of pairs. A row's heads are neighbours, to share a cache."""
    index = tl.program_id(0).to(tl.int64)
    row = index // heads
    return row, index % heads, tl.load(offsets + row), tl.load(offsets + row + 1)


@triton.jit
def _load(view: Vectors, head: tl.tensor, rows: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return load_vectors(view, head, rows, wanted).to(tl.float32)


@triton.jit
def _load_row(view: Vectors, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    lane = tl.arange(0, 1)
    return _load(view, head, row + lane, lane == 0)


@triton.jit
def _store_sum(view: Vectors, head: tl.tensor, row: tl.tensor, terms: tl.tensor) -> None:
    lane = tl.arange(0, 1)
    store_vectors(view, head, row + lane, lane == 0, tl.sum(terms, 0)[None, :])


@triton.jit
def _scored(
    job: Lists, head: tl.tensor, pairs: tl.tensor, stop: tl.tensor, query: tl.tensor, folded: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return which pairs this head reads, and their logits, keys, values and features."""
    rows = tl.load(job.keys + pairs, pairs < stop, -1)
    read = rows >= 0
    bias = 0.0
    if job.bias is not None:
        loaded = tl.reshape(load_vectors(job.bias, head, pairs, read), [job.tile])
        read &= loaded != float("-inf")
        bias = loaded.to(tl.float32)
    key = _load(job.key, head, rows, read)
    products = tl.sum(key * query, 1)
    features = 0.0
    if job.features is not None:
        features = _load(job.features, head, tl.load(job.order + pairs, read, 0), read)
        products += tl.sum(features * folded, 1)
    logits = tl.where(read, (products * job.scale + bias) * LOG2_E, float("-inf"))
    return read, logits, key, _load(job.value, head, rows, read), features


@triton.jit
def _dropout_factors(dropout: Draws, head: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    if dropout is None:
        factors = 1.0
    else:
        low, high = pairs.to(tl.int32), (pairs >> 32).to(tl.int32)
        words, _, _, _ = tl.philox(tl.load(dropout.seed), low, high, low * 0 + head.to(tl.int32), low * 0)
        factors = tl.where((words >> (32 - RANDOM_BITS)).to(tl.int32) < dropout.threshold, 0.0, dropout.gain)
    return factors


@triton.jit
def pair_forward_kernel(job: Lists, mixed: Vectors, pooled: Vectors) -> None:
    """One head of one query walks its pairs with a running softmax."""
    row, head, start, stop = _own(job.offsets, job.heads)
    query, folded = _load_row(job.query, head, row), 0.0
    if job.features is not None:
        folded = _load_row(job.folded, head, row)
        feature_sum = tl.full([job.tile, pooled.width], 0, tl.float32)
    value_sum = tl.full([job.tile, mixed.width], 0, tl.float32)
    totals = tl.full([job.tile], 0, tl.float32)
    peak = tl.full([], LOWEST, tl.float32)
    for first in range(start, stop, job.tile):
        pairs = tl.arange(0, job.tile).to(tl.int64) + first
        _, logits, _key, value, features = _scored(job, head, pairs, stop, query, folded)
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(logits - new_peak)
        peak, totals = new_peak, totals * decay + weights
        weights *= _dropout_factors(job.dropout, head, pairs)
        value_sum = value_sum * decay + weights[:, None] * value
        if job.features is not None:
            feature_sum = feature_sum * decay + weights[:, None] * features
    total = tl.sum(totals, 0)
    inverse_total = tl.where(total == 0, 0.0, 1 / total)
    _store_sum(mixed, head, row, value_sum * inverse_total)
    if job.features is not None:
        _store_sum(pooled, head, row, feature_sum * inverse_total)
    statistics = job.statistics + 2 * (row * job.heads + head)
    tl.store(statistics, peak)
    tl.store(statistics + 1, inverse_total)


@triton.jit
def pair_query_grad_kernel(
    job: Lists,
    output: Vectors,
    output_grad: Vectors,
    query_grad: Vectors,
    logit_grads: Vectors,
    kept_weights: Vectors,
    pooled_grad: Vectors,
    folded_grad: Vectors,
    pooled: Vectors,
) -> None:
    """The same walk. It leaves each pair's weight and logit gradient for the other kernels."""
    row, head, start, stop = _own(job.offsets, job.heads)
    query, folded = _load_row(job.query, head, row), 0.0
    to_values = _load_row(output_grad, head, row)
    baseline = tl.sum(_load_row(output, head, row) * to_values)
    statistics = job.statistics + 2 * (row * job.heads + head)
    peak, inverse_total = tl.load(statistics), tl.load(statistics + 1)
    if job.features is not None:
        folded, to_features = _load_row(job.folded, head, row), _load_row(pooled_grad, head, row)
        folded_sum = tl.full([job.tile, pooled.width], 0, tl.float32)
        feature_sum = tl.full([job.tile, pooled.width], 0, tl.float32)
    query_sum = tl.full([job.tile, output.width], 0, tl.float32)
    for first in range(start, stop, job.tile):
        pairs = tl.arange(0, job.tile).to(tl.int64) + first
        read, logits, key, value, features = _scored(job, head, pairs, stop, query, folded)
        weight_grad = tl.sum(value * to_values, 1)
        if job.features is not None:
            weight_grad += tl.sum(features * to_features, 1)
        weights = tl.exp2(logits - peak) * inverse_total
        kept = tl.where(read, weights * _dropout_factors(job.dropout, head, pairs), 0.0)
        logit_grad = tl.where(read, kept * weight_grad - weights * baseline, 0.0)[:, None]
        store_vectors(logit_grads, head, pairs, read, logit_grad)
        store_vectors(kept_weights, head, pairs, read, kept[:, None])
        query_sum += logit_grad * key
        if job.features is not None:
            folded_sum += logit_grad * features
            feature_sum += kept[:, None] * features
    _store_sum(query_grad, head, row, query_sum * job.scale)
    if job.features is not None:
        _store_sum(folded_grad, head, row, folded_sum * job.scale)
        _store_sum(pooled, head, row, feature_sum)


@triton.jit
def _terms(
    shares: Shares, head: tl.tensor, pairs: tl.tensor, queries: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """A vector whose share is 0 is not loaded, since it may be NaN."""
    numbers = _load(shares.numbers, head, pairs, wanted)
    return numbers * _load(shares.vectors, head, queries, tl.reshape(numbers, pairs.shape) != 0)


@triton.jit
def pair_key_value_grad_kernel(
    to_keys: Shares,
    to_values: Shares,
    queries: tl.tensor,
    by_key: tl.tensor,
    offsets: tl.tensor,
    key_grad: Vectors,
    value_grad: Vectors,
    scale: float,
    heads: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One head of one key walks the pairs that read it, always in the same order."""
    row, head, start, stop = _own(offsets, heads)
    key_sum = tl.full([tile, key_grad.width], 0, tl.float32)
    value_sum = tl.full([tile, value_grad.width], 0, tl.float32)
    for first in range(start, stop, tile):
        slots = tl.arange(0, tile).to(tl.int64) + first
        pairs = tl.load(by_key + slots, slots < stop, 0)
        readers = tl.load(queries + pairs, slots < stop, 0)
        key_sum += _terms(to_keys, head, pairs, readers, slots < stop)
        value_sum += _terms(to_values, head, pairs, readers, slots < stop)
    _store_sum(key_grad, head, row, key_sum * scale)
    _store_sum(value_grad, head, row, value_sum)


@triton.jit
def pair_feature_grad_kernel(
    to_keys: Shares,
    to_values: Shares,
    queries: tl.tensor,
    order: tl.tensor,
    feature_grad: Vectors,
    count: int,
    scale: float,
    heads: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A tile of the ``count`` (disguised) pairs walks the heads."""
    pairs = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    inside = pairs < (count >> 2)
    readers = tl.load(queries + pairs, inside, 0)
    total = tl.full([tile, feature_grad.width], 0, tl.float32)
    head = tl.full([], 0, tl.int64)
    for _ in range(heads):
        total += _terms(to_keys, head, pairs, readers, inside) * scale
        total += _terms(to_values, head, pairs, readers, inside)
        head += 1
    store_vectors(feature_grad, head * 0, tl.load(order + pairs, inside, 0), inside, total)
