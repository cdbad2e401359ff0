"""A stack of ours on PyTorch Geometric: packed tokens and edge lists, in the manner of QCNet."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax


def _apart(fused, heads, roles):
    """A linear layer for each role of a projection that runs head by head."""
    layers = [nn.Linear(fused.in_features, fused.out_features // roles) for _ in range(roles)]
    for role, layer in enumerate(layers):
        state = fused.state_dict().items()
        layer.load_state_dict(
            {name: each.unflatten(0, (heads, roles, -1))[:, role].flatten(0, 1) for name, each in state}
        )
    return layers


class EdgeAttention(MessagePassing):
    """A block of ours that has one attention part and a feed-forward."""

    def __init__(self, block):
        super().__init__(aggr="add", node_dim=0)
        (name,) = [name for name in ("temporal", "spatial", "cross") if getattr(block, name) is not None]
        layer = getattr(block, name)
        self.heads = (layer.num_heads, layer.dim // layer.num_heads)
        if name == "cross":
            self.to_q, self.to_k, self.to_v = layer.q_proj, *_apart(layer.kv_proj, layer.num_heads, 2)
        else:
            self.to_q, self.to_k, self.to_v = _apart(layer.qkv_proj, layer.num_heads, 3)
        self.to_k_r, self.to_v_r = _apart(layer.pair_proj, layer.num_heads, 2)
        self.norm, self.to_out = getattr(block, f"{name}_norm"), layer.out_proj
        self.pair_norm, self.gate = layer.pair_norm or nn.Identity(), layer.gate
        self.feed_forward = nn.Sequential(block.feed_forward_norm, block.feed_forward)

    def forward(self, x, context, r, edge_index, reads):
        tokens = self.norm(x)
        source = tokens if context is None else context
        q = self.to_q(tokens) * self.heads[1] ** -0.5
        k, v = self.to_k(source) + self.to_k_r.bias, self.to_v(source) + self.to_v_r.bias
        # propagate_type: (q: Tensor, k: Tensor, v: Tensor, r: Tensor)
        mixed = self.propagate(edge_index, q=q, k=k, v=v, r=self.pair_norm(r), size=(len(k), len(q)))
        mixed = mixed.flatten(1) if self.gate is None else self.gate(mixed.flatten(1), tokens)
        x = x + self.to_out(mixed) * reads
        return x + self.feed_forward(x)

    def message(self, q_i: Tensor, k_j: Tensor, v_j: Tensor, r: Tensor, index: Tensor, size_i: int) -> Tensor:
        # The gathered rows are this call's own, so each pair's projection is added to them in place.
        scores = (q_i * k_j.addmm_(r, self.to_k_r.weight.T)).unflatten(1, self.heads).sum(2)
        weights = softmax(scores, index, num_nodes=size_i)
        return v_j.addmm_(r, self.to_v_r.weight.T).unflatten(1, self.heads) * weights[..., None]


class Trunk(nn.Module):
    """A temporal, a map and an agent block on ``(count, dim)`` tokens. Its graphs are made beforehand."""

    def __init__(self, stack, mask, map_items, pairs):
        super().__init__()
        self.layers = nn.ModuleList(map(EdgeAttention, stack.blocks))
        rows, self.graphs = mask.flatten().cumsum(0).view_as(mask) - 1, []
        for name in ("temporal", "context", "spatial"):
            batch, time, agent, other, _ = pairs[name]
            if name == "context":
                source = batch * map_items + other
            else:
                source = rows[batch, other, agent] if name == "temporal" else rows[batch, time, other]
            target = rows[batch, time, agent]
            reads = target.bincount(minlength=int(mask.sum()))[:, None] > 0
            self.graphs.append((torch.stack((source, target)), reads))

    def forward(self, x, context, features):
        for layer, source, r, graph in zip(
            self.layers, (None, context, None), features, self.graphs, strict=True
        ):
            x = layer(x, source, r, *graph)
        return x
