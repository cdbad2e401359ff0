"""Plain maths: the specification that every other back end is tested against."""

import math

import torch
from torch import Tensor

from axialformer.backends.stock.masks import Masks, find_spoiled, precise
from axialformer.backends.stock.sequences import arrange, restore
from axialformer.backends.stock.whole import without_autocast
from axialformer.dropout import Dropout, drop
from axialformer.plan.patterns import Pattern


def refusals(query: Tensor) -> list[str]:
    return []


def weights(query: Tensor, key: Tensor, pattern: Pattern) -> Tensor:
    """Return ``(batch, group, heads, queries, keys)`` weights: 0 at gaps and with nothing to read."""
    with without_autocast(query):
        return _weights_and_values(query, key, key, pattern)[0].to(query.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> Tensor:
    with without_autocast(query):
        shares, values = _weights_and_values(query, key, value, pattern)
        mixed = torch.einsum("bghqk,bgkhd->bgqhd", drop(shares, dropout), values)
    return restore(mixed.to(query.dtype), pattern, query.shape[0])


def _weights_and_values(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> tuple[Tensor, Tensor]:
    query, key, value = (each.to(precise(query.dtype)) for each in arrange(query, key, value, pattern))
    # What is not finite leaves the products, and returns as a NaN logit for those who may read it.
    spoiled = find_spoiled(key, value)
    key, value = (each.masked_fill(spoiled[..., None], 0) for each in (key, value))
    logits = torch.einsum("bgqhd,bgkhd->bghqk", query, key) / math.sqrt(query.shape[4])
    logits = logits.masked_fill(spoiled.transpose(2, 3).unsqueeze(3), math.nan)
    masks = Masks.of(pattern)
    additive = masks.additive(key)
    additive = logits.new_zeros(1) if additive is None else additive
    allowed = additive != -math.inf
    allowed = allowed if masks.asking is None else allowed & masks.asking
    logits = (logits + additive).where(allowed, -math.inf).where(allowed.any(-1, keepdim=True), 0)
    return logits.softmax(-1).where(allowed, 0), value
