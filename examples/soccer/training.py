"""Train a model to put back the detections that a simulated camera hid."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange

from .features import encode
from .inputs import Inputs, collate, cut_window
from .task import make_task
from .tracking import Tracking

STEPS_PER_CAMERA = 250


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int
    window_frames: int
    learning_rate: float
    ball_weight: float


def train(model: nn.Module, detections: Tracking, recipe: Recipe, seed: int) -> None:
    """Models trained with the same seed see the same batches."""
    optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate, fused=True)
    warm_up = recipe.steps // 20 + 1
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / recipe.steps)
    )
    weights = torch.from_numpy(np.where(detections.is_ball, recipe.ball_weight, 1)).float()
    batches = _batches(detections, recipe, np.random.default_rng(seed))
    model.train()
    progress = trange(recipe.steps, desc=f"{type(model).__name__:>14}", unit="step", mininterval=1)
    for _ in progress:
        inputs, targets = next(batches)
        loss = distance_loss(model(inputs), targets, weights)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        progress.set_postfix_str(f"loss {loss.item():4.1f} m", refresh=False)


def distance_loss(positions: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The mean distance to the targets that are not NaN, with one weight for each agent."""
    weights = weights * ~targets[..., 0].isnan()
    distances = torch.linalg.vector_norm(positions - targets.nan_to_num(), dim=-1)
    return (weights * distances).sum() / weights.sum().clamp(min=1)


def _batches(
    detections: Tracking, recipe: Recipe, rng: np.random.Generator
) -> Iterator[tuple[Inputs, Tensor]]:
    """Each place in a batch has a filming of its own, which is replaced every so often."""
    while True:
        filmings = [_windows(detections, recipe.window_frames, rng) for _ in range(recipe.batch_size)]
        for _ in range(STEPS_PER_CAMERA):
            windows, targets = zip(*map(next, filmings), strict=True)
            yield collate(list(windows)), torch.stack(targets)


def _windows(detections: Tracking, length: int, rng: np.random.Generator) -> Iterator[tuple[Inputs, Tensor]]:
    """Film the match anew, perhaps mirrored or backwards, and draw windows around hidden detections."""
    detections = detections.mirror(*rng.choice([-1, 1], size=2))
    task = make_task(detections.reverse() if rng.random() < 0.5 else detections, rng)
    period = encode(task.visible, task.events)
    frames_with_answers = np.flatnonzero(task.hidden.seen.any(axis=1))
    while True:
        start = np.clip(rng.choice(frames_with_answers) - length // 2, 0, len(detections.times) - length)
        frames = slice(start, start + length)
        yield cut_window(period, frames), torch.from_numpy(task.hidden.positions[frames])
