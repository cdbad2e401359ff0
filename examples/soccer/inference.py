"""Run a model over a whole period."""

import numpy as np
import torch
from torch import nn

from .inputs import Inputs, cut_window
from .interpolation import fill_gaps
from .recipes import Recipe
from .tracking import FRAME_RATE, Events, Tracking

VIEWS = ((1, 1), (-1, 1), (1, -1), (-1, -1))  # the sign of x, and of time
# These bring the radius to nine in ten on matches that were not trained on, however short.
PLAYER_WIDTH, BALL_WIDTH, SPREAD_WEIGHT = 0.9, 0.85, 3.0
ACQUAINTANCE = 12.0  # s of sightings


def reconstruct(model: nn.Module, recipe: Recipe, visible: Tracking, events: Events) -> np.ndarray:
    """Return x, y and radius for every frame and agent, (time, agents, 3). With no radius, that is NaN.

    The result is averaged over the symmetries that were trained on. Each puts its tokens on other frames.
    """
    encoding, events = recipe.encoding, recipe.readable(events)
    anchors, y_sign = encoding.anchor(visible, events), -encoding.camera_side(visible)
    views = VIEWS if encoding.reversible and recipe.augmentation != "none" else VIEWS[:1]
    results = []
    for index, (x_sign, direction) in enumerate(views):
        signs = np.array([x_sign, y_sign, 1], dtype=np.float32)
        seen, logged = visible.mirror(x_sign, y_sign), events.mirror(x_sign, y_sign)
        if direction < 0:
            seen, logged = seen.reverse(), logged.reverse()
        inputs = encoding.encode(seen, logged, direction < 0, (anchors * signs[:2])[::direction])
        first = index * recipe.stride // len(views)
        phase = (first if direction > 0 else len(anchors) - 1 - first) % min(recipe.stride, len(anchors))
        results.append(_predict(model, recipe, inputs, phase)[::direction] * signs)
    result, spread = np.mean(results, axis=0), np.sqrt(np.var(results, axis=0)[..., :2].sum(axis=-1))
    # The views disagree where the model is lost. Nor can it tell that it has hardly seen a player.
    strangeness = np.exp(-visible.seen.sum(axis=0) / FRAME_RATE / ACQUAINTANCE)
    widths = np.where(visible.is_ball, BALL_WIDTH, PLAYER_WIDTH * (1 + strangeness))
    result[..., 2] = widths * np.hypot(result[..., 2], SPREAD_WEIGHT * spread)
    return result


@torch.no_grad()
def _predict(model: nn.Module, recipe: Recipe, period: Inputs, phase: int) -> np.ndarray:
    """Tokens start at frame `phase`, and their corrections are interpolated over the frames between.

    A model with a reach reads the period whole. Others read half-overlapping windows that fade together.
    """
    unscaled, frames = period._replace(scales=torch.ones_like(period.scales)), len(period.times[0])
    length = recipe.window_frames if recipe.architecture.reach is None else 2 * frames
    hop = max(length // 2 // recipe.stride, 1) * recipe.stride
    device, outputs = next(model.parameters()).device, 2 + recipe.architecture.radius
    anchors = np.pad(period.anchors[0].numpy(), [(0, 0), (0, 0), (0, outputs - 2)])
    total, weight = np.zeros_like(anchors), np.zeros_like(anchors[..., :1])
    for start in range(phase, frames, hop):
        tokens = slice(start, start + length, recipe.stride)
        window = cut_window(unscaled, tokens)
        given = model(Inputs(*(tensor.to(device) for tensor in window)))[0].cpu().numpy()
        rising = np.arange(1, len(given) + 1, dtype=np.float32)
        fade = np.minimum(rising, rising[::-1])[:, None, None] * window.mask[0, ..., None].numpy()
        total[tokens] += fade * (given - anchors[tokens])
        weight[tokens] += fade
        if start + length >= frames:
            break
    with np.errstate(invalid="ignore"):
        corrections = np.nan_to_num(fill_gaps(period.times[0].numpy(), total / weight))
    result = anchors + period.scales[0, ..., None].numpy() * corrections
    return np.pad(result, [(0, 0), (0, 0), (0, 3 - outputs)], constant_values=np.nan)
