"""Attention from the tokens to a context."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from axialformer import absorbed
from axialformer.attention import Attention, TokenFunction, Wrapper
from axialformer.checks import check_sizes
from axialformer.encodings import RotaryTime
from axialformer.layout import Slab
from axialformer.packing import PackedLayout
from axialformer.readings import Context, Keys, Reading, key_readings, prepared_context
from axialformer.scene import Scene
from axialformer.windows import Window, limiting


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
        query = self._query(scene.layout.enter(x), slab, reading.times)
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
            lambda: key_readings(scene, keys, limiting(self.window), rotates),
        )

    def _query(self, tokens: Tensor, slab: Slab, times: Tensor | None) -> Tensor:
        return self._rotated(slab.grouped(self.q_proj(tokens)).unflatten(-1, (self.num_heads, -1)), times)

    def _keys(self, context: Context) -> tuple[Tensor, Tensor]:
        key, value = self._heads(self.kv_proj(context.features).transpose(1, 2), 2)
        return self._rotated(key, None if context.times is None else context.times[:, None]), value

    def _bind(self, scene: Scene, wrap: Wrapper) -> TokenFunction:
        context = self._context(scene)
        partition, readings = (
            scene.partition(context.keys.axis),
            self._readings(scene, context.keys, self._rotates(scene)),
        )

        def read(number: int, key: Tensor, value: Tensor, tokens: Tensor) -> Tensor:
            slab, reading = partition.slabs[number], readings[number]
            return self._read(self._query(tokens, slab, reading.times), key, value, reading, slab)

        def read_absorbed(number: int, items: Sequence[Tensor], tokens: Tensor) -> Tensor:
            slab, reading = partition.slabs[number], readings[number]
            result = absorbed.attend(tokens, items, self.out_proj.bias, reading.pattern, self._dropout_now)
            return self._zeroed(result, reading, slab)

        def on_all(tokens: Tensor) -> Tensor:
            key, value = self._keys(context)
            if self._absorbs(scene, context.keys, key.dtype):
                shares = map(partition.share_out, absorbed.items(key, value, self.q_proj, self.out_proj))
                reads = [partial(read_absorbed, *each) for each in enumerate(zip(*shares, strict=True))]
            else:
                shares = map(partition.share_out, (key, value))
                reads = [
                    partial(read, number, *share) for number, share in enumerate(zip(*shares, strict=True))
                ]
            return partition.map(lambda x, number: wrap(reads[number], x), tokens)

        return on_all

    def _absorbs(self, scene: Scene, keys: Keys, dtype: torch.dtype) -> bool:
        return (
            isinstance(scene.layout, PackedLayout)  # so no projection is hooked or wrapped
            and type(self.q_proj) is type(self.out_proj) is nn.Linear
            and self.backend == "auto"
            and keys.axis == "clip"
            and dtype.itemsize >= 4
            and not self._rotates(scene)
            and absorbed.pays(scene.layout.count / scene.shape[0], keys.length, self.num_heads, self.dim)
        )
