"""The forward kernel: a tile of queries walks its keys with a running softmax."""

import triton
import triton.language as tl

from axialformer.kernels.job import Job, columns_at, own_rows
from axialformer.kernels.masks import allowed_pairs, tile_range
from axialformer.kernels.scores import dropout_factors, masked_logits, matmul, store_statistic
from axialformer.kernels.views import View, load_vectors, store_vectors


@triton.jit
def forward_kernel(job: Job, output: View) -> None:
    site, _, rows = own_rows(job)
    queries = rows.positions
    query = load_vectors(job.query, site, queries, rows.present)

    # The lowest finite float32, so that a row of -inf logits gives weights of 0 and never inf - inf.
    peak = tl.full([job.row_tile], -3.4028234663852886e38, tl.float32)
    total = tl.full([job.row_tile], 0, tl.float32)
    mixed = tl.full(query.shape, 0, tl.float32)
    start, stop = tile_range(rows, job.column_tile)
    for step in range(start, stop):
        keys, readable, any_readable = columns_at(job, site, step, site.key_count)
        if any_readable:
            key = load_vectors(job.key, site, keys, readable)
            value = load_vectors(job.value, site, keys, readable)
            allowed = allowed_pairs(job.masks, rows, keys, readable)
            logits = masked_logits(query, key, allowed, job.scoring, site, queries[:, None], keys[None, :])
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            decay = tl.exp(peak - new_peak)
            weights = tl.exp(logits - new_peak[:, None])
            peak = new_peak
            total = total * decay + tl.sum(weights, 1)
            weights *= dropout_factors(job.scoring.dropout, site, queries, step, job.column_tile)
            mixed = matmul(weights, value, job.scoring, mixed * decay[:, None])

    inverse_total = 1 / tl.where(total > 0, total, 1.0)
    store_vectors(output, site, queries, site.query_count, mixed * inverse_total[:, None])
    store_statistic(job.saved.peak, site, queries, peak)
    store_statistic(job.saved.inverse_total, site, queries, inverse_total)
