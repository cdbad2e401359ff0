"""Train small models on the first half of the embedded match, and score them on the second."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from axialformer import RotaryTime

from .evaluation import reconstruct, score, typical_frame
from .events import ball_between_events
from .features import EVENT_DIM, TOKEN_DIM, encode
from .interpolation import interpolate_linearly
from .models import STT, Architecture, Event2Tracking
from .plot import draw_moment
from .storage import load_match
from .task import Task, make_task
from .training import Recipe, train

SMALL = Architecture(dim=32, ff_dim=64, num_heads=2, depth=2, rotary=RotaryTime(min_period=1, max_period=60))
RECIPE = Recipe(steps=2400, batch_size=4, window_frames=50, learning_rate=1e-2, ball_weight=2)
TEST_SEED = 0  # every run is scored on the same camera and the same blurred events

INTRODUCTION = """\
Bayern Munich v Dortmund, 9 November 2019: real broadcast tracking by SkillCorner (MIT licence).
It has no events and no positions off screen. So a simulated, narrower camera hides the ball and
some real detections, and touch events are derived from the ball's track, then blurred.
Training on the first half:"""


def run_demo(out: Path, seed: int, steps: int) -> None:
    print(INTRODUCTION, flush=True)
    first_half, second_half = load_match()
    task = make_task(second_half, np.random.default_rng(TEST_SEED))
    inputs = encode(task.visible, task.events)
    recipe = replace(RECIPE, steps=steps)

    torch.manual_seed(seed)
    reconstructions = {"Linear interpolator": interpolate_linearly(task.visible)}
    for model in STT(TOKEN_DIM, SMALL), Event2Tracking(TOKEN_DIM, EVENT_DIM, SMALL):
        train(model, first_half, recipe, seed)
        reconstructions[type(model).__name__] = reconstruct(model, inputs, recipe.window_frames)
    _print_scores(task, reconstructions)

    frame = typical_frame(reconstructions["Event2Tracking"], task)
    minutes, seconds = divmod(int(second_half.times[frame]), 60)
    title = f"Bayern (red) v Dortmund (blue) at {minutes}:{seconds:02}. Tracking by SkillCorner"
    picture = out / "soccer-demo.png"
    draw_moment(task, reconstructions, frame, title, picture)
    print(f"\nSaved {picture}")


def _print_scores(task: Task, reconstructions: dict[str, np.ndarray]) -> None:
    hidden = task.hidden
    players, balls = hidden.seen[:, ~hidden.is_ball].sum(), hidden.seen[:, hidden.is_ball].sum()
    print(
        f"\nSecond half: {players:,} of {players + task.visible.seen.sum():,} player detections and all "
        f"{balls:,} of the ball are hidden;\n{len(task.events.times)} touches are derived. "
        "Mean error on the hidden detections, in metres:\n"
    )
    print(f"{'':22}{'players':>8}{'ball':>8}")
    for name, positions in reconstructions.items():
        print(f"{name:22}" + "".join(f"{error:8.2f}" for error in score(positions, hidden)))
    lines = ball_between_events(task.events, hidden.times)
    print(f"{'Lines between events':22}{'-':>8}{score(lines[:, None], hidden).ball:8.2f}")
    print("\nThe interpolator never sees the ball, and puts it at the players' centroid.")
