"""The backward kernels. Each is the only writer of its results: there are no atomics."""

import triton
import triton.language as tl

from axialformer.backends.triton.job import Job, own_tile
from axialformer.backends.triton.masks import (
    Own,
    Walked,
    allowed_pairs,
    load_own,
    load_walked,
    tile_range,
    walk,
)
from axialformer.backends.triton.scores import (
    Statistics,
    dropout_factors,
    is_finite,
    load_bias,
    load_statistic,
    masked_logits,
    matmul,
    store_statistic,
)
from axialformer.backends.triton.turning import load_keys, load_queries, turned
from axialformer.backends.triton.views import (
    Site,
    Sizes,
    Vectors,
    View,
    load_vectors,
    locate,
    pointers,
    site_at,
    store_vectors,
)

# How many partial sums of a shared row are loaded at once.
PARTS = tl.constexpr(16)


@triton.jit
def _load_statistics(job: Job, site: Site, queries: tl.tensor, baseline: tl.tensor = None) -> Statistics:
    if baseline is None:
        baseline = load_statistic(job.saved.baseline, site, queries)
    return Statistics(
        load_statistic(job.saved.peak, site, queries),
        load_statistic(job.saved.inverse_total, site, queries),
        baseline,
        load_statistic(job.saved.shift, site, queries),
    )


@triton.jit
def _softmax_backward(
    job: Job, logits: tl.tensor, factors: tl.tensor, weight_grad: tl.tensor, statistics: Statistics
) -> tuple[tl.tensor, tl.tensor]:
    """Return the weights after dropout and, given their gradient, that of the logits."""
    weights = tl.exp2(logits - statistics.peak) * statistics.inverse_total
    logit_grad = weights * (weight_grad * factors - statistics.baseline)
    if job.scoring.guarded:
        unread = logits == float("-inf")
        weights, logit_grad = tl.where(unread, 0.0, weights), tl.where(unread, 0.0, logit_grad)
    return weights * factors, logit_grad


