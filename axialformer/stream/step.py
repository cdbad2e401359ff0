"""One ``step``: check that it continues the stream, run the forward pass with a cache, and gather a state."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from axialformer.plan.clocks import Reach, extremes, frame_clock, refuse, too_coarse
from axialformer.plan.inputs import Inputs
from axialformer.stream.cache import Cache
from axialformer.stream.state import StreamState
from axialformer.sublayer import Scope

if TYPE_CHECKING:
    from axialformer.attention import Attention

_RECENT = 32  # frames whose times are kept, to know the usual gap


def step(
    forward: Callable[..., Tensor],
    layers: Sequence[tuple["Attention", Reach | None]],
    training: bool,
    x: Tensor,
    state: StreamState | None,
    inputs: Inputs,
) -> tuple[Tensor, StreamState]:
    """``layers`` are the temporal and cross layers that ``forward`` runs, in order. ``inputs`` are checked."""
    model = tuple((type(layer).__name__, layer.dim, layer.num_heads, reach) for layer, reach in layers)
    batch, time, agents, _ = x.shape
    if state is None:
        dtype = torch.int64 if inputs.times is None else inputs.times.dtype
        latest = x.new_full((batch, 1), extremes(dtype)[0], dtype=dtype)
        frames = torch.zeros_like(latest) if inputs.times is None else None
        started = x.new_zeros((batch, agents), dtype=torch.bool)
    else:
        _check_continues(x, inputs.times, state, model)
        latest, frames, started = state._latest, state._frames, state._started
    times = inputs.times if frames is None else frames + torch.arange(time, device=x.device)
    assert times is not None
    exists, before = None if inputs.mask is None else inputs.mask.any(2), latest[:, -1:]
    clock = frame_clock(times, exists, []).maximum(before)
    _check_advances(times, exists, before)
    latest = torch.cat((latest[:, -_RECENT:], clock), 1)
    if times.dtype == torch.float32 and time:
        scales = {scale for layer, reach in layers for scale in _scales(layer, reach)}
        real = latest != extremes(latest.dtype)[0]
        refuse("times", times, too_coarse(latest, real, list(scales), 1e-30)[:, -time:], exists)

    cache = Cache(None if state is None else state._memories, times, clock, before, started, frames)
    keywords = {
        name: value for name, value in inputs._replace(times=times)._asdict().items() if value is not None
    }
    wanted = training or any(each.requires_grad for each in (x, *keywords.values()))
    records = wanted and torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(records):  # so that any state can be trained on
        y = forward(x, **keywords, scope=Scope(cache))
    if len(cache.new) != len(layers):
        raise RuntimeError("cannot stream: a hook has skipped or repeated a temporal or cross layer")
    started = started | (time > 0 if inputs.mask is None else inputs.mask.any(1))
    following = StreamState(
        tuple(cache.new), latest, None if frames is None else frames + time, started, model
    )
    return y, following.detach() if records and not training else following


def check_streams(layer: "Attention", reach: Reach | None, may_be_timeless: bool) -> None:
    future = math.inf if reach is None else reach.future
    if future > 0 and not (reach is None and may_be_timeless):
        ahead = "all of" if future == math.inf else f"{future} into"
        raise ValueError(
            f"cannot stream: {type(layer).__name__} with window={layer.window} reads {ahead} the future. "
            "Give it a window with future=0, such as CAUSAL"
        )


def _scales(layer: "Attention", reach: Reach | None) -> list[float]:
    return ([] if reach is None else reach.limits()) + (
        [] if layer.rotary is None else [layer.rotary.min_period]
    )


def _check_continues(x: Tensor, times: Tensor | None, state: StreamState, model: tuple[object, ...]) -> None:
    if not isinstance(state, StreamState):
        raise TypeError(f"state must be None or what the last step returned, got {type(state).__name__}")
    if state._model != model:
        raise ValueError("state comes from a model with other layers, sizes or windows")
    batch, _, agents, _ = x.shape
    if (batch, agents) != state._started.shape:
        raise ValueError(
            f"x must have batch={len(state._started)} and agents={state._started.shape[1]}, like the stream "
            f"so far, got batch={batch} and agents={agents}. Keep a slot for each agent, and mask empty ones"
        )
    if state._latest.device != x.device:
        raise ValueError(f"state must be on {x.device}, like x, got {state._latest.device}: use state.to")
    before = None if state._frames is not None else state._latest.dtype
    now = None if times is None else times.dtype
    if now != before:
        raise ValueError(f"times must be {before}, like the stream so far, got {now}")


def _check_advances(times: Tensor, exists: Tensor | None, before: Tensor) -> None:
    stale = times <= before if exists is None else (times <= before) & exists
    if stale.any():
        clip, index = stale.nonzero()[0].tolist()
        raise ValueError(
            f"times must be later than the last step's {before[clip].item()} in clip {clip}, "
            f"got {times.expand_as(stale)[clip, index].item()}. "
            f"If the clock restarted, use state.reset(clip={clip})"
        )
