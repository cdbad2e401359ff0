"""The forward kernel: a tile of queries walks its keys with a running softmax."""

import triton
import triton.language as tl

from axialformer.backends.triton.job import Job, own_tile
from axialformer.backends.triton.masks import Own, allowed_pairs, load_walked, walk
from axialformer.backends.triton.scores import (
    LOG2_E,
    LOWEST,
    dropout_factors,
    is_finite,
    load_bias,
    masked_logits,
    matmul,
    store_statistic,
)
from axialformer.backends.triton.turning import load_keys, load_queries
from axialformer.backends.triton.views import Site, Vectors, load_vectors, store_vectors


@triton.jit
def _mix(
    job: Job, site: Site, own: Own, careful: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the weighted sum of values, and each query's total weight, peak and shift."""
    queries = own.positions
    query = load_queries(job, site, own)
    peak = tl.full([job.own_tile], LOWEST, tl.float32)
    shift = tl.full([job.own_tile], LOWEST, tl.float32)
    total = tl.full([job.own_tile], 0, tl.float32)
    mixed = tl.full(query.shape, 0, tl.float32)
    start, stop = walk(job.tables, site, own, job.walked_tile, site.key_count)
    for step in range(start, stop):
        keys = load_walked(job.tables, site, step, job.walked_tile, site.key_count)
        key = load_keys(job, site, keys)
        value = load_vectors(job.value, site.head, keys.rows, keys.present)
        allowed = allowed_pairs(job.tables, own, keys)
        bias = load_bias(job.scoring, site, queries[:, None], keys.positions[None, :], allowed)
        if job.scoring.bias is not None:
            new_shift = tl.maximum(shift, tl.max(bias, 1))
            peak = tl.maximum(peak + (shift - new_shift) * LOG2_E, LOWEST)
            shift = new_shift
        logits = masked_logits(query, key, bias, shift[:, None], job.scoring)
        if careful:  # Move a value's NaN into its logits, where only its readers meet it.
            finite = is_finite(value)
            spoiled = tl.min(finite.to(tl.int32), 1) == 0
            logits = tl.where(spoiled[None, :] & (bias != float("-inf")), float("nan"), logits)
            value = tl.where(finite, value, tl.zeros_like(value))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(logits - new_peak[:, None])
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        weights *= dropout_factors(job.scoring.dropout, site, queries, step, job.walked_tile)
        mixed = matmul(weights, value, job.scoring, mixed * decay[:, None])
    return mixed, total, peak, shift


@triton.jit
def forward_kernel(job: Job, output: Vectors) -> None:
    site, _, own = own_tile(job)
    mixed, total, peak, shift = _mix(job, site, own, careful=False)
    # A weight of 0 does not hide a NaN. Finite inputs pay for one test, and the others walk again.
    if job.scoring.guarded and tl.min(is_finite(mixed).to(tl.int32)) == 0:
        mixed, total, peak, shift = _mix(job, site, own, careful=True)

    inverse_total = 1 / tl.where(total == 0, 1.0, total)
    store_vectors(output, site.head, own.rows, own.present, mixed * inverse_total[:, None])
    store_statistic(job.saved.peak, site, own.positions, peak)
    store_statistic(job.saved.inverse_total, site, own.positions, inverse_total)
    if job.scoring.bias is not None:
        store_statistic(job.saved.shift, site, own.positions, shift)
