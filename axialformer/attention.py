"""Temporal, spatial and cross attention: one implementation that sees three views of the tokens."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from einops import rearrange
from torch import Tensor, nn

from axialformer import backends
from axialformer.checks import check_dropout, check_optional, check_sizes
from axialformer.encodings import RotaryTime
from axialformer.layout import Axis, Slab
from axialformer.readings import Context, Keys, Reading, cross_readings, prepared_context, self_readings
from axialformer.scene import Scene
from axialformer.windows import Window, limiting

TokenFunction = Callable[[Tensor], Tensor]
# Runs a projection and then the rest of a layer on tokens. A block puts its norm and residual around them.
Wrapper = Callable[[TokenFunction, TokenFunction, Tensor], Tensor]


def _bare(project: TokenFunction, rest: TokenFunction, tokens: Tensor) -> Tensor:
    return rest(project(tokens))


class Attention(nn.Module):
    """What the layers share. Queries, keys and values are ``(batch, group, length, heads, head_dim)``."""

    out_proj: nn.Module
    # Each input projection, with the roles that it computes, side by side within each head.
    _projections: ClassVar[dict[str, str]]

    def __init__(
        self,
        dim: int,
        num_heads: int,
        window: Window | None,
        rotary: RotaryTime | None,
        dropout: float,
        backend: str,
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, num_heads=num_heads)
        if dim % num_heads:
            raise ValueError(f"num_heads must divide dim={dim}, got {num_heads}")
        check_optional("window", window, Window)
        check_optional("rotary", rotary, RotaryTime)
        if rotary is not None and dim // num_heads % 2:
            raise ValueError(f"rotary needs an even head size, got dim={dim} over num_heads={num_heads}")
        check_dropout(dropout)
        backends.check_name(backend)
        self.dim = dim
        self.num_heads = num_heads
        self.window = window
        self.rotary = rotary
        self.dropout = dropout
        self.backend = backend

    @classmethod
    def from_torch(cls, multihead_attention: nn.MultiheadAttention, **options: Any) -> Self:
        """Copy the weights, dropout, dtype, device and mode of an ``nn.MultiheadAttention``.

        Args:
            multihead_attention: The layer to copy. Its ``batch_first`` does not matter.
            **options: Other arguments for this class, such as ``window`` or ``backend``.
        """
        source = multihead_attention
        if not isinstance(source, nn.MultiheadAttention):
            raise TypeError(
                f"multihead_attention must be an nn.MultiheadAttention, got {type(source).__name__}"
            )
        if source.bias_k is not None or source.add_zero_attn:
            raise ValueError(
                "multihead_attention must have add_bias_kv and add_zero_attn off: both add a key"
            )
        if source.kdim != source.vdim:
            raise ValueError(
                f"multihead_attention must have kdim == vdim, got {source.kdim} and {source.vdim}"
            )
        fixed: dict[str, Any] = {"bias": source.in_proj_bias is not None}
        if issubclass(cls, CrossAttention):
            fixed["context_dim"] = source.kdim
        elif source.kdim != source.embed_dim:
            raise ValueError(f"multihead_attention must have kdim={source.embed_dim} here, got {source.kdim}")
        for name, value in fixed.items():
            if options.get(name, value) != value:
                raise ValueError(f"{name} must be {value}, as in multihead_attention, got {options[name]}")

        separate = (source.q_proj_weight, source.k_proj_weight, source.v_proj_weight)
        parts = {"weight": separate if source.in_proj_weight is None else source.in_proj_weight.chunk(3)}
        if fixed["bias"]:
            parts["bias"] = source.in_proj_bias.chunk(3)
        state = source.out_proj.state_dict(prefix="out_proj.")
        for name, roles in cls._projections.items():
            for kind, qkv in parts.items():
                chosen = [qkv["qkv".index(role)] for role in roles]
                state[f"{name}.{kind}"] = rearrange(chosen, "r (h d) ... -> (h r d) ...", h=source.num_heads)
        layer = cls(source.embed_dim, source.num_heads, **{"dropout": source.dropout, **options, **fixed})
        layer.to(source.out_proj.weight).load_state_dict(state)
        return layer.train(source.training)

    def extra_repr(self) -> str:
        window = "" if self.window is None else f", window={self.window}"
        return f"{self.dim}, {self.num_heads}{window}, dropout={self.dropout}, backend={self.backend!r}"

    def _bind(self, scene: Scene, wrap: Wrapper) -> TokenFunction:
        """Prepare for a scene, and return the layer, inside ``wrap``, as a function of its tokens."""
        raise NotImplementedError

    def _plan_key(self, name: str, rotates: bool) -> tuple[object, ...]:
        """Layers with equal keys read alike, so they share their readings."""
        window = limiting(self.window)
        return name, rotates, *(() if window is None else (window.past, window.future))

    def _run(self, x: Tensor, scene: Scene) -> Tensor:
        layout = scene.suit(x, self.children()).layout
        return layout.leave(self._bind(scene, _bare)(layout.enter(x)))

    def _heads(self, projected: Tensor, roles: int) -> tuple[Tensor, ...]:
        return projected.unflatten(-1, (self.num_heads, roles, self.dim // self.num_heads)).unbind(-2)

    def _rotated(self, heads: Tensor, times: Tensor | None) -> Tensor:
        return heads if self.rotary is None or times is None else self.rotary(heads, times.unsqueeze(-1))

    def _read(self, query: Tensor, key: Tensor, value: Tensor, reading: Reading, slab: Slab) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        mixed = backends.attend(self.backend, query, key, value, reading.pattern, dropout)
        if reading.head_has_key is not None:
            mixed = mixed.where(reading.head_has_key.unsqueeze(-1), 0)
        result = self.out_proj(slab.ungrouped(mixed).flatten(-2))
        if reading.has_key is None:
            return result
        return result.where(slab.ungrouped(reading.has_key.expand(query.shape[:3])).unsqueeze(-1), 0)

    @staticmethod
    def _weights(query: Tensor, key: Tensor, reading: Reading) -> Tensor:
        weights = backends.reference.weights(query, key, reading.pattern)
        present = reading.pattern.query_mask
        return weights if present is None else weights.where(present[:, :, None, :, None], 0)


class SelfAttention(Attention):
    _axis: ClassVar[Axis]
    _projections: ClassVar[dict[str, str]] = {"qkv_proj": "qkv"}

    def _add_projections(self, bias: bool) -> None:
        self.qkv_proj = nn.Linear(self.dim, 3 * self.dim, bias=bias)
        self.out_proj = nn.Linear(self.dim, self.dim, bias=bias)

    def _split(self, projected: Tensor, slab: Slab, times: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self._heads(slab.grouped(projected), 3)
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
            return wrap(
                self.qkv_proj,
                lambda qkv: self._read(*self._split(qkv, slab, reading.times), reading, slab),
                tokens,
            )

        return lambda tokens: partition.map(on_slab, tokens)

    def _self_weights(self, x: Tensor, scene: Scene) -> Tensor:
        scene.suit(x, self.children(), may_pack=False)
        (slab,), (reading,) = scene.partition(self._axis).slabs, self._readings(scene)
        query, key, _ = self._split(self.qkv_proj(scene.layout.enter(x)), slab, reading.times)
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


class CrossAttention(Attention):
    """Each token attends to a context, such as events or a map. There is no norm or residual.

    The arguments are those of :class:`TemporalAttention`, and:

    Args:
        context_dim: Size of a context item. By default, ``dim``.

    Example:
        >>> layer = CrossAttention(32, 4, context_dim=8)
        >>> layer(torch.randn(2, 50, 23, 32), torch.randn(2, 7, 8)).shape
        torch.Size([2, 50, 23, 32])
    """

    _projections: ClassVar[dict[str, str]] = {"q_proj": "q", "kv_proj": "kv"}

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        context_dim: int | None = None,
        window: Window | None = None,
        rotary: RotaryTime | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__(dim, num_heads, window, rotary, dropout, backend)
        self.context_dim = dim if context_dim is None else context_dim
        check_sizes(context_dim=self.context_dim)
        self.q_proj = nn.Linear(dim, dim, bias=bias)
        self.kv_proj = nn.Linear(self.context_dim, 2 * dim, bias=bias)
        self.out_proj = nn.Linear(dim, dim, bias=bias)

    def forward(
        self,
        x: Tensor,
        context: Tensor,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        times: Tensor | None = None,
        context_times: Tensor | None = None,
    ) -> Tensor:
        """Return a tensor like ``x``: 0 at absent tokens and at those with nothing to read.

        Args:
            x: ``(batch, time, agents, dim)``.
            context: ``(batch, length, context_dim)``, or ``(batch, length, agents, context_dim)``.
            mask: ``(batch, time, agents)``, bool. True: the token exists.
            context_mask: ``(batch, length)`` or ``(batch, length, agents)``, bool. True: it may be read.
            times: ``(batch, time)`` or ``(time,)``. By default, a frame's time is its index.
            context_times: ``(batch, length)``, on the same clock, in any order. A window or rotary
                needs it, unless the window is ``Window()``, which lets the context be timeless.
        """
        scene = Scene(
            x,
            self.dim,
            context,
            mask=mask,
            context_mask=context_mask,
            times=times,
            context_times=context_times,
        )
        return self._run(x, scene)

    def attention_weights(
        self,
        x: Tensor,
        context: Tensor,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        times: Tensor | None = None,
        context_times: Tensor | None = None,
    ) -> Tensor:
        """Return ``(batch, agents, heads, time, length)`` weights before dropout."""
        scene = Scene(
            x,
            self.dim,
            context,
            mask=mask,
            context_mask=context_mask,
            times=times,
            context_times=context_times,
        ).suit(x, self.children(), may_pack=False)
        prepared = self._context(scene)
        (slab,), (reading,) = (
            scene.partition(prepared.keys.axis).slabs,
            self._readings(scene, prepared.keys, self._rotates(scene)),
        )
        query = self._query(self.q_proj(scene.layout.enter(x)), slab, reading.times)
        weights = self._weights(query, self._keys(prepared)[0], reading)
        weights = slab.ungrouped(weights.transpose(2, 3)).permute(0, 2, 3, 1, 4)
        if prepared.order is None:
            return weights
        return weights.take_along_dim(prepared.order.argsort(1)[:, None, None, None], 4)

    def _rotates(self, scene: Scene) -> bool:
        timeless = scene.context_times is None and self.window is not None and limiting(self.window) is None
        return self.rotary is not None and not timeless

    def _context(self, scene: Scene) -> Context:
        features, rotates = scene.check_context(self.context_dim), self._rotates(scene)
        return scene.once(
            self._plan_key("context", rotates),
            lambda: prepared_context(scene, features, limiting(self.window), rotates),
        )

    def _readings(self, scene: Scene, keys: Keys, rotates: bool) -> list[Reading]:
        return scene.once(
            self._plan_key("cross", rotates),
            lambda: cross_readings(scene, keys, limiting(self.window), rotates),
        )

    def _query(self, projected: Tensor, slab: Slab, times: Tensor | None) -> Tensor:
        return self._rotated(slab.grouped(projected).unflatten(-1, (self.num_heads, -1)), times)

    def _keys(self, context: Context) -> tuple[Tensor, Tensor]:
        key, value = self._heads(self.kv_proj(context.features).transpose(1, 2), 2)
        return self._rotated(key, None if context.times is None else context.times[:, None]), value

    def _bind(self, scene: Scene, wrap: Wrapper) -> TokenFunction:
        context = self._context(scene)
        partition, readings = (
            scene.partition(context.keys.axis),
            self._readings(scene, context.keys, self._rotates(scene)),
        )

        def on_all(tokens: Tensor) -> Tensor:
            keys, values = map(partition.share_out, self._keys(context))

            def on_slab(tokens: Tensor, number: int) -> Tensor:
                slab, reading = partition.slabs[number], readings[number]

                def read(projected: Tensor) -> Tensor:
                    query = self._query(projected, slab, reading.times)
                    return self._read(query, keys[number], values[number], reading, slab)

                return wrap(self.q_proj, read, tokens)

            return partition.map(on_slab, tokens)

        return on_all
