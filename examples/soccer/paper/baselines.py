"""The paper's other learned baselines: the independent Transformer and the deterministic Graph Imputer."""

import torch
from einops import rearrange
from torch import Tensor, nn

from ..inputs import Inputs
from ..models import PAPER, Architecture, PositionHead, TemporalEncoder


class IndependentTransformer(nn.Module):
    """Reconstructs each agent from their own track alone."""

    def __init__(self, token_dim: int, architecture: Architecture = PAPER) -> None:
        super().__init__()
        self.encoder = TemporalEncoder(token_dim, architecture, architecture.depth)
        self.head = PositionHead(architecture)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.head.place(self.encoder(inputs.tokens, inputs.mask, inputs.times), inputs)


class GraphNetwork(nn.Module):
    """One round of messages between all the agents of a frame."""

    def __init__(self, dim: int, ff_dim: int) -> None:
        super().__init__()
        self.edge = nn.Linear(dim, 2 * dim)  # the sender's and receiver's halves of a layer on each pair
        self.node = nn.Sequential(nn.Linear(2 * dim, ff_dim), nn.ReLU(), nn.Linear(ff_dim, dim))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        sent, received = self.edge(x).chunk(2, dim=-1)
        sent = sent.where(mask[..., None], -torch.inf)  # the ReLU makes an absent sender's message 0
        received = received.contiguous()
        messages = sum((received + each).relu_() for each in sent.split(1, dim=2))  # each fits the cache
        senders = mask.sum(dim=2).clamp(min=1)[..., None, None]
        return x + self.node(torch.cat([x, messages / senders], dim=-1))


class OneWayImputer(nn.Module):
    """A recurrent network reads each agent's past, and a graph network spreads what it has read."""

    def __init__(self, token_dim: int, architecture: Architecture) -> None:
        super().__init__()
        dim = architecture.dim
        self.embed = nn.Sequential(nn.Linear(token_dim, dim), nn.ReLU())
        self.recurrent = nn.LSTM(dim, dim, num_layers=2, batch_first=True)
        self.graph = GraphNetwork(dim, architecture.ff_dim)
        self.head = PositionHead(architecture)

    def forward(self, inputs: Inputs) -> Tensor:
        x = self.embed(inputs.tokens.where(inputs.mask[..., None], 0))
        history, _ = self.recurrent(rearrange(x, "batch time agents dim -> (batch agents) time dim"))
        history = rearrange(history, "(batch agents) time dim -> batch time agents dim", batch=len(x))
        return self.head.place(self.graph(history, inputs.mask), inputs)


class GraphImputer(nn.Module):
    """The average of one prediction made forwards in time and one made backwards."""

    def __init__(self, token_dim: int, architecture: Architecture = PAPER) -> None:
        super().__init__()
        self.forwards = OneWayImputer(token_dim, architecture)
        self.backwards = OneWayImputer(token_dim, architecture)

    def forward(self, inputs: Inputs) -> Tensor:
        # Each clip is reversed from its own last frame, so that its padding is still read last.
        frames = torch.arange(inputs.mask.shape[1], device=inputs.mask.device)
        last = (frames * inputs.mask.any(dim=2)).amax(dim=1, keepdim=True)
        order = torch.arange(len(last), device=last.device)[:, None], (last - frames) % len(frames)
        flipped = {name: getattr(inputs, name)[order] for name in ("tokens", "mask", "anchors", "scales")}
        return (self.forwards(inputs) + self.backwards(inputs._replace(**flipped))[order]) / 2
