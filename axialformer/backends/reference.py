"""Plain maths: the specification that every other back end is tested against."""

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.pattern import Pattern


def refusals(query: Tensor, pattern: Pattern, dropout: float) -> list[str]:
    return []


def weights(query: Tensor, key: Tensor, pattern: Pattern) -> Tensor:
    """Return ``(batch, group, heads, queries, keys)`` weights: 0 where there is nothing to read."""
    precise = torch.promote_types(query.dtype, torch.float32)
    with nullcontext() if query.is_meta else torch.autocast(query.device.type, enabled=False):
        logits = torch.einsum("bgqhd,bgkhd->bghqk", query.to(precise), key.to(precise))
    logits = logits / math.sqrt(query.shape[-1])
    additive = pattern.additive(key.shape[2], precise)
    if additive is None:
        return logits.softmax(-1).to(query.dtype)
    empty = (additive == -math.inf).all(-1, keepdim=True)
    result = (logits + additive.masked_fill(empty, 0)).softmax(-1)
    return result.masked_fill(empty, 0).to(query.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    return torch.einsum("bghqk,bgkhd->bgqhd", F.dropout(weights(query, key, pattern), dropout), value)
