"""Two matrix products and a softmax, a tile at a time. On a CPU this beats SDPA on short rows and dropout."""

import torch
from torch import Tensor

from axialformer.backends import tiling
from axialformer.backends.folding import opened
from axialformer.backends.precision import in_float32
from axialformer.dropout import drop
from axialformer.eager import is_eager_cpu
from axialformer.pattern import Pattern


def refusals(query: Tensor, pattern: Pattern, dropout: float) -> list[str]:
    return []


def beats_sdpa(query: Tensor, key: Tensor, pattern: Pattern, dropout: float) -> bool:
    if not query.is_cpu or torch.compiler.is_exporting():
        return False
    if dropout > 0:
        return True
    return is_eager_cpu(query) and key.shape[2] <= tiling.SHORT_KEYS and query.numel() >= 2**16


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    return tiling.attend("matmul", query, key, value, pattern, dropout)


@tiling.kernel("matmul")
def _attend_whole(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    if query.itemsize < 4:  # like the fused kernels, keep logits and sums in float32
        return in_float32(_attend_whole, query, key, value, pattern, dropout)
    batch, groups, queries, heads, head_dim = query.shape
    keys = key.shape[2]
    mask = pattern.additive(keys, query.dtype)
    scale = head_dim**-0.5
    tensors = [tensor.flatten(0, 1) for tensor in (query, key, value)]
    if mask is not None:
        mask = opened(mask).expand(batch, groups, heads, -1, -1).flatten(0, 1).transpose(1, 2)
    # A batched product takes one strided batch axis without copying, so loop over the shorter of the two.
    loop = 0 if batch * groups < heads else 2
    results = []
    for q, k, v, m in zip(
        *(tensor.unbind(loop) for tensor in tensors),
        [None] * tensors[0].shape[loop] if mask is None else mask.unbind(loop),
        strict=True,
    ):
        if loop == 0:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
            m = None if m is None else m.transpose(0, 1)
        if queries > 2 * keys:  # softmax is faster down long columns than along short rows
            weights = drop(_logits(k, q, None if m is None else m.mT, scale).softmax(1), dropout).mT
        else:
            weights = drop(_logits(q, k, m, scale).softmax(2), dropout)
        result = torch.bmm(weights, v)
        results.append(result.transpose(0, 1) if loop == 0 else result)
    return torch.stack(results, loop).unflatten(0, (batch, groups))


def _logits(rows: Tensor, columns: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if mask is None:
        return torch.baddbmm(rows.new_empty(()), rows, columns.mT, beta=0, alpha=scale)
    return torch.baddbmm(mask, rows, columns.mT, alpha=scale)
