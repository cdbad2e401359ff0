"""Random patterns with rows for them, and what the seam must give, in loops that share no code with it."""

import math

import torch

from axialformer.plan.patterns import GAP, Pattern, Sequences


def sequences(shape, present=1.0, *, layout="packed", shared=False):
    """Return ``Sequences`` and their number of rows.

    ``layout`` is "packed" (present rows alone, in any order), "grid" or "interleaved". ``shared`` sequences
    all draw on one set of rows for each clip.
    """
    batch, groups, length = shape
    own = (batch, 1 if shared else groups, length)
    count, kept = math.prod(own), None if present == 1 else torch.rand(shape) < present
    if layout == "packed":
        held = torch.ones(own, dtype=torch.bool) if kept is None or shared else kept
        count = int(held.sum())
        rows = torch.full(own, GAP).masked_scatter(held, torch.randperm(count))
        return Sequences(rows.expand(shape), shared=shared).without(kept), count
    interleaved, rows = layout == "interleaved", torch.arange(count)
    rows = rows.view(batch, length, own[1]).mT if interleaved else rows.view(own)
    return Sequences(rows.expand(shape), False, own, interleaved, shared).without(kept), count


def sliding(batch, queries, keys, width):
    """A window's ``first`` and ``end``, different in each clip, and empty here and there."""
    first = torch.randint(keys + 1, (batch, 1, queries)).sort().values
    return first, (first + torch.randint(width + 1, first.shape)).cummax(2).values.clamp(max=keys)


def expected(query, key, value, pattern: Pattern):
    """The mixed values in float64 on a CPU, with 0 at gaps."""
    query, key, value = (each.cpu().double() for each in (query, key, value))
    query_rows, key_rows = pattern.queries.rows.cpu(), pattern.keys.rows.cpu()
    batch, groups, length = query_rows.shape
    full = (batch, groups, query.shape[1], length, key_rows.shape[2])
    bias = torch.zeros(()) if pattern.bias is None else pattern.bias.cpu()
    result = torch.zeros_like(query) + sum(each.flatten()[:0].sum() for each in (query, key, value, bias))
    for clip in range(batch):
        for group in range(groups):
            asking, held = ((rows[clip, group] != GAP).nonzero()[:, 0] for rows in (query_rows, key_rows))
            readers, read = query_rows[clip, group, asking], key_rows[clip, group, held]
            added = bias.expand(full)[clip, group][:, asking][:, :, held]
            allowed = added != -math.inf
            if pattern.first is not None:
                first, end = (
                    each.cpu().expand_as(query_rows)[clip, group, asking, None] for each in pattern[2:4]
                )
                allowed = allowed & (held >= first) & (held < end)
            logits = torch.einsum("qhd,khd->hqk", query[readers], key[read]) / math.sqrt(query.shape[2])
            logits = (logits + added.where(allowed, 0)).where(allowed, -math.inf)
            weights = logits.where(allowed.any(2, keepdim=True), 0).softmax(2) * allowed
            result = result.index_add(0, readers, torch.einsum("hqk,khd->qhd", weights, value[read]))
    return result
