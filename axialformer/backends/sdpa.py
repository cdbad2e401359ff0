"""PyTorch's fused attention, on strided views."""

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.backends import tiling
from axialformer.backends.folding import attend_folded, opened
from axialformer.backends.precision import in_float32
from axialformer.pattern import Pattern


def refusals(query: Tensor, pattern: Pattern, dropout: float) -> list[str]:
    return []


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    # With dropout, the CPU kernel stores the whole attention matrix.
    if pattern.first is not None or (dropout > 0 and query.is_cpu):
        return tiling.attend("sdpa", query, key, value, pattern, dropout)
    return _attend_whole(query, key, value, pattern, dropout)


@tiling.kernel("sdpa")
def _attend_whole(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    if query.is_cpu and query.itemsize < 4 and query.requires_grad:  # half precision slows backward threefold
        return in_float32(_attend_whole, query, key, value, pattern, dropout)
    # Always additive and in the queries' dtype: cuDNN mishandles boolean and float32 masks.
    mask = pattern.additive(key.shape[2], query.dtype)
    if mask is not None and (not query.is_cpu or torch.compiler.is_compiling()):
        mask = opened(mask).expand(-1, -1, -1, -1, key.shape[2]).contiguous()

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout)

    return attend_folded(kernel, query, key, value, mask)
