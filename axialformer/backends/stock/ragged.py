"""Sequences with gaps as rows with offsets, which flash attention takes with no padding and no mask."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.backends.stock.whole import LAUNCH_LIMIT
from axialformer.dropout import Dropout
from axialformer.plan.modes import is_eager
from axialformer.plan.patterns import GAP, Pattern, Sequences


class Ragged(NamedTuple):
    offsets: Tensor  # (sequences + 1,), int32
    order: Tensor | None  # the rows, sequence by sequence; None if they are stored so
    listed: Tensor | None = None  # (rows, 1, 1): False where the order has run out, if it may

    @classmethod
    def of(cls, sequences: Sequences, count: int) -> "Ragged":
        """Only the device knows how many of the ``count`` rows they hold, unless they are complete."""
        present = sequences.rows != GAP
        offsets = F.pad(present.sum(2, dtype=torch.int32).flatten().cumsum(0, dtype=torch.int32), (1, 0))
        if sequences.in_order:
            return cls(offsets, None)
        places = present.flatten().nonzero_static(size=count, fill_value=0)[:, 0]
        order = sequences.rows.take(places)
        if sequences.complete:
            return cls(offsets, order)
        listed = torch.arange(count, device=order.device) < offsets[-1]
        return cls(offsets, order.where(listed, 0), listed[:, None, None])

    def gathered(self, matrix: Tensor) -> Tensor:
        matrix = matrix if self.order is None else matrix.index_select(0, self.order)
        # Past the last offset, the kernel leaves a gradient unwritten.
        return matrix if self.listed is None or not matrix.requires_grad else matrix.where(self.listed, 0)


def fits(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> bool:
    queries, keys = pattern[:2]
    if not (query.is_cuda and is_eager(query) and keys.gaps | queries.gaps and len(query) and len(key)):
        return False
    if dropout is not None or pattern.bias is not None or keys.shared or not queries.complete:
        return False
    if pattern.first is not None and not (pattern.notes.causal and keys is queries):
        return False
    if query.shape[2] % 8 or queries.rows.shape[0] * queries.rows.shape[1] > LAUNCH_LIMIT:
        return False
    query, key, value = (each.transpose(0, 1).unsqueeze(0) for each in (query, key, value))
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, False))


def attend(query: Tensor, pattern: Pattern, key: Tensor, value: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    queries, keys = pattern[:2]
    asking = pattern.once("ragged queries", Ragged.of, queries, len(query))
    held = asking if keys is queries else pattern.once("ragged keys", Ragged.of, keys, len(key))
    mixed = varlen_attn(
        asking.gathered(query),
        held.gathered(key),
        held.gathered(value),
        asking.offsets,
        held.offsets,
        queries.rows.shape[2],
        keys.rows.shape[2],
        window_size=(-1, -1 if pattern.first is None else 0),
    )
    assert isinstance(mixed, Tensor)
    return mixed if asking.order is None else torch.empty_like(mixed).index_copy_(0, asking.order, mixed)
