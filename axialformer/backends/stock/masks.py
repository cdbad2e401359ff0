"""A pattern by position, and how it becomes one term to add to the logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from axialformer.plan.patterns import GAP, Pattern


class Masks(NamedTuple):
    """Each broadcasts to ``(batch, group, heads, queries, keys)``, or is None if it restricts nothing."""

    bias: Tensor | None = None
    asking: Tensor | None = None  # the queries that are no gaps
    held: Tensor | None = None  # the keys that are no gaps
    first: Tensor | None = None
    end: Tensor | None = None
    spoiled: Tensor | None = None  # the keys that were not finite, and so give NaN to whoever reads them

    @staticmethod
    def of(pattern: Pattern) -> "Masks":
        queries, keys, first, end, bias = pattern
        asking = (queries.rows != GAP)[:, :, None, :, None] if queries.gaps else None
        held = (keys.rows != GAP)[:, :, None, None] if keys.gaps else None
        first, end = (None if each is None else each[:, :, None, :, None] for each in (first, end))
        return Masks(bias, asking, held, first, end)

    def additive(self, key: Tensor) -> Tensor | None:
        """The term in the keys' dtype. It is ``-inf`` only where a pair is forbidden."""
        allowed = []
        if self.first is not None and self.end is not None:
            positions = torch.arange(key.shape[2], device=key.device)
            allowed.append((positions >= self.first) & (positions < self.end))
        if self.held is not None:
            allowed.append(self.held)
        if self.bias is None or key.shape[2] == 0:
            terms = [key.new_zeros(()).where(each, -math.inf) for each in allowed]
            return sum(terms[1:], terms[0]) if terms else None
        term = self.bias.to(torch.promote_types(self.bias.dtype, precise(key.dtype)))
        for each in allowed if self.asking is None else [*allowed, self.asking]:
            term = term.where(each, -math.inf)
        # Softmax ignores a row's constant, but a large one would round the logits away.
        peak = term.detach().amax(-1, keepdim=True)
        level = (term - peak.masked_fill(peak == -math.inf, 0)).clamp(min=torch.finfo(key.dtype).min)
        return level.to(key.dtype).masked_fill(term == -math.inf, -math.inf)


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def find_spoiled(key: Tensor, value: Tensor) -> Tensor:
    """Which heads of which keys hold NaN or inf, or are so large that a logit could overflow."""
    dtype = precise(key.dtype)
    size = torch.linalg.vector_norm(key.detach(), dim=-1, dtype=dtype) + value.detach().sum(-1, dtype=dtype)
    return ~(size.abs() < math.inf)
