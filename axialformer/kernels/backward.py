"""The backward kernels. Each recomputes the weights and is the only writer of its results: no atomics."""

import triton
import triton.language as tl

from axialformer.kernels.masks import Masks, Rows, allowed_pairs, load_rows, mask_bits, present, tile_range
from axialformer.kernels.scores import (
    Inputs,
    Scoring,
    Statistics,
    dropout_factors,
    load_statistic,
    masked_logits,
    matmul,
    store_statistic,
)
from axialformer.kernels.views import (
    Site,
    Sizes,
    View,
    load_vectors,
    locate,
    pointers,
    site_at,
    store_vectors,
)


@triton.jit
def _load_statistics(saved: Statistics, site: Site, queries: tl.tensor) -> Statistics:
    return Statistics(
        load_statistic(saved.peak, site, queries),
        load_statistic(saved.inverse_total, site, queries),
        load_statistic(saved.baseline, site, queries),
    )


@triton.jit
def _softmax_backward(
    logits: tl.tensor, factors: tl.tensor, weight_grad: tl.tensor, statistics: Statistics
) -> tuple[tl.tensor, tl.tensor]:
    """Return the weights after dropout and, given their gradient, that of the logits."""
    weights = tl.exp(logits - statistics.peak) * statistics.inverse_total
    return weights * factors, weights * (weight_grad * factors - statistics.baseline)


