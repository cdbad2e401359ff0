"""Train small models on the first half of the embedded match, and score them on the second."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..inference import reconstruct
from ..interpolation import straight_lines
from ..ours.smoother import smooth
from ..plots.pitch import draw_moment, typical_frame
from ..recipes import RECIPES, SYSTEMS
from ..storage import load_match
from ..task import make_task
from .loop import train
from .sampling import Footage
from .scoring import compare, score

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

    results = {"Straight lines": straight_lines(task.visible, task.events)}
    for system in "stt", "event2tracking":
        print(SYSTEMS[system], flush=True)
        recipe = replace(RECIPES["demo"], system=system, steps=steps, seed=seed)
        with TemporaryDirectory() as folder:
            model = train(recipe, [[Footage(broadcast=first_half)]], Path(folder))
        results[SYSTEMS[system]] = reconstruct(model, recipe, task.visible, task.events)

    balls = task.answers.seen[:, task.answers.is_ball].sum()
    players = task.answers.seen.sum() - balls
    print(
        f"\nSecond half: {players:,} of {players + task.visible.seen.sum():,} player detections and all "
        f"{balls:,} of the ball are hidden;\n{len(task.events.times)} touches are derived. "
        f"Mean error on the hidden detections, in metres:\n\n{'players':>30}{'ball':>8}"
    )
    for name, result in (results | {"Smoother with events": smooth(task.visible, task.events)}).items():
        print(f"{name:22}" + "".join(f"{error:8.2f}" for error in score(compare(result, task))))
    print("\nEach model corrects the smoother's tracks; STT's smoother reads no events.")

    frame = typical_frame(results["Event2Tracking"], task)
    minutes, seconds = divmod(int(second_half.times[frame]), 60)
    title = f"Bayern (red) v Dortmund (blue) at {minutes}:{seconds:02}. Tracking by SkillCorner"
    draw_moment(task, results, frame, title, out / "soccer-demo.png")
    print(f"\nSaved {out / 'soccer-demo.png'}")
