"""Attention among the tokens themselves: over time, or across agents."""

import math
from typing import ClassVar

from torch import Tensor, nn

from axialformer.attention import Attention, Source
from axialformer.encodings import RotaryTime
from axialformer.pairs import Pairs
from axialformer.plan.call import Plan
from axialformer.plan.inputs import Inputs, check_pair_bias
from axialformer.plan.readings import self_reading
from axialformer.plan.rows import Axis
from axialformer.stream.recall import recall_frames
from axialformer.stream.state import StreamState
from axialformer.stream.step import Streamed, Streaming, streamed
from axialformer.sublayer import Rows, Scope
from axialformer.windows import Window


class SelfAttention(Attention):
    _axis: ClassVar[Axis]
    _projections: ClassVar[dict[str, str]] = {"qkv_proj": "qkv"}

    def _add_projections(self, bias: bool) -> None:
        self.qkv_proj = nn.Linear(self.dim, 3 * self.dim, bias=bias)
        self.out_proj = nn.Linear(self.dim, self.dim, bias=bias)

    def _inward(self) -> tuple[nn.Module, int]:
        return self.qkv_proj, 3

    def _prepare(self, plan: Plan, future: float) -> Source:
        axis, reach, bias = self._axis, self._reach(), plan.inputs.pair_bias
        if axis == "agents" and bias is not None:
            check_pair_bias(bias, plan.x, self.num_heads)
        if axis == "time" and plan.cache is not None:
            reading, memory = recall_frames(plan, reach)
        else:
            reading, memory = plan.once((axis, *(reach or ())), self_reading, plan, axis, reach), None
        return Source(reading, None if self.rotary is None else self._frame_rotation(plan), None, memory)

    def _source(self, rows: Rows) -> Source:
        return self._prepare(rows.plan, rows.future)


class TemporalAttention(SelfAttention, Streaming):
    """Each agent attends to itself over time. There is no norm or residual.

    Args:
        dim: Size of a token.
        num_heads: Number of heads, which must divide ``dim``.
        window: Which frames a frame reads. By default, all.
        rotary: Rotates queries and keys by their times.
        dropout: Share of attention weights dropped in training.
        bias: Whether the projections have a bias.
        pair_dim: Size of a pair's features. ``pair_proj`` turns them into what is added to its key and value.
        pair_norm: A module that the ``(count, pair_dim)`` features go through first.
        gate: A module between the heads and the output projection: ``gate(mixed, x)``, on ``(count, dim)``.
        backend: ``"auto"``, ``"reference"``, ``"cpu"``, ``"sdpa"``, ``"xformers"`` or ``"triton"``.

    Example:
        >>> layer = TemporalAttention(32, 4, window=Window(past=2.0, future=0))
        >>> layer(torch.randn(2, 50, 23, 32), times=torch.arange(50) / 5).shape
        torch.Size([2, 50, 23, 32])
    """

    _axis = "time"

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        window: Window | None = None,
        rotary: RotaryTime | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        pair_dim: int | None = None,
        pair_norm: nn.Module | None = None,
        gate: nn.Module | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(dim, num_heads, window, rotary, dropout, backend)
        self._add_projections(bias)
        self._add_options(pair_dim, pair_norm, gate, bias)

    def forward(
        self,
        x: Tensor | Rows,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        times: Tensor | None = None,
        pairs: Pairs | None = None,
        scope: Scope | None = None,
    ) -> Tensor:
        """Return a tensor like ``x``: 0 at absent tokens and at those with nothing to read.

        Args:
            x: ``(batch, time, agents, dim)``.
            mask: ``(batch, time, agents)``, bool. True: the token exists.
            key_mask: ``(batch, time, agents)``, bool. True: the token may be read.
            times: ``(batch, time)`` or ``(time,)``. By default, a frame's time is its index.
            pairs: Read only these frames. Masks and the window still apply.
        """
        return self._call(x, Inputs(None, mask, key_mask, times, temporal_pairs=pairs), scope)

    def attention_weights(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        times: Tensor | None = None,
        pairs: Pairs | None = None,
        scope: Scope | None = None,
    ) -> Tensor:
        """Return ``(batch, agents, heads, time, time)`` weights before dropout, queries first."""
        return self._weights(x, Inputs(None, mask, key_mask, times, temporal_pairs=pairs), scope)

    def step(
        self,
        x: Tensor,
        state: StreamState | None,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        times: Tensor | None = None,
        pairs: Pairs | None = None,
    ) -> tuple[Tensor, StreamState]:
        """Continue a stream, as :meth:`AxialBlock.step` does."""
        inputs = Inputs(None, mask, key_mask, times, temporal_pairs=pairs)
        return self._step(TemporalAttention, x, state, inputs, {"temporal_pairs": "pairs"})

    def _streamed(self, future: float = math.inf) -> list[Streamed]:
        return [streamed(self, self._reach())]


class SpatialAttention(SelfAttention):
    """The agents of each frame attend to one another. There is no norm or residual.

    The arguments are those of :class:`TemporalAttention`.

    Example:
        >>> positions = torch.randn(2, 50, 23, 2)
        >>> nearness = -torch.cdist(positions, positions)[:, :, None]
        >>> SpatialAttention(32, 4)(torch.randn(2, 50, 23, 32), pair_bias=nearness).shape
        torch.Size([2, 50, 23, 32])
    """

    _axis = "agents"

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        pair_dim: int | None = None,
        pair_norm: nn.Module | None = None,
        gate: nn.Module | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(dim, num_heads, None, None, dropout, backend)
        self._add_projections(bias)
        self._add_options(pair_dim, pair_norm, gate, bias)

    def forward(
        self,
        x: Tensor | Rows,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        pair_bias: Tensor | None = None,
        pairs: Pairs | None = None,
        scope: Scope | None = None,
    ) -> Tensor:
        """Return a tensor like ``x``: 0 at absent tokens and at those with nothing to read.

        Args:
            x: ``(batch, time, agents, dim)``.
            mask: ``(batch, time, agents)``, bool. True: the token exists.
            key_mask: ``(batch, time, agents)``, bool. True: the token may be read.
            pair_bias: 5-D, broadcasts to ``(batch, time, heads, agents, agents)``, queries first. It is
                added to the logits, and ``-inf`` forbids a pair.
            pairs: Read only these agents. Masks and the bias still apply.
        """
        return self._call(x, Inputs(None, mask, key_mask, pair_bias=pair_bias, spatial_pairs=pairs), scope)

    def attention_weights(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        pair_bias: Tensor | None = None,
        pairs: Pairs | None = None,
        scope: Scope | None = None,
    ) -> Tensor:
        """Return ``(batch, time, heads, agents, agents)`` weights before dropout, queries first."""
        return self._weights(x, Inputs(None, mask, key_mask, pair_bias=pair_bias, spatial_pairs=pairs), scope)
