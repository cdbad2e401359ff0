"""The interface that blocks and stacks share, and how they call a part that is hooked or not ours."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from axialformer.cross_attention import CrossAttention
from axialformer.pairs import Pairs
from axialformer.plan.call import Plan
from axialformer.plan.checks import returned
from axialformer.plan.inputs import Inputs
from axialformer.self_attention import TemporalAttention
from axialformer.stream.state import StreamState
from axialformer.stream.step import Streamed, Streaming, steps_itself
from axialformer.sublayer import Rows, Scope

# Inputs that only some parts read, with the reason to refuse one where there is no such part.
_OPTIONAL = {
    "context": "nothing here cross-attends: set context_dim, or a block's cross",
    "context_pairs": "nothing here cross-attends: set context_dim, or a block's cross",
    "pair_bias": "nothing here has spatial attention",
    "spatial_pairs": "nothing here has spatial attention",
    "temporal_pairs": "nothing here has temporal attention",
    "condition": "nothing here is conditioned: set condition_dim",
}


class Model(Streaming):
    def _run(self, rows: Rows) -> Tensor:
        raise NotImplementedError

    def _keywords(self) -> list[str]:
        """The inputs that some part reads."""
        raise NotImplementedError

    def _ours(self) -> list[nn.Module]:
        """Our blocks and layers in it."""
        raise NotImplementedError

    def _layers(self, kind: Any) -> list[Any]:
        """Our temporal or cross layers in it, however they are wrapped."""
        raise NotImplementedError

    def _limit(self, outer: float) -> float:
        """How far ahead its cross layers with no window may read: as far as any temporal layer in it."""
        if all(layer.window is not None for layer in self._layers(CrossAttention)):
            return math.inf
        windows = [layer.window for layer in self._layers(TemporalAttention)]
        return max([math.inf if window is None else window.future for window in windows] or [outer])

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
        condition: Tensor | None = None,
        temporal_pairs: Pairs | None = None,
        spatial_pairs: Pairs | None = None,
        context_pairs: Pairs | None = None,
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
            condition: 4-D, broadcasts to ``(batch, time, agents, condition_dim)``.
            temporal_pairs: The only frames that temporal attention reads.
            spatial_pairs: The only agents that spatial attention reads.
            context_pairs: The only items that cross-attention reads.
        """
        if isinstance(x, Rows):
            return self._run(x)
        pairs = temporal_pairs, spatial_pairs, context_pairs
        inputs = Inputs(
            context, mask, key_mask, times, context_mask, context_times, pair_bias, condition, *pairs
        )
        inputs, read = inputs.checked(x, self.dim), self._keywords()
        for name, reason in _OPTIONAL.items():
            if getattr(inputs, name) is not None and name not in read:
                raise ValueError(f"{name} was given, but {reason}")
        cache, future = (None, math.inf) if scope is None else scope.opened()
        plan = Plan(x, inputs, self._ours(), cache)
        copied = plan.packing.slots is not None and not torch.is_grad_enabled()
        return plan.packing.unpack(
            plan.narrowed(self._run(Rows(plan.packing.pack(x), plan, future=future, spent=copied)))
        )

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
        condition: Tensor | None = None,
        temporal_pairs: Pairs | None = None,
        spatial_pairs: Pairs | None = None,
        context_pairs: Pairs | None = None,
    ) -> tuple[Tensor, StreamState]:
        """Continue a stream, and return what one causal pass gives for the new frames, with the next state.

        The arguments are those of :meth:`forward`, but they hold only what is new. A pair's ``time`` is a
        frame of ``x``, while its ``other`` counts frames or context items from the start of the clip.
        In train mode, gradients flow back through the state. In eval mode they reach this step alone, and
        only if one of its inputs needs them.

        Args:
            state: What the last step returned, or None to start.
        """
        pairs = temporal_pairs, spatial_pairs, context_pairs
        inputs = Inputs(
            context, mask, key_mask, times, context_mask, context_times, pair_bias, condition, *pairs
        )
        return self._step(Model, x, state, inputs, {})


def layers_in(part: Any, kind: Any) -> list[Any]:
    if part is None or isinstance(part, kind):
        return [] if part is None else [part]
    return (
        part._layers(kind)
        if isinstance(part, Model)
        else [each for each in part.modules() if isinstance(each, kind)]
    )


def streamed_in(part: Any, kind: Any, future: float) -> list[Streamed]:
    return [Streamed(part)] if steps_itself(part, kind) else part._streamed(future)


def on_grid(part: Any, kind: Any, names: Iterable[str], plan: Plan, future: float, tokens: Tensor) -> Tensor:
    """Call a hooked or foreign part as a user would: on the grid, with 0 at absent tokens."""
    cache, grid = plan.cache if hasattr(kind, "step") else None, plan.packing.unpack(plan.narrowed(tokens))
    keywords: dict[str, Any] = {}
    for name in names:
        if getattr(plan.inputs, name) is not None:
            keywords["pairs" if name.endswith("_pairs") and kind is not Model else name] = getattr(
                plan.inputs, name
            )
    context = (keywords.pop("context"),) if "context" in keywords else (None,) * (kind is CrossAttention)
    limited = future != math.inf and _needs_limit(part)
    scope, steps = (
        Scope(cache, future, [] if limited else None),
        cache is not None and steps_itself(part, kind),
    )
    if cache is not None and steps:
        if cache.counts_frames:
            keywords.pop("times", None)
        result, state = part.step(grid, cache.next(), *context, **keywords)
        if not isinstance(state, StreamState):
            raise TypeError(
                f"{type(part).__name__}.step must return a StreamState, got {type(state).__name__}"
            )
        cache.new.append(state)
    else:
        if (cache is not None or limited) and type(part).forward is kind.forward:
            keywords["scope"] = scope
        # A step runs hooks, but not a graph from ``compile()``.
        call = part if plan.cache is None or torch.compiler.is_compiling() else part._call_impl
        result = call(grid, *context, **keywords)
    if limited and not scope.heeded:
        raise ValueError(
            f"a CrossAttention with no window, in {type(part).__name__}, has not been told the model's "
            f"limit on the future. Give it window=Window(future={future}) for events, or Window() for a map"
        )
    if isinstance(result, Tensor) and result.dim() == 4:  # an axis of size 1 broadcasts
        result = result.expand(
            [whole if size == 1 else size for size, whole in zip(result.shape, grid.shape, strict=True)]
        )
    return plan.packing.pack(returned(part, result, grid, whole=True))


def _needs_limit(module: nn.Module) -> bool:
    """Whether it holds a cross layer with no window, to which no block or stack within it gives a limit."""
    if isinstance(module, CrossAttention):
        return module.window is None
    if isinstance(module, Model) and module._layers(TemporalAttention):
        return False
    return any(_needs_limit(child) for child in module.children())
