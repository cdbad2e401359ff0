"""One ``step``: check that it continues the stream, run the forward pass with a cache, and gather a state."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from axialformer.plan.checks import check_sizes
from axialformer.plan.clocks import COARSE, Reach, extremes, frame_clock, too_coarse
from axialformer.plan.inputs import Inputs
from axialformer.plan.modes import is_blind, is_exporting
from axialformer.stream.cache import Cache
from axialformer.stream.fixed import EXACT, empty_memory, restored
from axialformer.stream.state import StreamState
from axialformer.sublayer import Scope

_RECENT = 32  # frames whose times are kept, to know the usual gap


class Streamed(NamedTuple):
    """A part that remembers: one of our layers with its window, or a module with a ``step`` of its own."""

    part: Any
    reach: Reach | None = None
    ours: bool = False

    def description(self) -> tuple[object, ...]:
        sizes = (self.part.dim, self.part.num_heads, *(self.reach or ())) if self.ours else ()
        return type(self.part).__name__, *sizes

    def scales(self) -> list[float]:
        rotary = self.part.rotary if self.ours else None
        return ([] if self.reach is None else self.reach.limits()) + (
            [] if rotary is None else [rotary.min_period]
        )


def streamed(layer: Any, reach: Reach | None) -> Streamed:
    future = math.inf if reach is None else reach.future
    if future > 0 and not (reach is None and hasattr(layer, "context_dim")):  # a context may be timeless
        ahead = "all of" if future == math.inf else f"{future} into"
        raise ValueError(
            f"cannot stream: {type(layer).__name__} with window={layer.window} reads {ahead} the future. "
            "Give it a window with future=0, such as CAUSAL"
        )
    return Streamed(layer, reach, True)


def steps_itself(part: nn.Module, kind: Any) -> bool:
    """Whether a part has a ``step`` of its own. If not, it must have the ``forward`` of ``kind``."""
    if hasattr(part, "step") and getattr(type(part), "step", None) is not kind.step:
        return True
    if type(part).forward is not kind.forward:
        raise TypeError(f"cannot stream: {type(part).__name__} has its own forward, but no step of its own")
    return False


class Streaming(nn.Module):
    """What everything with a ``step`` shares."""

    dim: Any

    def _streamed(self, future: float = math.inf) -> list[Streamed]:
        """The parts that remember, in the order that they run. ``future`` is as in ``Scope``."""
        raise NotImplementedError

    def empty_state(self, batch: int, agents: int, *, frames: int, context_length: int = 0) -> StreamState:
        """Return a first state that keeps its size, so that ``step`` can be compiled or exported.

        Args:
            batch: Number of clips.
            agents: Number of agent slots.
            frames: The most frames that ever fall in one window, both ends included.
            context_length: The most context items that are in a window or yet to come, at any one time.
        """
        check_sizes(batch=batch, agents=agents, frames=frames)
        if context_length != 0:
            check_sizes(context_length=context_length)
        parts, memories = self._streamed(), []
        weight = next(each for each in self.parameters() if each.is_floating_point())
        started = weight.new_zeros((batch, agents), dtype=torch.bool)
        for layer, reach, ours in parts:
            if not ours:
                raise TypeError(f"cannot make a state of fixed size: {type(layer).__name__} has its own step")
            crosses = hasattr(layer, "context_dim")
            shape = (batch, 1, context_length) if crosses else (batch, agents, frames)
            rotated = crosses and layer.rotary is not None and (reach is not None or layer.window is None)
            owed = ~started if reach is None else None
            memories.append(
                empty_memory(weight.new_empty(layer.dim), layer.num_heads, shape, not crosses, rotated, owed)
            )
        latest = weight.new_full((batch, _RECENT), extremes(torch.float64)[0], dtype=torch.float64)
        model, counted = (
            tuple(part.description() for part in parts),
            started.new_zeros((batch, 1), dtype=torch.int64),
        )
        return StreamState(
            tuple(memories),
            latest,
            counted,
            started,
            model,
            started.new_zeros(batch),
            counted.new_zeros(batch),
        )

    def _step(
        self, kind: Any, x: Tensor, state: StreamState | None, inputs: Inputs, names: dict[str, str]
    ) -> tuple[Tensor, StreamState]:
        """``kind`` is the class whose ``forward`` to run, and ``names`` are its keywords for some inputs."""
        if isinstance(inputs.context, StreamState) or isinstance(state, Tensor):
            raise TypeError("state must be the second argument: step(x, state, context)")
        inputs, parts = inputs.checked(x, self.dim), self._streamed()
        state = _continued(x, inputs, state, tuple(part.description() for part in parts))
        cache, latest = _opened(x, inputs, state, [scale for part in parts for scale in part.scales()])
        given = zip(Inputs._fields, inputs._replace(times=cache.times), strict=True)
        keywords = {names.get(name, name): value for name, value in given if value is not None}

        compiling = torch.compiler.is_compiling()
        # Hooks run, but not a graph from ``compile()``. A subclass's forward may take other arguments.
        subclassed = steps_itself(self, kind) and type(self).forward is not kind.forward
        forward = partial(kind.forward, self) if subclassed else self if compiling else self._call_impl
        records = torch.is_grad_enabled() and (
            self.training or any(each.requires_grad for each in (x, *inputs.tensors()))
        )
        # Outside inference mode, so that any state can be trained on.
        with (
            nullcontext() if compiling else torch.inference_mode(False),
            nullcontext() if is_exporting() else torch.set_grad_enabled(records),
        ):
            y = forward(x, **keywords, scope=Scope(cache))
        if len(cache.new) != len(parts):
            raise RuntimeError("cannot stream: a hook has skipped or repeated a temporal or cross layer")
        if cache.broken is not None:
            y = y.masked_fill(cache.broken[:, None, None, None], math.nan)
        time = x.shape[1]
        started = state._started | (time > 0 if inputs.mask is None else inputs.mask.any(1))
        frames = None if state._frames is None else state._frames + time
        kinds = None if state._kinds is None else torch.full_like(state._kinds, _kind(inputs))
        following = StreamState(tuple(cache.new), latest, frames, started, state._model, cache.broken, kinds)
        return y, following.detach() if records and not self.training else following


def _continued(
    x: Tensor, inputs: Inputs, state: StreamState | None, model: tuple[object, ...]
) -> StreamState:
    """Return the state, if this step can follow it, or else a first one, with no memories."""
    (batch, _, agents, _), now = x.shape, None if inputs.times is None else inputs.times.dtype
    if is_exporting() and (state is None or getattr(state, "_broken", None) is None):
        raise ValueError("step exports only with a state of fixed size: start from empty_state(...)")
    if state is None:
        latest = x.new_full((batch, 1), extremes(now or torch.int64)[0], dtype=now or torch.int64)
        started = x.new_zeros((batch, agents), dtype=torch.bool)
        return StreamState((), latest, None if now else torch.zeros_like(latest), started, model)
    if not isinstance(state, StreamState):
        raise TypeError(f"state must be None or what the last step returned, got {type(state).__name__}")
    if state._model != model:
        raise ValueError("state comes from a model with other layers, sizes or windows")
    if (batch, agents) != state._started.shape:
        raise ValueError(
            f"x must have batch={len(state._started)} and agents={state._started.shape[1]}, like the stream "
            f"so far, got batch={batch} and agents={agents}. Keep a slot for each agent, and mask empty "
            "ones. To change the clips, use state.select"
        )
    if state._latest.device != x.device:
        raise ValueError(f"state must be on {x.device}, like x, got {state._latest.device}: use state.to")
    before = None if state._frames is not None else state._latest.dtype
    if state._broken is None and now != before:
        raise ValueError(f"times must be {before}, like the stream so far, got {now}")
    return state


def _opened(x: Tensor, inputs: Inputs, state: StreamState, scales: list[float]) -> tuple[Cache, Tensor]:
    """Check the new frames' times, and return the step's cache with the most recent times."""
    fixed, time, times = state._broken is not None, x.shape[1], inputs.times
    if times is None:
        times = state._frames + torch.arange(time, device=x.device)  # type: ignore[operator]
    latest = restored(state._latest, times.dtype) if fixed else state._latest
    exists, before = None if inputs.mask is None else inputs.mask.any(2), latest.amax(1, keepdim=True)
    blind = fixed and (torch.compiler.is_compiling() or is_blind(x))
    clock = frame_clock(times, exists, [], blind).maximum(before)
    cache = Cache(
        state._memories or None, times, clock, before, state._started, inputs.times is None, state._broken
    )

    def refuse(wrong: Tensor, problem: str) -> None:
        wrong = wrong.expand_as(clock) if exists is None else wrong & exists

        def message(clip: int) -> str:
            return problem.format(
                clip=clip, last=before[clip].item(), got=times.expand_as(wrong)[clip][wrong[clip]][0].item()
            )

        cache.refuse(wrong, message)

    refuse(
        ~(times > before),
        "times must be later than the last step's {last} in clip {clip}, got {got}. "
        "If the clock restarted, use state.reset(clip={clip})",
    )
    # The first column keeps the clip's first time, for its span.
    latest, lowest = torch.cat((latest, clock), 1), extremes(clock.dtype)[0]
    first = latest.where(latest != lowest, latest.amax(1, keepdim=True)).amin(1, keepdim=True)
    if times.dtype == torch.float32 and time:
        coarse = too_coarse(latest.maximum(first), None, scales, True)
        refuse(coarse[:, -time:], "times is {got} in clip {clip}: " + COARSE)
    latest = torch.cat((first, latest[:, 1 - _RECENT :]), 1)
    if not fixed:
        return cache, latest
    if not times.is_floating_point():
        refuse(
            times.abs() > EXACT,
            "times must be within 2**53 for a state of fixed size, got {got}: subtract an origin",
        )
    if state._kinds is not None:
        changed = (state._kinds != 0) & (state._kinds != _kind(inputs))
        cache.refuse(
            changed, lambda clip: f"times must be given, or not, in the same dtype as before in clip {clip}"
        )
    return cache, latest.double()


def _kind(inputs: Inputs) -> int:
    return 1 + [None, torch.int64, torch.float32, torch.float64].index(
        None if inputs.times is None else inputs.times.dtype
    )
