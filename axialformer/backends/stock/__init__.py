"""What it takes to run a stock kernel, which wants rectangles and one additive mask, on rows."""

import torch
from torch import Tensor

from axialformer.backends.stock import tiling
from axialformer.backends.stock.masks import Masks, find_spoiled, precise
from axialformer.backends.stock.sequences import arrange, restore, trim
from axialformer.backends.stock.whole import attend_whole
from axialformer.dropout import Dropout
from axialformer.plan.modes import is_eager
from axialformer.plan.patterns import Pattern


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
    if pattern.queries.gaps and is_eager(query):
        pattern = trim(pattern)
    count, masks = query.shape[0], Masks.of(pattern)
    query, key, value = arrange(query, key, value, pattern)
    seeded = dropout is not None and not kernel_drops
    tiled = tiling.is_needed(query, key, masks, seeded)

    def run(key: Tensor, value: Tensor, masks: Masks) -> Tensor:
        if tiled:
            result = tiling.attend(name, query, key, value, masks, dropout)
        else:
            result = attend_whole(None if seeded else name, query, key, value, masks, dropout)
        return restore(result, pattern.queries, count)

    # A kernel multiplies what it may not read by 0, so that must be finite. Gathered gaps are.
    if masks.first is None and masks.bias is None and not (pattern.keys.gaps and pattern.keys.grid):
        return run(key, value, masks)
    may_look = is_eager(query) and (query.is_cpu or (tiled and masks.first is not None))
    if may_look and not torch.is_grad_enabled():  # any leak shows in the result, which is quicker to check
        result = run(key, value, masks)
        if result.sum(dtype=precise(result.dtype)).isfinite():
            return result
    spoiled = find_spoiled(key, value)
    if may_look and not spoiled.any():
        return run(key, value, masks)
    key, value = (each.masked_fill(spoiled[..., None], 0) for each in (key, value))
    return run(key, value, masks._replace(spoiled=spoiled.transpose(2, 3).unsqueeze(3)))
