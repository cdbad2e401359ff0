"""The backward kernels. Each recomputes the weights and is the only writer of its results: no atomics."""

import triton
import triton.language as tl

from axialformer.kernels.job import Job, columns_at, own_rows
from axialformer.kernels.masks import Rows, allowed_pairs, load_rows, tile_range
from axialformer.kernels.scores import (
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
def _load_statistics(job: Job, site: Site, queries: tl.tensor) -> Statistics:
    return Statistics(
        load_statistic(job.saved.peak, site, queries),
        load_statistic(job.saved.inverse_total, site, queries),
        load_statistic(job.saved.baseline, site, queries),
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
    job: Job,
    query: tl.tensor,
    output_grad: tl.tensor,
    statistics: Statistics,
    site: Site,
    rows: Rows,
    key_tile: tl.tensor,
    keys: tl.tensor,
    readable: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gradient of a ``(queries, keys)`` tile of logits, and the keys that it loaded."""
    key = load_vectors(job.key, site, keys, readable)
    value = load_vectors(job.value, site, keys, readable)
    allowed = allowed_pairs(job.masks, rows, keys, readable)
    logits = masked_logits(query, key, allowed, job.scoring, site, rows.positions[:, None], keys[None, :])
    factors = dropout_factors(job.scoring.dropout, site, rows.positions, key_tile, keys.shape[0])
    weight_grad = matmul(output_grad, tl.trans(value), job.scoring)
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
def query_grad_kernel(job: Job, output: View, query_grad: View) -> None:
    """A tile of queries walks its keys. It also writes the baseline, so it runs before the other two."""
    site, _, rows = own_rows(job)
    queries = rows.positions
    query = load_vectors(job.query, site, queries, rows.present)
    output_grad = load_vectors(job.output_grad, site, queries, rows.present)
    mixed = load_vectors(output, site, queries, rows.present)
    baseline = tl.sum(mixed.to(tl.float32) * output_grad.to(tl.float32), 1)
    store_statistic(job.saved.baseline, site, queries, baseline)
    peak = load_statistic(job.saved.peak, site, queries)
    inverse_total = load_statistic(job.saved.inverse_total, site, queries)
    statistics = Statistics(peak[:, None], inverse_total[:, None], baseline[:, None])

    query_sum = tl.full(query.shape, 0, tl.float32)
    start, stop = tile_range(rows, job.column_tile)
    for step in range(start, stop):
        keys, readable, any_readable = columns_at(job, site, step, site.key_count)
        if any_readable:
            logit_grad, key = _logit_grad(
                job, query, output_grad, statistics, site, rows, step, keys, readable
            )
            query_sum = matmul(logit_grad, key, job.scoring, query_sum)
    store_vectors(query_grad, site, queries, site.query_count, query_sum * job.scoring.scale)


@triton.jit
def key_value_grad_kernel(job: Job, key_grad: View, value_grad: View) -> None:
    """A tile of keys walks its share of the queries that read it. ``job.masks`` has the keys as its rows."""
    site, tile, rows = own_rows(job, are_keys=True)
    keys = rows.positions
    key = load_vectors(job.key, site, keys, rows.present)
    value = load_vectors(job.value, site, keys, rows.present)

    key_sum = tl.full(key.shape, 0, tl.float32)
    value_sum = tl.full(value.shape, 0, tl.float32)
    start, stop = tile_range(rows, job.column_tile)
    start, stop = _share(start, stop)
    for step in range(start, stop):
        queries, reading, any_reading = columns_at(job, site, step, site.query_count)
        if any_reading:
            query = load_vectors(job.query, site, queries, reading)
            output_grad = load_vectors(job.output_grad, site, queries, reading)
            statistics = _load_statistics(job, site, queries[None, :])
            allowed = allowed_pairs(job.masks, rows, queries, reading)
            logits = masked_logits(key, query, allowed, job.scoring, site, queries[None, :], keys[:, None])
            factors = dropout_factors(job.scoring.dropout, site, queries, tile, job.row_tile, transposed=True)
            weight_grad = matmul(value, tl.trans(output_grad), job.scoring)
            weights, logit_grad = _softmax_backward(logits, factors, weight_grad, statistics)
            value_sum = matmul(weights, output_grad, job.scoring, value_sum)
            key_sum = matmul(logit_grad, query, job.scoring, key_sum)
    store_vectors(key_grad, _partial_site(site), keys, site.key_count, key_sum * job.scoring.scale)
    store_vectors(value_grad, _partial_site(site), keys, site.key_count, value_sum)


@triton.jit
def bias_grad_kernel(job: Job, bias_grad: View, copies: Sizes, copy_count: int) -> None:
    """A tile of the bias walks its share of the ``copy_count`` (disguised) tiles that it is broadcast to.

    ``job.sizes`` spans the axes that the bias has and ``copies`` those that it lacks. On each axis one of
    the two indices is 0, so their sum is the position.
    """
    own, tile = locate(job.sizes)
    key_tiles = (own.key_count + job.column_tile - 1) // job.column_tile
    key_tile, query_tile = tile % key_tiles, tile // key_tiles

    bias_sum = tl.full([job.row_tile, job.column_tile], 0, tl.float32)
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
        queries = (query_tile + step % (copies.tiles >> 2)) * job.row_tile + tl.arange(0, job.row_tile)
        rows = load_rows(job.masks, site, queries, site.query_count, site.key_count)
        keys, readable, any_readable = columns_at(job, site, key_tile, site.key_count)
        first_tile, end_tile = tile_range(rows, job.column_tile)
        if any_readable & (first_tile <= key_tile) & (key_tile < end_tile):
            query = load_vectors(job.query, site, queries, rows.present)
            output_grad = load_vectors(job.output_grad, site, queries, rows.present)
            statistics = _load_statistics(job, site, queries[:, None])
            bias_sum += _logit_grad(
                job, query, output_grad, statistics, site, rows, key_tile, keys, readable
            )[0]

    own_queries = query_tile * job.row_tile + tl.arange(0, job.row_tile)[:, None]
    own_keys = key_tile * job.column_tile + tl.arange(0, job.column_tile)[None, :]
    if own.query_count == 1:
        bias_sum = tl.broadcast_to(tl.sum(bias_sum, 0)[None, :], bias_sum.shape)
    inside = (own_queries < own.query_count) & (own_keys < own.key_count)
    tl.store(pointers(bias_grad, _partial_site(own), own_queries, own_keys), bias_sum, inside)