@triton.jit
def _logit_grad(
    inputs: Inputs,
    query: tl.tensor,
    output_grad: tl.tensor,
    statistics: Statistics,
    masks: Masks,
    scoring: Scoring,
    site: Site,
    rows: Rows,
    key_tile: tl.tensor,
    keys: tl.tensor,
    readable: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gradient of a ``(queries, keys)`` tile of logits, and the keys that it loaded."""
    key = load_vectors(inputs.key, site, keys, readable)
    value = load_vectors(inputs.value, site, keys, readable)
    allowed = allowed_pairs(masks, rows, keys, readable)
    logits = masked_logits(query, key, allowed, scoring, site, rows.positions[:, None], keys[None, :])
    factors = dropout_factors(scoring.dropout, site, rows.positions, key_tile, keys.shape[0])
    weight_grad = matmul(output_grad, tl.trans(value), scoring)
    _, logit_grad = _softmax_backward(logits, factors, weight_grad, statistics)
    return logit_grad, key


@triton.jit
def _share(start: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's part of a loop that is split along the grid's second axis."""
    steps = (stop - start + tl.num_programs(1) - 1) // tl.num_programs(1)
    start += tl.program_id(1) * steps
    return start, tl.minimum(start + steps, stop)


@triton.jit
def _partial_site(site: Site) -> Site:
    """Return where this program's partial sum goes, on a first axis of ``batch * splits``."""
    batch = site.batch * tl.num_programs(1) + tl.program_id(1)
    return Site(batch, site.group, site.head, site.query_count, site.key_count)


@triton.jit
def query_grad_kernel(
    inputs: Inputs,
    output: View,
    query_grad: View,
    saved: Statistics,
    masks: Masks,
    scoring: Scoring,
    sizes: Sizes,
    row_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """A tile of queries walks its keys. It also writes the baseline, so it runs before the other two."""
    site, tile = locate(sizes)
    queries = tile * row_tile + tl.arange(0, row_tile)
    rows = load_rows(masks, site, queries, site.query_count, site.key_count)
    query = load_vectors(inputs.query, site, queries, rows.present)
    output_grad = load_vectors(inputs.output_grad, site, queries, rows.present)
    mixed = load_vectors(output, site, queries, rows.present)
    baseline = tl.sum(mixed.to(tl.float32) * output_grad.to(tl.float32), 1)
    store_statistic(saved.baseline, site, queries, baseline)
    peak = load_statistic(saved.peak, site, queries)
    inverse_total = load_statistic(saved.inverse_total, site, queries)
    statistics = Statistics(peak[:, None], inverse_total[:, None], baseline[:, None])

    query_sum = tl.full(query.shape, 0, tl.float32)
    start, stop = tile_range(rows, column_tile)
    for step in range(start, stop):
        keys = step * column_tile + tl.arange(0, column_tile)
        bits = mask_bits(masks.columns, site, keys, site.key_count)
        if bits != 0:
            readable = present(masks.columns, bits, keys, site.key_count)
            logit_grad, key = _logit_grad(
                inputs, query, output_grad, statistics, masks, scoring, site, rows, step, keys, readable
            )
            query_sum = matmul(logit_grad, key, scoring, query_sum)
    store_vectors(query_grad, site, queries, site.query_count, query_sum * scoring.scale)


@triton.jit
def key_value_grad_kernel(
    inputs: Inputs,
    key_grad: View,
    value_grad: View,
    saved: Statistics,
    masks: Masks,
    scoring: Scoring,
    sizes: Sizes,
    row_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """A tile of keys walks its share of the queries that read it. ``masks`` has the keys as its rows."""
    site, tile = locate(sizes)
    keys = tile * row_tile + tl.arange(0, row_tile)
    rows = load_rows(masks, site, keys, site.key_count, site.query_count)
    key = load_vectors(inputs.key, site, keys, rows.present)
    value = load_vectors(inputs.value, site, keys, rows.present)

    key_sum = tl.full(key.shape, 0, tl.float32)
    value_sum = tl.full(value.shape, 0, tl.float32)
    start, stop = tile_range(rows, column_tile)
    start, stop = _share(start, stop)
    for step in range(start, stop):
        queries = step * column_tile + tl.arange(0, column_tile)
        bits = mask_bits(masks.columns, site, queries, site.query_count)
        if bits != 0:
            reading = present(masks.columns, bits, queries, site.query_count)
            query = load_vectors(inputs.query, site, queries, reading)
            output_grad = load_vectors(inputs.output_grad, site, queries, reading)
            statistics = _load_statistics(saved, site, queries[None, :])
            allowed = allowed_pairs(masks, rows, queries, reading)
            logits = masked_logits(key, query, allowed, scoring, site, queries[None, :], keys[:, None])
            factors = dropout_factors(scoring.dropout, site, queries, tile, row_tile, transposed=True)
            weight_grad = matmul(value, tl.trans(output_grad), scoring)
            weights, logit_grad = _softmax_backward(logits, factors, weight_grad, statistics)
            value_sum = matmul(weights, output_grad, scoring, value_sum)
            key_sum = matmul(logit_grad, query, scoring, key_sum)
    store_vectors(key_grad, _partial_site(site), keys, site.key_count, key_sum * scoring.scale)
    store_vectors(value_grad, _partial_site(site), keys, site.key_count, value_sum)


@triton.jit
def bias_grad_kernel(
    inputs: Inputs,
    bias_grad: View,
    copies: Sizes,
    copy_count: int,
    saved: Statistics,
    masks: Masks,
    scoring: Scoring,
    sizes: Sizes,
    row_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """A tile of the bias walks its share of the ``copy_count`` (disguised) tiles that it is broadcast to.

    ``sizes`` spans the axes that the bias has and ``copies`` those that it lacks. On each axis one of
    the two indices is 0, so their sum is the position.
    """
    own, tile = locate(sizes)
    key_tiles = (own.key_count + column_tile - 1) // column_tile
    key_tile, query_tile = tile % key_tiles, tile // key_tiles
    keys = key_tile * column_tile + tl.arange(0, column_tile)

    bias_sum = tl.full([row_tile, column_tile], 0, tl.float32)
    start, stop = _share(0, copy_count >> 2)
    for step in range(start, stop):
        copy = site_at(step // (copies.tiles >> 2), copies)
        site = Site(
            own.batch + copy.batch,
            own.group + copy.group,
            own.head + copy.head,
            copy.query_count,
            own.key_count,
        )
        queries = (query_tile + step % (copies.tiles >> 2)) * row_tile + tl.arange(0, row_tile)
        rows = load_rows(masks, site, queries, site.query_count, site.key_count)
        bits = mask_bits(masks.columns, site, keys, site.key_count)
        readable = present(masks.columns, bits, keys, site.key_count)
        allowed = allowed_pairs(masks, rows, keys, readable)
        if tl.max(allowed.to(tl.int32)) > 0:
            query = load_vectors(inputs.query, site, queries, rows.present)
            output_grad = load_vectors(inputs.output_grad, site, queries, rows.present)
            statistics = _load_statistics(saved, site, queries[:, None])
            logit_grad, _ = _logit_grad(
                inputs, query, output_grad, statistics, masks, scoring, site, rows, key_tile, keys, readable
            )
            bias_sum += logit_grad

    own_queries = query_tile * row_tile + tl.arange(0, row_tile)[:, None]
    if own.query_count == 1:
        bias_sum = tl.broadcast_to(tl.sum(bias_sum, 0)[None, :], bias_sum.shape)
    inside = (own_queries < own.query_count) & (keys[None, :] < own.key_count)
    tl.store(pointers(bias_grad, _partial_site(own), own_queries, keys[None, :]), bias_sum, inside)
