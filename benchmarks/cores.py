"""Attention without its projections, on the strided views that they leave."""

import torch
from torch import Tensor, nn

from axialformer import backends
from axialformer.plan.patterns import Pattern, Sequences
from benchmarks.peers import Sdpa


def sequences(batch: int, groups: int, length: int, device: torch.device | str) -> Sequences:
    """Rows that are stored as ``(batch, length, groups)``."""
    rows = torch.arange(batch * length * groups, device=device).view(batch, length, groups).mT
    return Sequences(rows, grid=(batch, groups, length), interleaved=groups > 1)


class Seam(Sdpa):
    """One of our back ends, behind the interface of a peer."""

    def __init__(self, ours: nn.Module) -> None:
        super().__init__(ours)
        self.backend = str(ours.backend)

    def prepared(self, query: Tensor, key: Tensor, keep: Tensor | None) -> Pattern:
        present = None if keep is None else keep[:, :: self.heads]
        folded = len(query), query.shape[1] // self.heads
        return Pattern(
            *(sequences(*folded, each.shape[2], each.device).without(present) for each in (query, key))
        )

    def kernel(self, query: Tensor, key: Tensor, value: Tensor, mask: Pattern) -> Tensor:
        batch, heads, length, size = query.shape
        rows = (each.transpose(1, 2).reshape(-1, self.heads, size) for each in (query, key, value))
        return backends.attend(self.backend, *rows, mask).reshape(batch, length, heads, size).transpose(1, 2)


class Core(nn.Module):
    """A layer's kernel as a function of its queries. A mask, for self-attention, is built beforehand."""

    def __init__(self, layer: Sdpa, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        with torch.no_grad():
            self.query, key, value, self.keep = layer.project(**inputs)
        self.key, self.value = nn.Parameter(key), nn.Parameter(value)
        self.mask = layer.prepared(self.query, key, self.keep)
        self.kernel = layer.kernel

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.key, self.value, self.mask)
