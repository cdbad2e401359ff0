"""Norms and residuals around the attention layers: the block, and a stack of them."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from axialformer.attention import Attention
from axialformer.cross_attention import CrossAttention
from axialformer.encodings import RotaryTime
from axialformer.plain import is_plain
from axialformer.plan.call import Plan
from axialformer.plan.checks import check_dropout, check_optional, check_sizes
from axialformer.plan.clocks import Reach
from axialformer.plan.inputs import Inputs
from axialformer.recompute import recomputed
from axialformer.self_attention import SpatialAttention, TemporalAttention
from axialformer.stream.state import StreamState
from axialformer.stream.step import check_streams, step
from axialformer.sublayer import Residual, Rows, Scope, feed_forward, normed
from axialformer.windows import Window

# Each attention part of a block, in order: our class for it, and the keywords of its forward.
_ATTENTION_PARTS: dict[str, tuple[type[Attention], tuple[str, ...]]] = {
    "temporal": (TemporalAttention, ("mask", "key_mask", "times")),
    "spatial": (SpatialAttention, ("mask", "key_mask", "pair_bias")),
    "cross": (CrossAttention, ("context", "mask", "context_mask", "times", "context_times")),
}
_PLACES = 8  # in a block, for dropout: each part's weights, and its output


class _Model(nn.Module):
    """The interface that the block and the stack share."""

    dim: int

    def _blocks(self) -> Sequence["AxialBlock"]:
        raise NotImplementedError

    def _run(self, rows: Rows) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        x: Tensor | Rows,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        times: Tensor | None = None,
        context_mask: Tensor | None = None,
        context_times: Tensor | None = None,
        pair_bias: Tensor | None = None,
        scope: Scope | None = None,
    ) -> Tensor:
        """Return a tensor like ``x``, with 0 at absent tokens.

        Args:
            x: ``(batch, time, agents, dim)``.
            context: ``(batch, length, context_dim)``, or ``(batch, length, agents, context_dim)``.
            mask: ``(batch, time, agents)``, bool. True: the token exists.
            key_mask: ``(batch, time, agents)``, bool. True: the token may be read.
            times: ``(batch, time)`` or ``(time,)``. By default, a frame's time is its index.
            context_mask: ``(batch, length)`` or ``(batch, length, agents)``, bool. True: it may be read.
            context_times: ``(batch, length)``, on the same clock, in any order.
            pair_bias: 5-D, broadcasts to ``(batch, time, heads, agents, agents)``.
        """
        if isinstance(x, Rows):
            return self._run(x)
        inputs = Inputs(context, mask, key_mask, times, context_mask, context_times, pair_bias)
        plan = self._plan(x, inputs.checked(x, self.dim), scope)
        return plan.packing.unpack(self._run(Rows(plan.packing.pack(x), plan, spent=plan.packing.slots is not None and not torch.is_grad_enabled())))

    def step(
        self,
        x: Tensor,
        state: StreamState | None,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        times: Tensor | None = None,
        context_mask: Tensor | None = None,
        context_times: Tensor | None = None,
        pair_bias: Tensor | None = None,
    ) -> tuple[Tensor, StreamState]:
        """Continue a stream, and return what one causal pass gives for the new frames, with the next state.

        The arguments are those of :meth:`forward`, but ``x`` and ``context`` hold only what is new.
        In train mode, gradients flow back through the state. In eval mode they reach this step alone, and
        only if one of its inputs needs them.

        Args:
            state: What the last step returned, or None to start.
        """
        if isinstance(context, StreamState) or isinstance(state, Tensor):
            raise TypeError("state must be the second argument: step(x, state, context)")
        inputs = Inputs(context, mask, key_mask, times, context_mask, context_times, pair_bias)
        layers = [layer for block in self._blocks() for layer in block._streamed(block is self)]
        # A subclass's forward may take other arguments, and then has a step of its own around this one.
        forward = self._call_impl if type(self).forward is _Model.forward else partial(_Model.forward, self)
        return step(forward, layers, self.training, x, state, inputs.checked(x, self.dim))

    def _plan(self, x: Tensor, inputs: Inputs, scope: Scope | None) -> Plan:
        blocks = self._blocks()
        parts = [(name, part) for block in blocks for name, part in block._attention_parts()]
        names = {name for name, _ in parts}
        if inputs.context is not None and "cross" not in names:
            raise ValueError(
                "context was given, but nothing here cross-attends: set context_dim, or a block's cross"
            )
        if inputs.pair_bias is not None and "spatial" not in names:
            raise ValueError("pair_bias was given, but nothing here has spatial attention")
        ours = [*blocks, *(part for _, part in parts if isinstance(part, Attention))]
        return Plan(x, inputs, ours, None if scope is None else scope.cache)


def _on_grid(module: nn.Module, names: Iterable[str], plan: Plan, scope: Scope, tokens: Tensor) -> Tensor:
    """Call a hooked or foreign module as a user would: on the grid, with 0 at absent tokens."""
    given = plan.inputs._asdict()
    keywords: dict[str, Any] = {name: given[name] for name in names if given[name] is not None}
    context = (keywords.pop("context", None),) if "context" in names else ()
    if scope.cache is not None or scope.future != math.inf:
        keywords["scope"] = scope
    call = module if plan.cache is None else module._call_impl  # a step runs hooks, but no compiled graph
    return plan.packing.pack(call(plan.packing.unpack(tokens), *context, **keywords))


class AxialBlock(_Model):
    """Temporal, spatial and cross attention and a feed-forward, in that order, each with a norm and residual.

    A part that is left out is skipped. Your own module can stand in for any part, if it takes the same
    arguments as ours.

    Args:
        dim: Size of a token.
        temporal: A :class:`TemporalAttention`.
        spatial: A :class:`SpatialAttention`.
        cross: A :class:`CrossAttention`.
        feed_forward: A module from ``(..., dim)`` to ``(..., dim)`` that treats each token alone.
        norm_first: Normalise before each part. If False, after each residual sum.
        dropout: Share of each part's output dropped in training.

    Example:
        >>> block = AxialBlock(32, temporal=TemporalAttention(32, 4), spatial=SpatialAttention(32, 4))
        >>> block(torch.randn(2, 50, 23, 32)).shape
        torch.Size([2, 50, 23, 32])
    """

    temporal: nn.Module | None
    spatial: nn.Module | None
    cross: nn.Module | None
    feed_forward: nn.Module | None
    feed_forward_norm: nn.Module

    def __init__(
        self,
        dim: int,
        *,
        temporal: nn.Module | None = None,
        spatial: nn.Module | None = None,
        cross: nn.Module | None = None,
        feed_forward: nn.Module | None = None,
        norm_first: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_sizes(dim=dim)
        check_dropout(dropout)
        self.dim = dim
        self.norm_first = norm_first
        self.dropout = dropout
        parts = {"temporal": temporal, "spatial": spatial, "cross": cross, "feed_forward": feed_forward}
        for name, part in parts.items():
            check_optional(name, part, nn.Module)
            for role, (kind, _) in _ATTENTION_PARTS.items():
                if isinstance(part, kind) and role != name:
                    raise TypeError(f"{name} got a {kind.__name__}, which belongs in {role}")
                if isinstance(part, kind) and part.dim != dim:
                    raise ValueError(f"{name} must have dim={dim}, like the block, got {part.dim}")
            setattr(self, f"{name}_norm", None if part is None else nn.LayerNorm(dim))
            setattr(self, name, part)

    def _run(self, rows: Rows) -> Tensor:
        tokens, plan, spent = rows.tokens, rows.plan, rows.spent
        for number, name in enumerate((*_ATTENTION_PARTS, "feed_forward")):
            part = getattr(self, name)
            if part is None:
                continue
            norm, place = getattr(self, f"{name}_norm"), rows.place + 2 * number
            residual = Residual(norm if self.norm_first else None, plan.dropout(self, place + 1))
            inner = Rows(tokens, plan, place, residual, self._future() if name == "cross" else math.inf, spent)
            if name == "feed_forward":
                tokens = feed_forward(part, inner)
            elif is_plain(part, _ATTENTION_PARTS[name][0]):
                tokens = part(inner)
            else:
                scope = Scope(None if name == "spatial" else plan.cache, inner.future)
                tokens = inner.through(partial(_on_grid, part, _ATTENTION_PARTS[name][1], plan, scope))
            if not self.norm_first:
                tokens = normed(plan, norm, tokens, spent=True)
            spent = self.norm_first or is_plain(norm, nn.LayerNorm)
        return tokens

    def _blocks(self) -> Sequence["AxialBlock"]:
        return (self,)

    def _attention_parts(self) -> list[tuple[str, Any]]:
        parts = [(name, getattr(self, name)) for name in _ATTENTION_PARTS]
        return [(name, part) for name, part in parts if part is not None]

    def _future(self) -> float:
        """The temporal part's limit on the future, if the cross part has no window of its own to set one."""
        temporal, cross = self.temporal, self.cross
        if temporal is None or cross is None:
            return math.inf
        unlimited = [layer for layer in _layers(cross, CrossAttention) if layer.window is None]
        windows = [layer.window for layer in _layers(temporal, TemporalAttention)] if unlimited else []
        future = max([math.inf if window is None else window.future for window in windows] or [math.inf])
        if future != math.inf and type(cross).forward is not CrossAttention.forward:
            raise ValueError(
                f"cross is a {type(cross).__name__} whose CrossAttention has no window, in a block that limits the "
                f"future. Give it window=Window(future={future}) for events, or window=Window() for a map"
            )
        return future

    def _streamed(self, outermost: bool) -> list[tuple[Attention, Reach | None]]:
        """The layers that remember, with their windows."""
        parts = [(name, part) for name, part in self._attention_parts() if name != "spatial"]
        owners = [(part, _ATTENTION_PARTS[name][0]) for name, part in parts] + [(self, AxialBlock)] * (
            not outermost
        )
        for part, kind in owners:
            if type(part).forward is not kind.forward:
                raise TypeError(
                    f"cannot stream: {type(part).__name__} has its own forward, which step cannot follow"
                )
        layers = [
            (part, part._reach(self._future() if name == "cross" else math.inf)) for name, part in parts
        ]
        for part, reach in layers:
            check_streams(part, reach, isinstance(part, CrossAttention))
        return layers


