"""Attention over listed pairs in plain torch, for any device: the specification for our pair kernels."""

import math

import torch.nn.functional as F
from torch import Tensor

from axialformer.backends.stock.masks import precise
from axialformer.dropout import Dropout, drop
from axialformer.plan.patterns import GAP, Links


def gathered(rows: Tensor, index: Tensor) -> Tensor:
    """A row for each link, with 0 at gaps."""
    return F.pad(rows, (0, 0, 0, 0, 1, 0)).index_select(0, index - GAP)


def weights(query: Tensor, keys: Tensor, links: Links) -> Tensor:
    """Return ``(pairs, heads)``. ``keys`` has a row for each link."""
    dtype = precise(query.dtype)
    logits = (gathered(query, links.queries).to(dtype) * keys).sum(2) / math.sqrt(query.shape[2])
    allowed = (links.keys != GAP)[:, None]
    if links.bias is not None:
        logits, allowed = logits + links.bias.to(dtype), allowed & (links.bias != -math.inf)
    logits, rows = logits.where(allowed, -math.inf), (links.queries - GAP)[:, None].expand_as(logits)
    blank = logits.new_zeros(query.shape[0] + 1, query.shape[1])
    peak = (blank - math.inf).scatter_reduce(0, rows, logits.detach(), "amax").gather(0, rows)
    powers = (logits - peak.where(allowed, 0)).exp()
    return powers / blank.scatter_add(0, rows, powers).gather(0, rows).where(allowed, 1)


def attend(query: Tensor, keys: Tensor, values: Tensor, links: Links, dropout: Dropout | None) -> Tensor:
    shares = drop(weights(query, keys, links), dropout).unsqueeze(2) * values
    rows = (links.queries - GAP)[:, None, None].expand_as(shares)
    return (
        shares.new_zeros(query.shape[0] + 1, *query.shape[1:])
        .scatter_add(0, rows, shares)[1:]
        .to(query.dtype)
    )
