"""Attention from the tokens to a context."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from axialformer.attention import Attention, Source
from axialformer.encodings import RotaryTime
from axialformer.pairs import Pairs
from axialformer.plan.call import Plan
from axialformer.plan.checks import check_sizes
from axialformer.plan.clocks import Reach
from axialformer.plan.context import Context, prepared_context
from axialformer.plan.inputs import Inputs
from axialformer.plan.links import Numbering
from axialformer.plan.readings import Reading, other_reading
from axialformer.stream.recall import recall_context
from axialformer.stream.state import StreamState
from axialformer.stream.step import Streamed, Streaming, streamed
from axialformer.sublayer import Rows, Scope, projected
from axialformer.windows import Window


class CrossAttention(Attention, Streaming):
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
        pair_dim: int | None = None,
        pair_norm: nn.Module | None = None,
        gate: nn.Module | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(dim, num_heads, window, rotary, dropout, backend)
        self.context_dim = dim if context_dim is None else context_dim
        check_sizes(context_dim=self.context_dim)
        self.q_proj = nn.Linear(dim, dim, bias=bias)
        self.kv_proj = nn.Linear(self.context_dim, 2 * dim, bias=bias)
        self.out_proj = nn.Linear(dim, dim, bias=bias)
        self._add_options(pair_dim, pair_norm, gate, bias)

    def forward(
        self,
        x: Tensor | Rows,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        times: Tensor | None = None,
        context_times: Tensor | None = None,
        pairs: Pairs | None = None,
        scope: Scope | None = None,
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
            pairs: Read only these items. Masks and the window still apply.
        """
        return self._call(
            x, Inputs(context, mask, None, times, context_mask, context_times, context_pairs=pairs), scope
        )

    def attention_weights(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        times: Tensor | None = None,
        context_times: Tensor | None = None,
        pairs: Pairs | None = None,
        scope: Scope | None = None,
    ) -> Tensor:
        """Return ``(batch, agents, heads, time, length)`` weights before dropout."""
        return self._weights(
            x, Inputs(context, mask, None, times, context_mask, context_times, context_pairs=pairs), scope
        )

    def step(
        self,
        x: Tensor,
        state: StreamState | None,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        times: Tensor | None = None,
        context_times: Tensor | None = None,
        pairs: Pairs | None = None,
    ) -> tuple[Tensor, StreamState]:
        """Continue a stream, as :meth:`AxialBlock.step` does."""
        inputs = Inputs(context, mask, None, times, context_mask, context_times, context_pairs=pairs)
        return self._step(CrossAttention, x, state, inputs, {"context_pairs": "pairs"})

    def _streamed(self, future: float = math.inf) -> list[Streamed]:
        return [streamed(self, self._reach(future))]

    def _inward(self) -> tuple[nn.Module, int]:
        return self.q_proj, 1

    def _prepare(self, plan: Plan, future: float) -> tuple[Context, Source, Tensor | None]:
        """Return the context, what the queries read, and how the keys are turned."""
        reach = self._reach(future)
        timeless = plan.inputs.context_times is None and self.window is not None and reach is None
        rotates = self.rotary is not None and not timeless
        key = (self.context_dim, rotates, *(reach or ()))
        context = plan.once(("context", *key), prepared_context, plan, self.context_dim, reach, rotates)
        key_rotation = None
        if rotates:
            key_rotation = plan.once(
                ("context turns", *key, *self._rotation_key()), self._key_rotation, plan, context
            )
        if plan.cache is None:
            reading = plan.once(("cross", *key), _reading, plan, context, reach)
            memory = None
        else:
            reading, memory = recall_context(plan, context, reach, rotates)
            rotates = memory.ledger.rotated
        return (
            context,
            Source(reading, self._frame_rotation(plan) if rotates else None, None, memory),
            key_rotation,
        )

    def _key_rotation(self, plan: Plan, context: Context) -> Tensor:
        assert context.times is not None
        rotation = self._rotation(plan, context.times, context.used, "context_times")
        return rotation.unsqueeze(2).expand(*context.features.shape[:3], -1).flatten(0, 2)

    def _source(self, rows: Rows) -> Source:
        context, source, rotation = self._prepare(rows.plan, rows.future)
        memory, features = source.memory, context.features.flatten(0, 2)
        # In training even no context is projected, so that every parameter gets a gradient.
        if (
            memory is not None
            and memory.items is not None
            and features.shape[0] == 0
            and not torch.is_grad_enabled()
        ):
            return source._replace(items=memory.items)
        items = projected(rows.plan, "context", self.kv_proj, features)
        if context.sound is not None:
            items = items.where(context.sound.flatten(0, 2), math.nan)
        items = self._heads(items, 2)
        if rotation is not None:
            key, value = items.split(1, 2)
            items = torch.cat((self._rotated(key, rotation), value), 2)
        return source._replace(items=items if memory is None else memory.add(items))


def _reading(plan: Plan, context: Context, reach: Reach | None) -> Reading:
    order = None if plan.inputs.context_pairs is None else context.order
    numbering = None if order is None else Numbering(order, order.new_full((1, 1), order.shape[1]))
    return other_reading(plan, context.keys, context.clock, reach, "context_pairs", numbering)
