"""Cross-attention from many tokens to a few items, with the projections moved onto the items.

``(x @ Wq) @ key.T`` is ``x @ (Wq @ key.T)``, and likewise for the values and the output. Two wide products
and a softmax then do the work of two projections and the attention between them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from axialformer.backends.folding import opened
from axialformer.dropout import drop
from axialformer.pattern import Pattern

TOKENS_PER_ITEM = 16  # below this, projecting the items costs more than the tokens save


def pays(tokens_per_clip: float, items: int, heads: int, dim: int) -> bool:
    return 0 < items * (heads - 1) <= dim and tokens_per_clip >= TOKENS_PER_ITEM * items


class Absorbed(NamedTuple):
    """Each is ``(batch, 1, heads * items, ...)``."""

    keys: Tensor
    offsets: Tensor
    values: Tensor

    @classmethod
    def of(cls, key: Tensor, value: Tensor, q_proj: nn.Linear, out_proj: nn.Linear) -> "Absorbed":
        heads = key.shape[3:]
        key = key * heads[1] ** -0.5
        keys = torch.einsum("bgkhd,hdc->bghkc", key, q_proj.weight.unflatten(0, heads))
        bias = key.new_zeros(heads) if q_proj.bias is None else q_proj.bias.view(heads)
        offsets = (key * bias).sum(4, keepdim=True).transpose(2, 3)
        values = torch.einsum("bgkhd,chd->bghkc", value, out_proj.weight.unflatten(1, heads))
        return cls(keys.flatten(2, 3), offsets.flatten(2, 3), values.flatten(2, 3))

    def logits(self, tokens: Tensor) -> Tensor:
        """Take ``(batch, 1, queries, dim)``. Queries come out last, where a softmax over items is fastest."""
        return torch.baddbmm(self.offsets[:, 0], self.keys[:, 0].expand(len(tokens), -1, -1), tokens[:, 0].mT)

    def mix(
        self, logits: Tensor, pattern: Pattern, heads: int, dropout: float, bias: Tensor | None
    ) -> Tensor:
        logits = logits.unflatten(1, (heads, -1))
        mask = pattern.additive(logits.shape[2], logits.dtype)
        logits = logits if mask is None else logits + opened(mask)[:, 0].mT
        weights = drop(logits.softmax(2), dropout).flatten(1, 2).mT
        values = self.values[:, 0].expand(len(weights), -1, -1)
        return (weights @ values if bias is None else torch.baddbmm(bias, weights, values)).unsqueeze(1)
