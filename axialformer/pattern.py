"""Which keys each query reads: the one description that every back end takes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Pattern(NamedTuple):
    """Who reads whom among ``(batch, group, length, heads, head_dim)`` queries and keys.

    A field is None when it restricts nothing. Its batch and group axes may have size 1.

    Attributes:
        query_mask: ``(batch, group, queries)``. False: the result is discarded, so it may be skipped.
        key_mask: ``(batch, group, keys)``. False: never read.
        first: ``(batch, group, queries)``, int64. The first key in each query's window.
        end: One past the last. ``first <= end``, and neither falls from one query to the next.
        bias: ``(batch, group, heads, queries, keys)``, where any axis may have size 1. It is added to
            the logits, has the queries' dtype, and is finite or ``-inf``.
    """

    query_mask: Tensor | None = None
    key_mask: Tensor | None = None
    first: Tensor | None = None
    end: Tensor | None = None
    bias: Tensor | None = None

    def readable(self, keys: int) -> Tensor | None:
        """Spell out the key mask and window as booleans that broadcast against the logits."""
        allowed = None if self.key_mask is None else self.key_mask[:, :, None, None, :]
        if self.first is None or self.end is None:
            return allowed
        key = torch.arange(keys, device=self.first.device)
        inside = (key >= self.first[:, :, None, :, None]) & (key < self.end[:, :, None, :, None])
        return inside if allowed is None else inside & allowed

    def additive(self, keys: int, dtype: torch.dtype) -> Tensor | None:
        """Spell out the whole pattern as one term to add to the logits."""
        allowed = self.readable(keys)
        if allowed is None:
            return self.bias
        bias = allowed.new_zeros((), dtype=dtype) if self.bias is None else self.bias
        return torch.where(allowed, bias, -math.inf)
