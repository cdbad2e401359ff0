"""Attention among the tokens themselves: over time, or across agents."""

from typing import ClassVar

from torch import Tensor, nn

from axialformer.attention import Attention, TokenFunction, Wrapper
from axialformer.encodings import RotaryTime
from axialformer.layout import Axis, Slab
from axialformer.readings import Reading, self_readings
from axialformer.scene import Scene
from axialformer.windows import Window, limiting


class SelfAttention(Attention):
    _axis: ClassVar[Axis]
    _projections: ClassVar[dict[str, str]] = {"qkv_proj": "qkv"}

    def _add_projections(self, bias: bool) -> None:
        self.qkv_proj = nn.Linear(self.dim, 3 * self.dim, bias=bias)
        self.out_proj = nn.Linear(self.dim, self.dim, bias=bias)

    def _project(self, tokens: Tensor, slab: Slab, times: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self._heads(slab.grouped(self.qkv_proj(tokens)), 3)
        return self._rotated(query, times), self._rotated(key, times), value

    def _readings(self, scene: Scene) -> list[Reading]:
        if self._axis == "agents":
            scene.check_pair_bias(self.num_heads)
        return scene.once(
            self._plan_key(self._axis, self.rotary is not None),
            lambda: self_readings(scene, self._axis, limiting(self.window), self.rotary is not None),
        )

    def _bind(self, scene: Scene, wrap: Wrapper) -> TokenFunction:
        partition, readings = scene.partition(self._axis), self._readings(scene)

        def on_slab(tokens: Tensor, number: int) -> Tensor:
            slab, reading = partition.slabs[number], readings[number]
            return wrap(lambda x: self._read(*self._project(x, slab, reading.times), reading, slab), tokens)

        return lambda tokens: partition.map(on_slab, tokens)

    def _self_weights(self, x: Tensor, scene: Scene) -> Tensor:
        scene.suit(x, self.children(), may_pack=False)
        (slab,), (reading,) = scene.partition(self._axis).slabs, self._readings(scene)
        query, key, _ = self._project(scene.layout.enter(x), slab, reading.times)
        return self._weights(query, key, reading)


class TemporalAttention(SelfAttention):
    """Each agent attends to itself over time. There is no norm or residual.

    Args:
        dim: Size of a token.
        num_heads: Number of heads, which must divide ``dim``.
        window: Which frames a frame reads. By default, all.
        rotary: Rotates queries and keys by their times.
        dropout: Share of attention weights dropped in training.
        bias: Whether the projections have a bias.
        backend: ``"auto"``, ``"reference"``, ``"sdpa"``, ``"matmul"``, ``"xformers"`` or ``"triton"``.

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
        backend: str = "auto",
    ) -> None:
        super().__init__(dim, num_heads, window, rotary, dropout, backend)
        self._add_projections(bias)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        times: Tensor | None = None,
    ) -> Tensor:
        """Return a tensor like ``x``: 0 at absent tokens and at those with nothing to read.

        Args:
            x: ``(batch, time, agents, dim)``.
            mask: ``(batch, time, agents)``, bool. True: the token exists.
            key_mask: ``(batch, time, agents)``, bool. True: the token may be read.
            times: ``(batch, time)`` or ``(time,)``. By default, a frame's time is its index.
        """
        return self._run(x, Scene(x, self.dim, mask=mask, key_mask=key_mask, times=times))

    def attention_weights(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        times: Tensor | None = None,
    ) -> Tensor:
        """Return ``(batch, agents, heads, time, time)`` weights before dropout, queries first."""
        return self._self_weights(x, Scene(x, self.dim, mask=mask, key_mask=key_mask, times=times))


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
        self, dim: int, num_heads: int, *, dropout: float = 0.0, bias: bool = True, backend: str = "auto"
    ) -> None:
        super().__init__(dim, num_heads, None, None, dropout, backend)
        self._add_projections(bias)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        pair_bias: Tensor | None = None,
    ) -> Tensor:
        """Return a tensor like ``x``: 0 at absent tokens and at those with nothing to read.

        Args:
            x: ``(batch, time, agents, dim)``.
            mask: ``(batch, time, agents)``, bool. True: the token exists.
            key_mask: ``(batch, time, agents)``, bool. True: the token may be read.
            pair_bias: 5-D, broadcasts to ``(batch, time, heads, agents, agents)``, queries first. It is
                added to the logits, and ``-inf`` forbids a pair.
        """
        return self._run(x, Scene(x, self.dim, mask=mask, key_mask=key_mask, pair_bias=pair_bias))

    def attention_weights(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        pair_bias: Tensor | None = None,
    ) -> Tensor:
        """Return ``(batch, time, heads, agents, agents)`` weights before dropout, queries first."""
        return self._self_weights(x, Scene(x, self.dim, mask=mask, key_mask=key_mask, pair_bias=pair_bias))
