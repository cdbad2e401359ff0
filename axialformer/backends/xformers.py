"""A thin adapter over xformers' ``memory_efficient_attention``."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.backends import stock
from axialformer.backends.stock.whole import KERNELS
from axialformer.dropout import Dropout
from axialformer.plan.patterns import Pattern

_ALIGNMENT = 8  # of the bias's strides


def _operators() -> Any:
    from xformers import ops

    return ops


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda"


def _install_problems() -> tuple[str, ...]:
    try:
        operators = _operators()
    except (ImportError, OSError) as error:
        return (f"xformers cannot be imported ({error}): pip install xformers==0.0.35",)
    if not hasattr(operators, "memory_efficient_attention"):
        return ("this release of xformers has no memory_efficient_attention: pip install xformers==0.0.35",)
    return ()


def refusals(query: Tensor) -> list[str]:
    reasons = list(_install_problems())
    if not runs_on(query.device):
        reasons.append(f"it needs CUDA tensors, got {query.device}")
    if query.dtype == torch.float64:
        reasons.append("it needs float32, bfloat16 or float16, got float64")
    multiple = 16 // query.itemsize
    if query.shape[-1] % multiple:
        reasons.append(f"it needs a head size that is a multiple of {multiple}, got {query.shape[-1]}")
    return reasons


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> Tensor:
    return stock.attend("xformers", query, key, value, pattern, dropout)


def _kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, causal: bool
) -> Tensor:
    if mask is not None:
        keys = key.shape[2]
        if any(stride % _ALIGNMENT for stride in mask.stride()[:3]) or mask.stride(3) != 1:
            mask = F.pad(mask, (0, -keys % _ALIGNMENT)).contiguous()[..., :keys]
        mask = mask.expand(*query.shape[:3], keys)
    inputs = [each.transpose(1, 2) for each in (query, key, value)]
    bias = _operators().LowerTriangularMask() if causal else mask
    return _operators().memory_efficient_attention(*inputs, attn_bias=bias, p=rate).transpose(1, 2)


KERNELS["xformers"] = _kernel