def _layers(part: nn.Module, kind: type[Attention]) -> list[Attention]:
    """The part itself if it is of this kind, and else those within it."""
    return [part] if isinstance(part, kind) else [each for each in part.modules() if isinstance(each, kind)]


class AxialTransformer(_Model):
    """A stack of :class:`AxialBlock`, each with a GELU feed-forward. With ``norm_first``, a norm ends it.

    Args:
        dim: Size of a token.
        num_heads: Number of heads, which must divide ``dim``.
        depth: Number of blocks.
        ff_dim: Hidden size of the feed-forward. By default, ``4 * dim``.
        context_dim: Size of a context item. Without it there is no cross-attention.
        window: Which frames a frame reads. By default, all.
        context_window: Which context a frame reads. By default, ``Window(future=window.future)``, so that a
            causal model does not see later events. For a context with no times, pass ``Window()``.
        rotary: Rotates queries and keys by their times, in temporal and cross attention.
        dropout: Share of attention weights, and of each part's output, dropped in training.
        norm_first: Normalise before each part. If False, after each residual sum.
        checkpoint: Keep only each block's input for backward, and compute the rest again.
        backend: As in :class:`TemporalAttention`.

    Example:
        >>> model = AxialTransformer(32, 4, 2, window=Window(past=2.0, future=0)).eval()
        >>> y, state = model.step(torch.randn(1, 1, 23, 32), None, times=torch.tensor([0.0]))
        >>> y, state = model.step(torch.randn(1, 1, 23, 32), state, times=torch.tensor([0.04]))
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        depth: int,
        *,
        ff_dim: int | None = None,
        context_dim: int | None = None,
        window: Window | None = None,
        context_window: Window | None = None,
        rotary: RotaryTime | None = None,
        dropout: float = 0.0,
        norm_first: bool = True,
        checkpoint: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, depth=depth)
        hidden = 4 * dim if ff_dim is None else ff_dim
        check_sizes(ff_dim=hidden)
        check_optional("window", window, Window)
        check_optional("context_window", context_window, Window)
        if context_window is not None and context_dim is None:
            raise ValueError("context_window needs context_dim: without it there is no cross-attention")
        if context_window is None and window is not None:
            context_window = Window(future=window.future)

        def block() -> AxialBlock:
            temporal = TemporalAttention(
                dim, num_heads, window=window, rotary=rotary, dropout=dropout, backend=backend
            )
            spatial = SpatialAttention(dim, num_heads, dropout=dropout, backend=backend)
            cross = None
            if context_dim is not None:
                cross = CrossAttention(
                    dim,
                    num_heads,
                    context_dim=context_dim,
                    window=context_window,
                    rotary=rotary,
                    dropout=dropout,
                    backend=backend,
                )
            return AxialBlock(
                dim,
                temporal=temporal,
                spatial=spatial,
                cross=cross,
                feed_forward=nn.Sequential(nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, dim)),
                norm_first=norm_first,
                dropout=dropout,
            )

        self.dim = dim
        self.checkpoint = checkpoint
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.norm = nn.LayerNorm(dim) if norm_first else nn.Identity()

    def _run(self, rows: Rows) -> Tensor:
        tokens, plan, spent = rows.tokens, rows.plan, rows.spent
        for number, block in enumerate(self._blocks()):
            given = tokens
            run = partial(_through_block, block, plan, number * _PLACES, spent)
            if self.checkpoint and plan.cache is None and torch.is_grad_enabled():
                _prepare(block, plan)
                tokens = recomputed(block, run, tokens, plan)
            else:
                tokens = run(tokens)
            spent = not torch.is_grad_enabled() and is_plain(block, AxialBlock) and block.norm_first and tokens is not given
        return normed(plan, self.norm, tokens, spent)

    def _blocks(self) -> Sequence[AxialBlock]:
        return list(self.blocks)  # type: ignore[arg-type]


def _through_block(block: AxialBlock, plan: Plan, place: int, spent: bool, tokens: Tensor) -> Tensor:
    if is_plain(block, AxialBlock):
        return block(Rows(tokens, plan, place, spent=spent))
    names = ["mask", *(each for name, _ in block._attention_parts() for each in _ATTENTION_PARTS[name][1])]
    return _on_grid(block, names, plan, Scope(plan.cache), tokens)


def _prepare(block: AxialBlock, plan: Plan) -> None:
    """Fill in the plan beforehand, so that a block does the same work both times that it runs."""
    if is_plain(block, AxialBlock):
        for name, part in block._attention_parts():
            if is_plain(part, _ATTENTION_PARTS[name][0]):
                part._prepare(plan, block._future() if name == "cross" else math.inf)
