"""Two matrix products and a softmax, a tile at a time. On a CPU this beats SDPA on short rows and dropout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from axialformer.backends import tiling
from axialformer.backends.folding import opened
from axialformer.backends.precision import in_float32
from axialformer.dropout import drop
from axialformer.eager import is_eager_cpu, is_exporting
from axialformer.pattern import Pattern


def refusals(query: Tensor, pattern: Pattern, dropout: float) -> list[str]:
    return []


def beats_sdpa(query: Tensor, key: Tensor, pattern: Pattern, dropout: float) -> bool:
    if not query.is_cpu or is_exporting():
        return False
    if dropout > 0:
        return True
    if query.requires_grad or not is_eager_cpu(query):
        return False
    queries, keys = query.shape[2], key.shape[2]
    if queries == 1:  # a live frame against its history
        return query.itemsize >= 4 and key.numel() >= 2**19
    if keys > 48 or query.shape[:3].numel() < 2000:
        return False
    # SDPA is slow on the keys left over from its vectors of 16, and softmax on rows shorter than one vector.
    return queries > 2 * keys or (keys > 16 and keys % 16 > 4)


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    return tiling.attend("matmul", query, key, value, pattern, dropout)


@tiling.kernel("matmul")
def _attend_whole(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    if query.itemsize < 4:  # like the fused kernels, keep logits and sums in float32
        return in_float32(_attend_whole, query, key, value, pattern, dropout)
    batch, groups, queries, heads, _ = query.shape
    tensors = [tensor.flatten(0, 1).transpose(1, 2) for tensor in (query, key, value)]
    mask = pattern.additive(key.shape[2], query.dtype)
    if mask is not None:
        tensors.append(opened(mask).expand(batch, groups, heads, -1, -1).flatten(0, 1))
    # A batched product takes one strided batch axis without copying. Sequences and heads make one axis in a
    # stream's memory; otherwise, loop over the shorter of the two.
    if queries == 1 and tensors[1].stride(0) == heads * tensors[1].stride(1):
        return _products([tensor.flatten(0, 1) for tensor in tensors], dropout).view(query.shape)
    loop = 0 if batch * groups < heads else 1
    results = [
        _products(parts, dropout) for parts in zip(*(each.unbind(loop) for each in tensors), strict=True)
    ]
    joined = torch.stack(results, 2) if loop else torch.stack([each.transpose(0, 1) for each in results])
    return joined.unflatten(0, (batch, groups))


def _products(tensors: Sequence[Tensor], dropout: float) -> Tensor:
    """Take the query, key, value and mask, if there is one, with three axes each."""
    query, key, value, *masks = tensors
    mask, scale = masks[0] if masks else None, query.shape[2] ** -0.5
    if query.shape[1] > 2 * key.shape[1]:  # softmax is faster down long columns than along short rows
        weights = drop(_logits(key, query, None if mask is None else mask.mT, scale).softmax(1), dropout).mT
    else:
        weights = drop(_logits(query, key, mask, scale).softmax(2), dropout)
    return torch.bmm(weights, value)


def _logits(rows: Tensor, columns: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if mask is None:
        return torch.baddbmm(rows.new_empty(()), rows, columns.mT, beta=0, alpha=scale)
    return torch.baddbmm(mask, rows, columns.mT, alpha=scale)
