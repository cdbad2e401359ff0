"""A pattern by position, and how it becomes one term to add to the logits."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.plan.modes import is_eager, is_eager_cpu, is_exporting
from axialformer.plan.patterns import GAP, Pattern

_ALIGNMENT = 16  # a GPU's kernels copy a mask whose rows do not start at multiples of this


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
        queries, keys, first, end, bias, _ = pattern
        asking = (queries.rows != GAP)[:, :, None, :, None] if queries.gaps else None
        held = (keys.rows != GAP).contiguous()[:, :, None, None] if keys.gaps else None
        first, end = (None if each is None else each[:, :, None, :, None] for each in (first, end))
        return Masks(bias, asking, held, first, end)

    def additive(self, key: Tensor) -> Tensor | None:
        """The term in the keys' dtype. It is ``-inf`` only where a pair is forbidden."""
        allowed, keys = [], key.shape[2]
        spare = -keys % _ALIGNMENT if key.is_cuda and self.bias is None and is_eager(key) else 0
        if self.first is not None and self.end is not None:
            positions = torch.arange(keys + spare, device=key.device)
            allowed.append((positions >= self.first) & (positions < self.end))
        if self.held is not None:
            allowed.append(F.pad(self.held, (0, spare)) if spare else self.held)
        if self.bias is None or keys == 0:
            if not allowed:
                return None
            term = key.new_zeros(())
            for each in reversed(allowed):  # the largest comes last
                term = term.where(each, -math.inf)
            return term[..., :keys] if spare else term
        term = self.bias.to(torch.promote_types(self.bias.dtype, precise(key.dtype)))
        for each in allowed if self.asking is None else [*allowed, self.asking]:
            term = term.where(each, -math.inf)
        # Softmax ignores a row's constant, but a large one would round the logits away.
        peak = term.detach().amax(-1, keepdim=True)
        level = (term - peak.masked_fill(peak == -math.inf, 0)).clamp(min=torch.finfo(key.dtype).min)
        return level.to(key.dtype).masked_fill(term == -math.inf, -math.inf)


class Term(NamedTuple):
    """What a kernel adds to the logits. It is in the keys' dtype: cuDNN mishandles any other."""

    mask: Tensor
    # The queries with nothing to read. The mask lets them read something, or some kernels would give NaN.
    empty: Tensor | None

    @staticmethod
    def of(masks: Masks, key: Tensor, guards_empty: bool = True) -> "Term | None":
        mask = masks.additive(key)
        if mask is None:
            return None
        mask = mask.expand(-1, -1, -1, -1, key.shape[2])
        if not guards_empty:
            return Term(mask if mask.stride(4) == 1 else mask.contiguous(), None)
        if is_exporting():  # ONNX Runtime's maximum passes over NaN
            empty = (mask == -math.inf).all(-1, keepdim=True)
        else:
            empty = mask.detach().amax(-1, keepdim=True) == -math.inf
        if is_eager_cpu(mask) and not empty.any():
            return Term(mask.contiguous(), None)
        if masks.bias is None and is_eager(mask):
            mask[..., :1].masked_fill_(empty, 0)
            return Term(mask, empty)
        return Term(mask.masked_fill(empty, 0).contiguous(), empty)


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def find_spoiled(key: Tensor, value: Tensor) -> Tensor:
    """Which heads of which keys hold NaN or inf, or are so large that a logit could overflow."""
    dtype = precise(key.dtype)
    size = torch.linalg.vector_norm(key.detach(), dim=-1, dtype=dtype) + value.detach().sum(-1, dtype=dtype)
    return ~(size.abs() < math.inf)
