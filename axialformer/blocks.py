"""Norms and residuals around the attention layers: the block, and stacks of blocks."""

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from axialformer.attention import Attention
from axialformer.converting import feed_forward_of
from axialformer.cross_attention import CrossAttention
from axialformer.encodings import RotaryTime
from axialformer.model import Model, layers_in, on_grid, streamed_in
from axialformer.plain import is_plain
from axialformer.plan.call import Plan
from axialformer.plan.checks import check_dropout, check_optional, check_sizes
from axialformer.plan.condition import Condition, prepared_condition
from axialformer.plan.inputs import Inputs
from axialformer.recompute import recomputed
from axialformer.self_attention import SpatialAttention, TemporalAttention
from axialformer.stream.step import Streamed
from axialformer.sublayer import Residual, Rows, check_like_weights, feed_forward, normed
from axialformer.windows import Window

# Each attention part of a block, in order: our class for it, and the inputs that it reads.
_ATTENTION_PARTS: dict[str, tuple[type[Attention], tuple[str, ...]]] = {
    "temporal": (TemporalAttention, ("mask", "key_mask", "times", "temporal_pairs")),
    "spatial": (SpatialAttention, ("mask", "key_mask", "pair_bias", "spatial_pairs")),
    "cross": (CrossAttention, ("context", "mask", "context_mask", "times", "context_times", "context_pairs")),
}
_PLACES = 8  # in a block, for dropout: each part's weights, and its output


