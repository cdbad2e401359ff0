"""Train a forecaster, and measure its errors."""

import cmath
import random
from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import trange

from axialformer import collate

from .data import OBSERVED, PREDICTED, Clip

Forecast = Callable[[Tensor, Tensor, Tensor], Tensor]

BATCH_SIZE, LEARNING_RATE = 16, 8e-3
GROUP_SIZE = 12  # training reads this many neighbours of a crowd; scoring reads everybody
SOFTNESS = 0.25  # in metres: at first, modes this much worse than the best still learn
SLOWEST, FASTEST = 0.7, 1.8  # scales of a training clip


def train(model: nn.Module, recordings: list[list[Clip]], steps: int, jitter: float, seed: int) -> None:
    """Draw equally from each recording, and score the forecasts made at every observed step but the first."""
    rng = random.Random(seed)
    matrices = [each for each in model.parameters() if each.dim() == 2]
    others = [each for each in model.parameters() if each.dim() != 2]
    optimizers = (
        torch.optim.Muon(matrices, LEARNING_RATE, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, LEARNING_RATE, weight_decay=0, fused=True),
    )
    model.train()
    for step in trange(steps, unit="step", leave=False, disable=None):
        clips = [_varied(rng.choice(rng.choice(recordings)), jitter, rng) for _ in range(BATCH_SIZE)]
        (positions, mask), noise = collate(clips)
        wanted = mask.all(1, keepdim=True) & (torch.arange(OBSERVED) > 0)[:, None]
        forecasts = model(positions[:, :OBSERVED] + noise, mask[:, :OBSERVED], wanted)
        truth = positions[:, 1:].unfold(1, PREDICTED, 1)[wanted]
        model.zero_grad()
        _loss(forecasts - truth[:, None], SOFTNESS * max(1 - 2 * step / steps, 0.01)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        rate = LEARNING_RATE * min((step + 1) / (steps // 20 + 1), 1 - step / steps)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    model.eval()


def _loss(misses: Tensor, softness: float) -> Tensor:
    """The single forecast's ADE, plus soft minima of the modes' ADE and of their FDE."""
    x, y = torch.view_as_real(misses).unbind(-1)
    distances = (x * x + y * y + 1e-6).sqrt()
    ade, fde = distances.mean(-1), distances[..., -1]
    errors = torch.stack((ade[:, 1:], fde[:, 1:] / 2))
    shares = (-errors.detach() / softness).softmax(-1)
    shares = shares.where(shares > 1e-4, 0)  # denormal numbers are slow
    return (ade[:, 0] + (errors * shares).sum((0, 2))).mean()


def _varied(clip: Clip, jitter: float, rng: random.Random) -> tuple[Clip, Tensor]:
    """Return somebody's neighbourhood, reversed, mirrored, turned and scaled at random, and input noise."""
    if rng.random() < 0.3:
        clip = Clip(clip.positions.flip(0), clip.mask.flip(0))
    anchor = rng.choice(clip.mask.all(0).nonzero()[:, 0].tolist())
    distances = (clip.positions - clip.positions[:, anchor, None]).abs().where(clip.mask, torch.inf)
    nearest = distances[:OBSERVED].amin(0).argsort()[:GROUP_SIZE]
    positions = clip.positions[:, nearest]
    positions = positions.conj() if rng.random() < 0.5 else positions
    scale = SLOWEST * (FASTEST / SLOWEST) ** rng.random()
    positions = positions * cmath.rect(scale, rng.uniform(0, 2 * cmath.pi))
    noise = torch.randn_like(positions[:OBSERVED]) * max(0, rng.uniform(-jitter, jitter))
    return Clip(positions, clip.mask[:, nearest]), noise


@torch.no_grad()
def predict(forecast: Forecast, clips: list[Clip]) -> tuple[Tensor, Tensor]:
    """Return (people, forecasts, 12) positions and (people, 12) true ones, for those who stay throughout."""
    positions, mask = collate(clips)
    stays = mask.all(1)
    wanted = stays[:, None] & (torch.arange(OBSERVED) == OBSERVED - 1)[:, None]
    return forecast(positions[:, :OBSERVED], mask[:, :OBSERVED], wanted), positions[:, OBSERVED:].mT[stays]


def score(forecast: Forecast, clips: list[Clip]) -> Tensor:
    """Return ADE and FDE in metres: of the first forecast, and then each person's least among any others."""
    batches = (predict(forecast, clips[start : start + 32]) for start in range(0, len(clips), 32))
    distances = torch.cat([(guesses - truth[:, None]).abs() for guesses, truth in batches])
    errors = torch.stack((distances.mean(-1), distances[..., -1]), -1)
    return torch.cat([each.amin(1).mean(0) for each in (errors[:, :1], errors[:, 1:]) if each.numel()])
