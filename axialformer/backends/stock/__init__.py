"""What it takes to run a stock kernel, which wants rectangles and one additive mask, on rows."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.backends.stock import ragged, tiling
from axialformer.backends.stock.masks import Masks, find_spoiled, precise
from axialformer.backends.stock.sequences import arrange, restore, trim
from axialformer.backends.stock.whole import attend_whole
from axialformer.dropout import Dropout
from axialformer.plan.modes import is_eager_cpu
from axialformer.plan.patterns import Pattern, reaches


def attend(
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    dropout: Dropout | None,
    *,
    kernel_drops: bool = True,
) -> Tensor:
    """Run the kernel registered as ``name``. Unless ``kernel_drops``, dropout is done in plain products."""
    may_look = is_eager_cpu(query)
    if pattern.queries.gaps and may_look:
        pattern = pattern.once("trimmed", trim, pattern) or pattern
    in_rectangles = partial(_in_rectangles, name, dropout, dropout is not None and not kernel_drops)
    is_ragged = name == "sdpa" and ragged.fits(query, key, value, pattern, dropout)
    run = partial(ragged.attend if is_ragged else in_rectangles, query, pattern)

    # A kernel multiplies what it is handed and may not read by 0, so that must be finite.
    handed_gaps = pattern.keys.gaps and pattern.keys.grid and not is_ragged
    if pattern.first is None and pattern.bias is None and not handed_gaps:
        return run(key, value)
    if may_look and not torch.is_grad_enabled():  # any leak shows in the result, which is quicker to check
        result = run(key, value)
        if result.sum(dtype=precise(result.dtype)).isfinite():
            return result
    spoiled = find_spoiled(key, value)
    if may_look and not spoiled.any():
        return run(key, value)
    key, value = (torch.where(spoiled.unsqueeze(2), 0, each) for each in (key, value))
    spoiled = F.pad(spoiled, (0, 0, 0, 1))[pattern.keys.rows]  # by position; a gap takes the last
    if pattern.bias is not None:
        return in_rectangles(query, pattern, key, value, spoiled.transpose(2, 3).unsqueeze(3))
    return torch.where(_readers(spoiled, pattern, query.shape[0]), math.nan, run(key, value))


def _in_rectangles(
    name: str,
    dropout: Dropout | None,
    seeded: bool,
    query: Tensor,
    pattern: Pattern,
    key: Tensor,
    value: Tensor,
    spoiled: Tensor | None = None,
) -> Tensor:
    count, notes = query.shape[0], pattern.notes
    query, key, value = arrange(query, key, value, pattern)
    masks = pattern.once("masks", Masks.of, pattern)._replace(spoiled=spoiled)
    if notes.causal and masks.held is None and masks.bias is None and not query.is_cpu:
        result = attend_whole(name, query, key, value, Masks(), dropout, causal=True)
    elif tiling.is_needed(query, key, masks, seeded):
        result = tiling.attend(name, query, key, value, masks, dropout, notes.spans)
    else:
        result = attend_whole(None if seeded else name, query, key, value, masks, dropout, pattern=pattern)
    return restore(result, pattern, count)


def _readers(keys: Tensor, pattern: Pattern, count: int) -> Tensor:
    """From ``(batch, group, keys, heads)`` flags to the ``(rows, heads, 1)`` queries that read one."""
    bounds = (None if each is None else each.unsqueeze(2) for each in (pattern.first, pattern.end))
    found = reaches(keys.transpose(2, 3), *bounds).transpose(2, 3)
    return restore(found.expand(-1, -1, pattern.queries.rows.shape[2], -1).unsqueeze(4), pattern, count)