class AxialBlock(Model):
    """Temporal, spatial and cross attention and a feed-forward, in that order, each with a norm and residual.

    A part that is left out is skipped. Your own module can stand in for any part, if it takes the same
    arguments as ours.

    Args:
        dim: Size of a token.
        temporal: A :class:`TemporalAttention`.
        spatial: A :class:`SpatialAttention`.
        cross: A :class:`CrossAttention`.
        feed_forward: A module from ``(count, dim)`` to ``(count, dim)`` that treats each token alone.
        norm_first: Normalise before each part. If False, after each residual sum.
        dropout: Share of each part's output dropped in training.
        norm: Makes a norm from ``dim``.
        condition_dim: Size of a condition, which shifts and scales each norm and gates each residual
            (adaLN-Zero). With ``norm_first``, a new conditioned block is the identity.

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
    condition_dim: int | None = None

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
        norm: Callable[[int], nn.Module] = nn.LayerNorm,
        condition_dim: int | None = None,
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, **{} if condition_dim is None else {"condition_dim": condition_dim})
        if isinstance(norm, nn.Module) or not callable(norm):
            raise TypeError(f"norm must make a norm from dim, as nn.RMSNorm does, got {norm!r}")
        self.condition_dim = condition_dim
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
            setattr(self, f"{name}_norm", None if part is None else norm(dim))
            setattr(self, name, part)
            if part is not None and condition_dim is not None:
                projection = nn.Linear(condition_dim, 3 * dim)
                for weight in projection.parameters():
                    nn.init.zeros_(weight)
                setattr(self, f"{name}_condition", projection)

    @classmethod
    def from_torch(
        cls,
        layer: nn.TransformerEncoderLayer | nn.TransformerDecoderLayer,
        *,
        axis: str = "time",
        context_window: Window | None = None,
        backend: str = "auto",
        **options: Any,
    ) -> Self:
        """Copy the weights, settings, dtype, device and mode of one of torch's Transformer layers.

        Args:
            layer: The layer to copy. A decoder layer's memory becomes the context.
            axis: What its self-attention runs over: ``"time"`` or ``"agents"``.
            context_window: The window of a decoder layer's cross-attention.
            backend: As in :class:`TemporalAttention`.
            **options: Other arguments for the self-attention, such as ``window=CAUSAL``.
        """
        if not isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            raise TypeError(
                f"layer must be a TransformerEncoderLayer or TransformerDecoderLayer, "
                f"got {type(layer).__name__}"
            )
        if axis not in ("time", "agents"):
            raise ValueError(f'axis must be "time" or "agents", got {axis!r}')
        name = "temporal" if axis == "time" else "spatial"
        parts: dict[str, Any] = {
            name: _ATTENTION_PARTS[name][0].from_torch(layer.self_attn, backend=backend, **options)
        }
        if isinstance(layer, nn.TransformerDecoderLayer):
            parts["cross"] = CrossAttention.from_torch(
                layer.multihead_attn, window=context_window, backend=backend
            )
        elif context_window is not None:
            raise ValueError("context_window needs a decoder layer: an encoder layer has no cross-attention")
        parts["feed_forward"] = feed_forward_of(layer)
        block = cls(layer.self_attn.embed_dim, **parts, norm_first=layer.norm_first, dropout=layer.dropout1.p)
        for number, name in enumerate(parts, 1):
            setattr(block, f"{name}_norm", copy.deepcopy(getattr(layer, f"norm{number}")))
        return block.train(layer.training)

    def _run(self, rows: Rows) -> Tensor:
        tokens, plan, spent = rows.tokens, rows.plan, rows.spent
        for number, name in enumerate((*_ATTENTION_PARTS, "feed_forward")):
            part = getattr(self, name)
            if part is None:
                continue
            norm, place = getattr(self, f"{name}_norm"), rows.place + 2 * number
            residual = Residual(
                norm if self.norm_first else None, plan.dropout(self, place + 1), self._terms(plan, name)
            )
            inner = Rows(
                tokens,
                plan,
                place,
                residual,
                self._limit(rows.future) if name == "cross" else math.inf,
                spent,
            )
            if name == "feed_forward":
                tokens = feed_forward(part, inner)
            elif is_plain(part, _ATTENTION_PARTS[name][0]):
                tokens = part(inner)
            else:
                tokens = inner.through(partial(on_grid, part, *_ATTENTION_PARTS[name], plan, inner.future))
            if not self.norm_first:
                tokens = residual.conditioned(normed(plan, norm, tokens, spent=True))
            spent = self.norm_first or is_plain(norm, nn.LayerNorm)
        return tokens

    def _terms(self, plan: Plan, name: str) -> tuple[Tensor, ...] | None:
        """Each row's shift, scale and gate for a part."""
        condition = self._condition(plan)
        if condition is None:
            return None
        projection = getattr(self, f"{name}_condition")
        check_like_weights("condition", condition.rows, projection)
        return tuple(condition.spread(each) for each in projection(condition.rows).split(self.dim, 1))

    def _condition(self, plan: Plan) -> Condition | None:
        size = self.condition_dim
        return None if size is None else plan.once(("condition", size), prepared_condition, plan, size)

    def _prepare(self, plan: Plan, future: float) -> None:
        """Fill in the plan beforehand, so that a checkpointed block does the same work both times."""
        self._condition(plan)
        for name, part in self._attention_parts():
            if is_plain(part, _ATTENTION_PARTS[name][0]):
                part._prepare(plan, self._limit(future) if name == "cross" else math.inf)

    def _attention_parts(self) -> list[tuple[str, Any]]:
        parts = [(name, getattr(self, name)) for name in _ATTENTION_PARTS]
        return [(name, part) for name, part in parts if part is not None]

    def _keywords(self) -> list[str]:
        names = [each for name, _ in self._attention_parts() for each in _ATTENTION_PARTS[name][1]]
        return ["mask", *names] + ["condition"] * (self.condition_dim is not None)

    def _ours(self) -> list[nn.Module]:
        return [self, *(part for _, part in self._attention_parts() if isinstance(part, Attention))]

    def _layers(self, kind: Any) -> list[Any]:
        return layers_in(self.cross if kind is CrossAttention else self.temporal, kind)

    def _streamed(self, future: float = math.inf) -> list[Streamed]:
        parts = (self.temporal, TemporalAttention), (self.cross, CrossAttention)
        limit = self._limit(future)
        return [each for part, kind in parts if part is not None for each in streamed_in(part, kind, limit)]


