"""What the models read, and how to cut it into windows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .tracking import Events, Tracking

EVENT_MARGIN = 2.0  # s: events just outside a window still say where the ball is at its edges


class Inputs(NamedTuple):
    """A model predicts `anchors + scales * correction`. With zero anchors it is absolute."""

    tokens: Tensor  # (batch, time, agents, token_dim)
    mask: Tensor  # (batch, time, agents), True while the agent is on the pitch, seen or not
    times: Tensor  # (batch, time) seconds
    anchors: Tensor  # (batch, time, agents, 2) metres
    scales: Tensor  # (batch, time, agents) metres
    events: Tensor  # (batch, length, event_dim)
    event_mask: Tensor  # (batch, length), False for padding
    event_times: Tensor  # (batch, length) on the clock of `times`; increasing, if the model has a reach


class Encoding(NamedTuple):
    """One way from a period to inputs: the paper's, in `paper/features.py`, or ours, in `features.py`."""

    token_dim: int
    event_dim: int
    # From the sightings, the events, whether both are played backwards, and the anchors if they are at hand.
    encode: Callable[[Tracking, Events, bool, np.ndarray | None], Inputs]
    anchor: Callable[[Tracking, Events], np.ndarray] = lambda visible, _: np.zeros_like(visible.positions)
    camera_side: Callable[[Tracking], int] = lambda _: -1  # the pitch is turned to make this -1
    reversible: bool = False  # whether a token says which way time runs
    steps_per_passage: int = 4  # of training, so that encoding takes a small share of the time


def join(shape: tuple[int, ...], *features: np.ndarray) -> np.ndarray:
    """Put features side by side on the last axis, once each is broadcast to `shape` on the others."""
    parts = [np.broadcast_to(part, (*shape, part.shape[-1])) for part in features]
    return np.concatenate(parts, axis=-1, dtype=np.float32)


def as_inputs(
    visible: Tracking,
    events: Events,
    *,
    tokens: np.ndarray,
    anchors: np.ndarray,
    scales: np.ndarray,
    event_tokens: np.ndarray,
) -> Inputs:
    """A whole period as a batch of one."""
    arrays = (
        tokens,
        visible.on_pitch.copy(),
        visible.times.copy(),
        anchors.astype(np.float32, order="C"),
        scales.astype(np.float32, order="C"),
        event_tokens,
        np.ones(len(events.times), dtype=bool),
        events.times.copy(),
    )
    return Inputs(*(torch.from_numpy(array)[None] for array in arrays))


def cut_window(period: Inputs, frames: slice) -> Inputs:
    """Cut a batch of one, and start its clock at the window's first frame."""
    times = period.times[:, frames]
    start, end = times[0, 0], times[0, -1]
    near = (period.event_times[0] >= start - EVENT_MARGIN) & (period.event_times[0] <= end + EVENT_MARGIN)
    return Inputs(
        tokens=period.tokens[:, frames],
        mask=period.mask[:, frames],
        times=times - start,
        anchors=period.anchors[:, frames],
        scales=period.scales[:, frames],
        events=period.events[:, near],
        event_mask=period.event_mask[:, near],
        event_times=period.event_times[:, near] - start,
    )
