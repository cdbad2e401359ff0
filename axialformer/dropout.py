"""Dropout that draws from a seed of its own, so that backward can repeat it whatever other threads draw."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.plan.modes import is_eager_cpu

_LEVELS = 2**16


class Dropout(NamedTuple):
    rate: float  # above 0 and below 1
    seed: Tensor  # one int64, on the tokens' device, so that nothing waits and a CUDA graph draws anew


def new_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (), device=device)


def drop(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Zero a share of the elements, and rescale the rest. Only an eager call on a CPU uses the seed."""
    if dropout is None:
        return x
    if not is_eager_cpu(x):
        return F.dropout(x, dropout.rate)
    return drop_with(x, dropout.rate, torch.Generator().manual_seed(int(dropout.seed)))


def drop_with(x: Tensor, rate: float, generator: torch.Generator) -> Tensor:
    """The rate is rounded to the nearest 1/65,536, so that one 64-bit draw decides four elements."""
    draws = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device=x.device)
    draws.random_(-(2**63), None, generator=generator)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    keep = draws.view(torch.int16)[: x.numel()].view(x.shape).ge_(dropped - _LEVELS // 2)
    return (x * keep).mul_(_LEVELS / (_LEVELS - dropped))
