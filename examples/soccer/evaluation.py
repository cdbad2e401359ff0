"""Run a model over a whole period, and score a reconstruction."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from .inputs import Inputs, cut_window
from .task import Task
from .tracking import Tracking

CROWD = 5  # players


class Score(NamedTuple):
    """Mean distances in metres."""

    players: float
    ball: float


@torch.no_grad()
def reconstruct(model: nn.Module, period: Inputs, window_frames: int) -> np.ndarray:
    """Return (time, agents, 2), from half-overlapping windows that fade into one another."""
    model.eval()
    total, weight = torch.zeros_like(period.anchors[0]), torch.zeros(period.times.shape[1], 1, 1)
    rising = torch.arange(1.0, window_frames + 1)
    fade = torch.minimum(rising, rising.flip(0))[:, None, None]
    for start in range(0, len(total), max(window_frames // 2, 1)):
        frames = slice(start, start + window_frames)
        positions = model(cut_window(period, frames))[0]
        total[frames] += fade[: len(positions)] * positions
        weight[frames] += fade[: len(positions)]
    return (total / weight).numpy()


def score(positions: np.ndarray, truth: Tracking) -> Score:
    """Average over the detections in `truth`."""
    distances = np.linalg.norm(positions - truth.positions, axis=-1)
    return Score(
        *(float(distances[truth.seen & agents].mean()) for agents in (~truth.is_ball, truth.is_ball))
    )


def typical_frame(positions: np.ndarray, task: Task) -> int:
    """Among frames with a ball and a crowd both in and out of view, the one nearest to both median errors."""
    hidden = task.hidden
    crowded = (hidden.seen[:, ~hidden.is_ball].sum(axis=1) >= CROWD) & (
        task.visible.seen.sum(axis=1) >= CROWD
    )
    frames = np.flatnonzero(crowded & ~np.isnan(hidden.ball[:, 0]))
    scores = np.array([score(positions[frame], hidden.cut(slice(frame, frame + 1))) for frame in frames])
    return int(frames[np.abs(scores / np.median(scores, axis=0) - 1).sum(axis=1).argmin()])