class AxialStack(Model):
    """Your own blocks in any order, on tokens that are packed once for all of them.

    Args:
        blocks: Each is an :class:`AxialBlock`, or a module that takes the same arguments.
        norm: A module that ends the stack, from ``(count, dim)`` to ``(count, dim)``.
        checkpoint: Keep only each block's input for backward, and compute the rest again.

    Example:
        >>> over_time = AxialBlock(32, temporal=TemporalAttention(32, 4), feed_forward=nn.Linear(32, 32))
        >>> across = AxialBlock(32, spatial=SpatialAttention(32, 4), feed_forward=nn.Linear(32, 32))
        >>> AxialStack([across, over_time], norm=nn.RMSNorm(32))(torch.randn(2, 50, 23, 32)).shape
        torch.Size([2, 50, 23, 32])
    """

    blocks: Any

    def __init__(
        self, blocks: Iterable[nn.Module], *, norm: nn.Module | None = None, checkpoint: bool = False
    ) -> None:
        super().__init__()
        check_optional("norm", norm, nn.Module)
        self.blocks = nn.ModuleList(blocks)
        for block in self.blocks:
            if isinstance(block, Attention):
                raise TypeError(
                    f"blocks got a {type(block).__name__}, which has no residual: put it in an AxialBlock"
                )
        dims = sorted({block.dim for block in self.blocks if isinstance(block, Model)} - {None})
        if len(dims) > 1:
            raise ValueError(f"blocks must all have one dim, got {dims}")
        self.dim = dims[0] if dims else None
        self.checkpoint = checkpoint
        self.norm = nn.Identity() if norm is None else norm

    def _run(self, rows: Rows) -> Tensor:
        tokens, plan, spent = rows.tokens, rows.plan, rows.spent
        future = self._limit(rows.future)
        for number, block in enumerate(self.blocks):
            plain, given = is_plain(block, AxialBlock), tokens
            if plain:
                run = partial(_through, block, plan, number * _PLACES, future, spent)
            else:
                run = partial(on_grid, block, Model, _keywords(block), plan, future)
            if self.checkpoint and plan.cache is None and torch.is_grad_enabled():
                if plain:
                    block._prepare(plan, future)
                tokens = recomputed(block, run, tokens, plan)
            else:
                tokens = run(tokens)
            spent = plain and block.norm_first and not torch.is_grad_enabled() and tokens is not given
        return normed(plan, self.norm, tokens, spent)

    def _keywords(self) -> list[str]:
        return ["mask", *(name for block in self.blocks for name in _keywords(block))]

    def _ours(self) -> list[nn.Module]:
        return [part for block in self.blocks if isinstance(block, Model) for part in block._ours()]

    def _layers(self, kind: Any) -> list[Any]:
        return [layer for block in self.blocks for layer in layers_in(block, kind)]

    def _streamed(self, future: float = math.inf) -> list[Streamed]:
        limit = self._limit(future)
        return [part for block in self.blocks for part in streamed_in(block, Model, limit)]


def _through(block: nn.Module, plan: Plan, place: int, future: float, spent: bool, tokens: Tensor) -> Tensor:
    return block(Rows(tokens, plan, place, future=future, spent=spent))


def _keywords(block: Any) -> list[str]:
    """A block that is not ours, nor a wrapper that passes attributes on, gets every input that was given."""
    return block._keywords() if hasattr(block, "_keywords") else list(Inputs._fields)


class AxialTransformer(AxialStack):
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
        norm: As in :class:`AxialBlock`.
        condition_dim: As in :class:`AxialBlock`.
        pair_dim: Size of a pair's features, in every attention layer.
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
        norm: Callable[[int], nn.Module] = nn.LayerNorm,
        condition_dim: int | None = None,
        pair_dim: int | None = None,
        backend: str = "auto",
    ) -> None:
        check_sizes(dim=dim, depth=depth)
        hidden = 4 * dim if ff_dim is None else ff_dim
        check_sizes(ff_dim=hidden)
        check_optional("window", window, Window)
        check_optional("context_window", context_window, Window)
        if context_window is not None and context_dim is None:
            raise ValueError("context_window needs context_dim: without it there is no cross-attention")
        if context_window is None and window is not None:
            context_window = Window(future=window.future)

        shared: dict[str, Any] = {"dropout": dropout, "pair_dim": pair_dim, "backend": backend}

        def block() -> AxialBlock:
            temporal = TemporalAttention(dim, num_heads, window=window, rotary=rotary, **shared)
            spatial, cross = SpatialAttention(dim, num_heads, **shared), None
            if context_dim is not None:
                cross = CrossAttention(
                    dim, num_heads, context_dim=context_dim, window=context_window, rotary=rotary, **shared
                )
            return AxialBlock(
                dim,
                temporal=temporal,
                spatial=spatial,
                cross=cross,
                feed_forward=nn.Sequential(nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, dim)),
                norm_first=norm_first,
                dropout=dropout,
                norm=norm,
                condition_dim=condition_dim,
            )

        super().__init__(
            [block() for _ in range(depth)], norm=norm(dim) if norm_first else None, checkpoint=checkpoint
        )
