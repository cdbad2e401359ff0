"""Event2Tracking, and the spatiotemporal Transformer (STT) that it is without events."""

from dataclasses import dataclass

from torch import Tensor, nn

from axialformer import AxialBlock, AxialTransformer, RotaryTime, TemporalAttention, TimestampEncoding

from .inputs import Inputs


@dataclass(frozen=True)
class Architecture:
    """The defaults are the paper's."""

    dim: int = 128
    ff_dim: int = 512
    num_heads: int = 4
    depth: int = 4
    rotary: RotaryTime | None = None


PAPER = Architecture()


class Embedding(nn.Module):
    """Project (batch, time, agents, features), and add the encoding of the milliseconds into the window."""

    def __init__(self, features: int, dim: int) -> None:
        super().__init__()
        self.project = nn.Linear(features, dim)
        self.timestamps = TimestampEncoding(dim)

    def forward(self, tokens: Tensor, mask: Tensor, times: Tensor) -> Tensor:
        # NaN padding would reach the projection's gradient before any attention layer could mask it.
        x = self.project(tokens.where(mask[..., None], 0))
        # Scaled as in Vaswani et al., so that the timestamps do not drown the features.
        return x * x.shape[-1] ** 0.5 + self.timestamps(times).to(x.dtype)[:, :, None]


class EventEncoder(nn.Module):
    """A plain Transformer encoder: temporal attention over a grid with a single agent."""

    def __init__(self, event_dim: int, architecture: Architecture = PAPER) -> None:
        super().__init__()
        dim, ff_dim = architecture.dim, architecture.ff_dim
        self.embed = Embedding(event_dim, dim)
        self.blocks = nn.ModuleList(
            AxialBlock(
                dim,
                temporal=TemporalAttention(dim, architecture.num_heads, rotary=architecture.rotary),
                feed_forward=nn.Sequential(nn.Linear(dim, ff_dim), nn.GELU(), nn.Linear(ff_dim, dim)),
            )
            for _ in range(architecture.depth)
        )
        self.norm = nn.LayerNorm(dim)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return (batch, length, dim)."""
        mask, times = inputs.event_mask[:, :, None], inputs.event_times
        x = self.embed(inputs.events[:, :, None], mask, times)
        for block in self.blocks:
            x = block(x, mask=mask, times=times)
        return self.norm(x[:, :, 0])


class TrackingDecoder(nn.Module):
    """Axial attention over the tracking, then attention to encoded events if `context_dim` is given."""

    def __init__(
        self, token_dim: int, architecture: Architecture = PAPER, context_dim: int | None = None
    ) -> None:
        super().__init__()
        self.embed = Embedding(token_dim, architecture.dim)
        self.transformer = AxialTransformer(
            architecture.dim,
            architecture.num_heads,
            architecture.depth,
            ff_dim=architecture.ff_dim,
            context_dim=context_dim,
            rotary=architecture.rotary,
        )
        self.head = nn.Linear(architecture.dim, 2)

    def forward(self, inputs: Inputs, **context: Tensor) -> Tensor:
        """Return positions in metres, (batch, time, agents, 2), which are 0 for absent agents."""
        x = self.embed(inputs.tokens, inputs.mask, inputs.times)
        correction = self.head(self.transformer(x, mask=inputs.mask, times=inputs.times, **context))
        present = inputs.mask[..., None]
        return inputs.anchors.where(present, 0) + inputs.scales[..., None].where(present, 0) * correction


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
        self.encoder = EventEncoder(event_dim, architecture)
        self.decoder = TrackingDecoder(token_dim, architecture, context_dim=architecture.dim)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.decoder(
            inputs,
            context=self.encoder(inputs),
            context_mask=inputs.event_mask,
            context_times=inputs.event_times,
        )
