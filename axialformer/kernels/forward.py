"""The forward kernel: a tile of queries walks its keys with a running softmax."""

import triton
import triton.language as tl

from axialformer.kernels.masks import Masks, allowed_pairs, load_rows, mask_bits, present, tile_range
from axialformer.kernels.scores import (
    Inputs,
    Scoring,
    Statistics,
    dropout_factors,
    masked_logits,
    matmul,
    store_statistic,
)
from axialformer.kernels.views import Sizes, View, load_vectors, locate, store_vectors


@triton.jit
def forward_kernel(
    inputs: Inputs,
    output: View,
    saved: Statistics,
    masks: Masks,
    scoring: Scoring,
    sizes: Sizes,
    row_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    site, tile = locate(sizes)
    queries = tile * row_tile + tl.arange(0, row_tile)
    rows = load_rows(masks, site, queries, site.query_count, site.key_count)
    query = load_vectors(inputs.query, site, queries, rows.present)

    # The lowest finite float32, so that a row of -inf logits gives weights of 0 and never inf - inf.
    peak = tl.full([row_tile], -3.4028234663852886e38, tl.float32)
    total = tl.full([row_tile], 0, tl.float32)
    mixed = tl.full(query.shape, 0, tl.float32)
    start, stop = tile_range(rows, column_tile)
    for step in range(start, stop):
        keys = step * column_tile + tl.arange(0, column_tile)
        bits = mask_bits(masks.columns, site, keys, site.key_count)
        if bits != 0:
            readable = present(masks.columns, bits, keys, site.key_count)
            key = load_vectors(inputs.key, site, keys, readable)
            value = load_vectors(inputs.value, site, keys, readable)
            allowed = allowed_pairs(masks, rows, keys, readable)
            logits = masked_logits(query, key, allowed, scoring, site, queries[:, None], keys[None, :])
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            decay = tl.exp(peak - new_peak)
            weights = tl.exp(logits - new_peak[:, None])
            peak = new_peak
            total = total * decay + tl.sum(weights, 1)
            weights *= dropout_factors(scoring.dropout, site, queries, step, column_tile)
            mixed = matmul(weights, value, scoring, mixed * decay[:, None])

    inverse_total = 1 / tl.where(total > 0, total, 1.0)
    store_vectors(output, site, queries, site.query_count, mixed * inverse_total[:, None])
    store_statistic(saved.peak, site, queries, peak)
    store_statistic(saved.inverse_total, site, queries, inverse_total)
