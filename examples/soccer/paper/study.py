"""The paper's Table 1: train every learned system at every window length, and score them all."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..files.loading import load_footage
from ..files.writing import replacing
from ..inference import reconstruct
from ..interpolation import straight_lines
from ..plots.figures import LINES, draw_figures
from ..recipes import SYSTEMS, Recipe
from ..task import Task
from ..tracking import FRAME_RATE, Events, Tracking
from ..training.loop import train
from ..training.scoring import compare, score

SEEDS = {10: 3, 20: 1, 30: 1, 45: 1, 60: 3}  # for each window, in seconds


def runs(base: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Each run trains on as many frames as `base`, and on about as many in each step."""
    seconds = base.batch_size * base.window
    for window, seeds in SEEDS.items():
        batch_size = max(round(seconds / window), 1)
        steps = round(base.steps * seconds / (batch_size * window))
        sized = replace(base, window=float(window), batch_size=batch_size, steps=steps)
        for seed in range(base.seed, base.seed + seeds):
            yield from ((name, replace(sized, system=system, seed=seed)) for system, name in SYSTEMS.items())
    if base.architecture.reach:  # does the paper's own encoding of time catch up?
        added = replace(base.architecture, reach=None)
        yield "Added timestamps", replace(base, architecture=added)
        larger = replace(added, dim=64, ff_dim=128, num_heads=4, depth=3)
        longer = replace(base, architecture=larger, steps=6 * base.steps, learning_rate=5e-3)
        yield "Added timestamps long", longer


def run_study(data: Path, out: Path, base: Recipe, **options: Any) -> None:
    """Finished runs in `out` are kept, and an unfinished one carries on."""
    test = (data / "test" / name for name in ("truth.csv.gz", "broadcast.csv.gz", "events.csv"))
    tasks = [footage.film(np.random.default_rng(0)) for footage in load_footage(*test, scoring=True)]
    match = load_footage(data / "train" / "truth.csv.gz")
    scores, pictured = [], dict[tuple[str, int], np.ndarray]()

    def try_out(name: str, window: int, system: Callable[[Tracking, Events], np.ndarray]) -> None:
        results = [in_windows(system, task, window * FRAME_RATE) for task in tasks]
        scores.append((name, window, *score(pd.concat(map(compare, results, tasks)))))
        pictured.setdefault((name, window), results[0])

    for window in SEEDS:
        try_out(LINES, window, straight_lines)
    for name, recipe in runs(base):
        run = f"{name.lower().replace(' ', '-')}-{recipe.window:g}s-seed{recipe.seed}"
        print(run, flush=True)
        model = train(recipe, [match], out / run, **options)
        try_out(name, round(recipe.window), partial(reconstruct, model, recipe))

    errors = pd.DataFrame(scores, columns=["system", "window", "players", "ball"])
    table = _markdown(errors)
    with replacing(out / "table1.md") as draft:
        draft.write_text(table, encoding="utf-8")
    draw_figures(errors, pictured, tasks[0], out)
    print(f"\nMean error in metres, players / ball:\n\n{table}\nThe table and figures 4 to 6 are in {out}")


def in_windows(system: Callable[[Tracking, Events], np.ndarray], task: Task, frames: int) -> np.ndarray:
    """The paper's test: the system sees consecutive windows, and their events, one at a time."""
    starts = range(0, len(task.visible.times), frames)
    windows = (task.visible.cut(slice(start, start + frames)) for start in starts)
    return np.concatenate([system(window, task.events.during(window.times)) for window in windows])


def _markdown(errors: pd.DataFrame) -> str:
    """A cell has the mean over the seeds, and their standard deviation if there are several."""

    def figure(seeds: pd.Series) -> str:
        return f"{seeds.mean():.2f}" + f" ±{seeds.std():.2f}" * (len(seeds) > 1)

    cells = errors.groupby(["system", "window"]).agg(figure).agg(" / ".join, axis="columns")
    rows = [["system", *(f"{window} s" for window in SEEDS)], ["---"] * (len(SEEDS) + 1)]
    rows += [[name, *(cells.get((name, window), "") for window in SEEDS)] for name in errors.system.unique()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
