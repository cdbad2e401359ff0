"""Dropout that does not spend most of a CPU training step on random numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.eager import is_eager_cpu

_LEVELS = 2**16


def drop(x: Tensor, rate: float) -> Tensor:
    """Zero each element with probability ``rate``, to the nearest 1/65,536, and rescale the rest."""
    if rate == 0:
        return x
    if not is_eager_cpu(x):
        return F.dropout(x, rate)
    # One 64-bit draw decides four elements.
    draws = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device=x.device).random_(-(2**63), None)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    keep = draws.view(torch.int16)[: x.numel()].view(x.shape).ge_(dropped - _LEVELS // 2)
    return (x * keep).mul_(_LEVELS / (_LEVELS - dropped))
