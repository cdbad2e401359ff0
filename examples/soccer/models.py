"""Event2Tracking, and the spatiotemporal Transformer (STT) that it is without events."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from axialformer import AxialBlock, AxialTransformer, RotaryTime, TemporalAttention, TimestampEncoding, Window

from .inputs import Inputs

NEARBY = 10.0  # m: the unit of distance in the pair bias


@dataclass(frozen=True)
class Architecture:
    """The defaults are the paper's."""

    dim: int = 128
    ff_dim: int = 512
    num_heads: int = 4
    depth: int = 4
    event_depth: int = 4
    # Seconds that a layer reads either side of a frame. With a reach, time is rotary and has no origin, so
    # that a whole period runs in one call. Without, tokens carry the milliseconds into their window.
    reach: float | None = None
    # Whether spatial attention starts out preferring near agents. It needs anchors.
    proximity: bool = False
    # Whether a third output follows x and y: the distance within which the truth lies nine times in ten.
    radius: bool = False

    @property
    def window(self) -> Window | None:
        return None if self.reach is None else Window(self.reach, self.reach)

    @property
    def rotary(self) -> RotaryTime | None:
        return None if self.reach is None else RotaryTime(min_period=3, max_period=6 * self.reach)


PAPER = Architecture()


class Embedding(nn.Module):
    """Project (batch, time, agents, features), and add the encoding of the milliseconds into the window."""

    def __init__(self, features: int, architecture: Architecture) -> None:
        super().__init__()
        self.project = nn.Linear(features, architecture.dim)
        self.timestamps = TimestampEncoding(architecture.dim) if architecture.reach is None else None

    def forward(self, tokens: Tensor, mask: Tensor, times: Tensor) -> Tensor:
        # NaN padding would reach the projection's gradient before any attention layer could mask it.
        x = self.project(tokens.where(mask[..., None], 0))
        if self.timestamps is None:
            return x
        # Scaled as in Vaswani et al., so that the timestamps do not drown the features.
        return x * x.shape[-1] ** 0.5 + self.timestamps(times).to(x.dtype)[:, :, None]


class TemporalEncoder(nn.Module):
    """A plain Transformer encoder over time, for each agent alone."""

    def __init__(self, features: int, architecture: Architecture, depth: int) -> None:
        super().__init__()
        dim, ff_dim, heads = architecture.dim, architecture.ff_dim, architecture.num_heads
        self.embed = Embedding(features, architecture)
        self.blocks = nn.ModuleList(
            AxialBlock(
                dim,
                temporal=TemporalAttention(
                    dim, heads, window=architecture.window, rotary=architecture.rotary
                ),
                feed_forward=nn.Sequential(nn.Linear(dim, ff_dim), nn.GELU(), nn.Linear(ff_dim, dim)),
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(dim)

    def forward(self, tokens: Tensor, mask: Tensor, times: Tensor) -> Tensor:
        x = self.embed(tokens, mask, times)
        for block in self.blocks:
            x = block(x, mask=mask, times=times)
        return self.norm(x)


class PositionHead(nn.Linear):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture.dim, 2 + architecture.radius)

    def place(self, x: Tensor, inputs: Inputs) -> Tensor:
        """Return x, y and any radius in metres, (batch, time, agents, 2 or 3), and 0 for the absent."""
        present, raw = inputs.mask[..., None], self(x)
        scales = inputs.scales[..., None].where(present, 0)
        positions = inputs.anchors.where(present, 0) + scales * raw[..., :2]
        return torch.cat([positions, scales * raw[..., 2:].exp()], dim=-1)


class TrackingDecoder(nn.Module):
    """Axial attention over the tracking, then attention to encoded events if `context_dim` is given."""

    def __init__(self, token_dim: int, architecture: Architecture, context_dim: int | None = None) -> None:
        super().__init__()
        self.embed = Embedding(token_dim, architecture)
        self.transformer = AxialTransformer(
            architecture.dim,
            architecture.num_heads,
            architecture.depth,
            ff_dim=architecture.ff_dim,
            context_dim=context_dim,
            window=architecture.window,
            context_window=None if context_dim is None else architecture.window,
            rotary=architecture.rotary,
        )
        self.slopes = torch.linspace(0, 2, architecture.num_heads) if architecture.proximity else None
        self.head = PositionHead(architecture)

    def forward(self, inputs: Inputs, **context: Tensor) -> Tensor:
        x = self.embed(inputs.tokens, inputs.mask, inputs.times)
        x = self.transformer(x, mask=inputs.mask, times=inputs.times, pair_bias=self._bias(inputs), **context)
        return self.head.place(x, inputs)

    def _bias(self, inputs: Inputs) -> Tensor | None:
        if self.slopes is None:
            return None
        distances = torch.cdist(inputs.anchors, inputs.anchors) / NEARBY
        return -self.slopes.to(distances)[:, None, None] * distances[:, :, None]


class STT(nn.Module):
    """The tracking decoder alone. It ignores the events in its inputs."""

    def __init__(self, token_dim: int, architecture: Architecture = PAPER) -> None:
        super().__init__()
        self.decoder = TrackingDecoder(token_dim, architecture)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.decoder(inputs)


class Event2Tracking(nn.Module):
    """An event encoder, and a tracking decoder that reads it in every layer."""

    def __init__(self, token_dim: int, event_dim: int, architecture: Architecture = PAPER) -> None:
        super().__init__()
        self.encoder = TemporalEncoder(event_dim, architecture, architecture.event_depth)
        self.decoder = TrackingDecoder(token_dim, architecture, context_dim=architecture.dim)

    def forward(self, inputs: Inputs) -> Tensor:
        mask, times = inputs.event_mask, inputs.event_times
        events = self.encoder(inputs.events[:, :, None], mask[:, :, None], times)  # a grid of one agent
        return self.decoder(inputs, context=events[:, :, 0], context_mask=mask, context_times=times)
