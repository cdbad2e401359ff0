"""PyTorch's fused attention."""

from contextlib import nullcontext
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from axialformer.backends import stock
from axialformer.backends.stock.whole import KERNELS
from axialformer.dropout import Dropout
from axialformer.plan.modes import is_eager
from axialformer.plan.patterns import Pattern

_VECTOR = 16  # floats in the widest register
_OTHERS = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


def refusals(query: Tensor) -> list[str]:
    return []


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> Tensor:
    # With dropout, the CPU kernel stores the whole attention matrix.
    return stock.attend("sdpa", query, key, value, pattern, dropout, kernel_drops=not query.is_cpu)


def _kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, causal: bool = False
) -> Tensor:
    if query.is_cuda:
        return _without_cudnn(query, key, value, mask, rate, causal)
    if mask is None and query.is_cpu:
        # With no mask and few keys, the CPU kernel gives 0 for a row of NaN logits. Any mask cures that.
        if is_eager(query):
            result = F.scaled_dot_product_attention(query, key, value, None, rate)
            if key.shape[2] >= _VECTOR or result[..., 0].all():
                return result
        mask = query.new_zeros(1, 1, 1, key.shape[2])
    return F.scaled_dot_product_attention(query, key, value, mask, rate, causal)


def _without_cudnn(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, causal: bool = False
) -> Tensor:
    """cuDNN plans each new size afresh, and ours follow the data. With a mask, its gradients can be NaN."""
    others, cuda = list(_OTHERS), torch.backends.cuda
    if not torch.compiler.is_compiling():  # which cannot read the caller's choice
        enabled = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
        others = list(compress(others, enabled)) if cuda.cudnn_sdp_enabled() else []
    with sdpa_kernel(others) if others else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, mask, rate, causal)


KERNELS["sdpa"] = _kernel