@triton.jit
def _logit_grad(
    job: Job,
    site: Site,
    own: Own,
    keys: Walked,
    query: tl.tensor,
    output_grad: tl.tensor,
    statistics: Statistics,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gradient of a ``(queries, keys)`` tile of logits, and the keys that it loaded."""
    key = load_keys(job, site, keys)
    value = load_vectors(job.value, site.head, keys.rows, keys.present)
    allowed = allowed_pairs(job.tables, own, keys)
    bias = load_bias(job.scoring, site, own.positions[:, None], keys.positions[None, :], allowed)
    logits = masked_logits(query, key, bias, statistics.shift, job.scoring)
    factors = dropout_factors(job.scoring.dropout, site, own.positions, keys.step, job.walked_tile)
    weight_grad = matmul(output_grad, tl.trans(value), job.scoring)
    _, logit_grad = _softmax_backward(job, logits, factors, weight_grad, statistics)
    return logit_grad, key


@triton.jit
def _query_sum(job: Job, site: Site, own: Own, baseline: tl.tensor, careful: tl.constexpr) -> tl.tensor:
    query = load_queries(job, site, own)
    output_grad = load_vectors(job.output_grad, site.head, own.rows, own.present)
    statistics = _load_statistics(job, site, own.positions[:, None], baseline[:, None])
    query_sum = tl.full(query.shape, 0, tl.float32)
    start, stop = walk(job.tables, site, own, job.walked_tile, site.key_count)
    for step in range(start, stop):
        keys = load_walked(job.tables, site, step, job.walked_tile, site.key_count)
        logit_grad, key = _logit_grad(job, site, own, keys, query, output_grad, statistics)
        if careful:
            key = tl.where(is_finite(key), key, tl.zeros_like(key))
        query_sum = matmul(logit_grad, key, job.scoring, query_sum)
    return query_sum


@triton.jit
def query_grad_kernel(job: Job, output: Vectors, query_grad: Vectors) -> None:
    """A tile of queries walks its keys. It also writes the baseline, so it runs before the others."""
    site, _, own = own_tile(job)
    output_grad = load_vectors(job.output_grad, site.head, own.rows, own.present)
    mixed = load_vectors(output, site.head, own.rows, own.present)
    baseline = tl.sum(mixed.to(tl.float32) * output_grad.to(tl.float32), 1)
    store_statistic(job.saved.baseline, site, own.positions, baseline)

    query_sum = _query_sum(job, site, own, baseline, careful=False)
    if job.scoring.guarded and tl.min(is_finite(query_sum).to(tl.int32)) == 0:
        query_sum = _query_sum(job, site, own, baseline, careful=True)
    query_sum = turned(job, job.query_turns, site, own, query_sum, -1)
    store_vectors(query_grad, site.head, own.rows, own.present, query_sum * job.scoring.scale)


@triton.jit
def _share(start: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's part of a loop that is split along the grid's second axis."""
    steps = (stop - start + tl.num_programs(1) - 1) // tl.num_programs(1)
    start += tl.program_id(1) * steps
    return start, tl.minimum(start + steps, stop)


@triton.jit
def _partial(index: tl.tensor) -> tl.tensor:
    """Return where this program's partial sum goes, on an axis that is ``splits`` times as long."""
    return index * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def key_value_grad_kernel(job: Job, slots: View, key_grad: Vectors, value_grad: Vectors) -> None:
    """A tile of keys walks its share of the queries that read it. ``slots`` has the rows that it writes."""
    site, tile, own = own_tile(job, are_keys=True)
    key = load_keys(job, site, own)
    value = load_vectors(job.value, site.head, own.rows, own.present)

    key_sum = tl.full(key.shape, 0, tl.float32)
    value_sum = tl.full(value.shape, 0, tl.float32)
    start, stop = walk(job.tables, site, own, job.walked_tile, site.query_count)
    start, stop = _share(start, stop)
    for step in range(start, stop):
        queries = load_walked(job.tables, site, step, job.walked_tile, site.query_count)
        query = load_queries(job, site, queries)
        output_grad = load_vectors(job.output_grad, site.head, queries.rows, queries.present)
        statistics = _load_statistics(job, site, queries.positions[None, :])
        allowed = allowed_pairs(job.tables, own, queries)
        bias = load_bias(job.scoring, site, queries.positions[None, :], own.positions[:, None], allowed)
        logits = masked_logits(key, query, bias, statistics.shift, job.scoring)
        factors = dropout_factors(job.scoring.dropout, site, queries.positions, tile, job.own_tile, True)
        weight_grad = matmul(value, tl.trans(output_grad), job.scoring)
        weights, logit_grad = _softmax_backward(job, logits, factors, weight_grad, statistics)
        value_sum = matmul(weights, output_grad, job.scoring, value_sum)
        key_sum = matmul(logit_grad, query, job.scoring, key_sum)
    rows = _partial(tl.load(pointers(slots, site, own.positions), own.present, 0))
    key_sum = turned(job, job.key_turns, site, own, key_sum, -1)
    store_vectors(key_grad, site.head, rows, own.present, key_sum * job.scoring.scale)
    store_vectors(value_grad, site.head, rows, own.present, value_sum)


@triton.jit
def shared_grad_kernel(parts: Vectors, offsets: tl.tensor, grad: Vectors) -> None:
    """One head of one row adds up the parts from its offset to the next row's, always in the same order."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    start, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    lanes = tl.arange(0, PARTS)
    total = tl.full([PARTS, grad.width], 0, tl.float32)
    for first in range(start, stop, PARTS):
        rows = lanes.to(tl.int64) + first
        total += load_vectors(parts, head, rows, rows < stop)
    store_vectors(grad, head, row + lanes, lanes == 0, tl.sum(total, 0)[None, :])


@triton.jit
def bias_grad_kernel(job: Job, bias_grad: View, copies: Sizes, copy_count: int) -> None:
    """A tile of the bias walks its share of the ``copy_count`` (disguised) tiles that it is broadcast to.

    ``job.sizes`` spans the axes that the bias has and ``copies`` those that it lacks. On each axis one of
    the two indices is 0, so their sum is the position.
    """
    home, tile = locate(job.sizes)
    key_tiles = (home.key_count + job.walked_tile - 1) // job.walked_tile
    key_tile, query_tile = tile % key_tiles, tile // key_tiles

    bias_sum = tl.full([job.own_tile, job.walked_tile], 0, tl.float32)
    start, stop = _share(0, copy_count >> 2)
    for step in range(start, stop):
        copy = site_at(step // (copies.tiles >> 2), copies)
        site = Site(
            home.batch + copy.batch,
            home.group + copy.group,
            home.head + copy.head,
            copy.query_count,
            home.key_count,
        )
        queries = (query_tile + step % (copies.tiles >> 2)) * job.own_tile + tl.arange(0, job.own_tile)
        own = load_own(job.tables, site, queries, site.query_count, site.key_count)
        keys = load_walked(job.tables, site, key_tile, job.walked_tile, site.key_count)
        first_tile, end_tile = tile_range(own, job.walked_tile)
        if (tl.max(keys.present.to(tl.int32)) > 0) & (first_tile <= key_tile) & (key_tile < end_tile):
            query = load_queries(job, site, own)
            output_grad = load_vectors(job.output_grad, site.head, own.rows, own.present)
            statistics = _load_statistics(job, site, queries[:, None])
            bias_sum += _logit_grad(job, site, own, keys, query, output_grad, statistics)[0]

    lines = query_tile * job.own_tile + tl.arange(0, job.own_tile)[:, None]
    columns = key_tile * job.walked_tile + tl.arange(0, job.walked_tile)[None, :]
    if home.query_count == 1:
        bias_sum = tl.broadcast_to(tl.sum(bias_sum, 0)[None, :], bias_sum.shape)
    inside = (lines < home.query_count) & (columns < home.key_count)
    target = Site(_partial(home.batch), home.group, home.head, home.query_count, home.key_count)
    tl.store(pointers(bias_grad, target, lines, columns), bias_sum, inside)
