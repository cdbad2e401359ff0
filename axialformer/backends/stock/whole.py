"""Attention on whole sequences, in one call of a kernel."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from axialformer.backends.stock.masks import Masks, Term
from axialformer.dropout import Dropout, drop, drop_with
from axialformer.plan.modes import is_eager, is_exporting
from axialformer.plan.patterns import Pattern

# Takes (batch, heads, length, head_dim) queries, keys and values, a 4-D mask or None, a dropout `rate`,
# and whether attention is `causal`, which it is only with no mask.
Kernel = Callable[..., Tensor]

KERNELS: dict[str, Kernel] = {}  # by name, since an operator cannot take a function
LAUNCH_LIMIT = 65_535  # of a CUDA grid's second and third axes


def attend_whole(
    name: str | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    dropout: Dropout | None,
    generator: torch.Generator | None = None,
    *,
    causal: bool = False,
    pattern: Pattern | None = None,
) -> Tensor:
    """With no kernel named, use plain products, whose dropout draws from ``generator`` or else the seed.

    If the masks are a whole ``pattern``'s, it keeps their term for the next layer.
    """
    # On a CPU, half precision slows backward threefold.
    if query.itemsize < 4 and (name is None or (query.is_cpu and query.requires_grad)):
        with without_autocast(query):
            inputs = query.float(), key.float(), value.float()
            return attend_whole(name, *inputs, masks, dropout, generator, pattern=pattern).to(query.dtype)
    if pattern is None:
        term = Term.of(masks, key)
    else:  # at a gap, even NaN does no harm until backward
        harmless = masks.asking is None or (is_eager(query) and not torch.is_grad_enabled())
        guards = not (pattern.notes.all_read and harmless)
        term = pattern.once(("term", key.dtype, guards), Term.of, masks, key, guards)
    mask, empty = term or (None, None)
    if mask is not None and mask.requires_grad and not query.requires_grad:
        query = query + mask[..., :0].sum()  # or kernels save too little for backward
    if name is None:
        result = _in_products(query, key, value, mask, dropout, generator)
    else:
        rate = dropout.rate if dropout else 0.0
        result = _folded(partial(KERNELS[name], rate=rate, causal=causal), query, key, value, mask)
    if mask is not None and masks.spoiled is not None:
        tainted = ((mask != -math.inf) & masks.spoiled).any(-1, keepdim=True)
        result = torch.where(tainted.transpose(2, 3), math.nan, result)
    only_gaps = pattern is not None and pattern.notes.all_read  # are empty, and those are dropped
    if empty is None or only_gaps:
        return result
    return torch.where(empty.transpose(2, 3), 0, result)


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    casts = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return torch.autocast(tensor.device.type, enabled=False) if casts else nullcontext()


def _in_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: Dropout | None,
    generator: torch.Generator | None,
) -> Tensor:
    with without_autocast(query):
        logits = torch.einsum("bgqhd,bgkhd->bghqk", query / math.sqrt(query.shape[4]), key)
        weights = (logits if mask is None else logits + mask).softmax(-1)
        weights = (
            drop_with(weights, dropout.rate, generator) if dropout and generator else drop(weights, dropout)
        )
        return torch.einsum("bghqk,bgkhd->bgqhd", weights, value)


def _folded(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Fold the group into the queries, the batch or the heads, whichever is a view."""
    batch, groups, length, heads, _ = query.shape
    shared = key.shape[1] == 1 and groups != 1
    interleaved = query.stride(1) < query.stride(2) if shared else key.stride(1) < key.stride(2)
    if shared and (mask is None or mask.shape[1] == mask.shape[3] == 1):
        joined = (query.transpose(1, 2) if interleaved else query).flatten(1, 2).unsqueeze(1)
        result = _folded(kernel, joined, key, value, mask).squeeze(1)
        result = torch.unflatten(result, 1, (length, groups) if interleaved else (groups, length))
        return result.transpose(1, 2) if interleaved else result
    if shared or key.shape[0] != batch:
        key, value = (each.expand(batch, groups, -1, -1, -1) for each in (key, value))
    if batch == 1 or groups == 1 or not interleaved:
        if mask is not None:
            alike = mask.shape[0] == mask.shape[1] == 1
            mask = (mask if alike else mask.expand(batch, groups, -1, -1, -1)).flatten(0, 1)
        inputs = [each.flatten(0, 1).transpose(1, 2) for each in (query, key, value)]
        return torch.unflatten(_launched(kernel, inputs, mask).transpose(1, 2), 0, (batch, groups))
    if mask is not None:
        alike = mask.shape[1] == mask.shape[2] == 1
        mask = (mask if alike else mask.expand(-1, groups, heads, -1, -1)).flatten(1, 2)
    inputs = [each.transpose(2, 3).flatten(1, 2) for each in (query, key, value)]
    return torch.unflatten(_launched(kernel, inputs, mask), 1, (groups, heads)).transpose(2, 3)


def _launched(kernel: Kernel, inputs: list[Tensor], mask: Tensor | None) -> Tensor:
    for dim in (0, 1) if has_launch_limit(inputs[0]) else ():
        if inputs[0].shape[dim] > LAUNCH_LIMIT:
            parts = [list(part) for part in zip(*(t.split(LAUNCH_LIMIT, dim) for t in inputs), strict=True)]
            masks = (
                [mask] * len(parts) if mask is None or mask.shape[dim] == 1 else mask.split(LAUNCH_LIMIT, dim)
            )
            return torch.cat([_launched(kernel, *part) for part in zip(parts, masks, strict=True)], dim)
    # Fused kernels need a last stride of 1, and one misreads its mask if heads have a stride of 0.
    query, key, value = (
        each if each.stride(3) == 1 and each.stride(1) else each.contiguous() for each in inputs
    )
    return kernel(query, key, value, mask)


def has_launch_limit(query: Tensor) -> bool:
    return query.is_cuda and not is_exporting()
