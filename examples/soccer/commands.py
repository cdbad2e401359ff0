"""What each command does. Lightning, kloppy and matplotlib are slow to import, so they load when needed."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from . import inference
from .checkpoints import load_model
from .files.loading import load_footage, load_result
from .files.tables import EVENT_COLUMNS, read_table, write_table
from .files.writing import InputError
from .filling import fill, fill_tracking
from .interpolation import straight_lines
from .ours.smoother import smooth
from .recipes import RECIPES, Recipe
from .simulation.touches import derive_touches
from .training.sampling import Footage, Match
from .training.scoring import compare, report, score

NamedFiles = list[tuple[str, Path]]
MOST_CAMERAS, FILMED_FRAMES = 32, 15_000  # a short match is filmed several times
CENTIMETRES = {"x": 2, "y": 2}


def reconstruct(broadcast: Path, events: Path | None, checkpoint: Path, out: Path) -> None:
    """Fill in every unseen position of a broadcast."""
    _check_ending(out, ".csv", ".csv.gz", ".parquet")
    if any(path and path.exists() and out.exists() and out.samefile(path) for path in (broadcast, events)):
        raise InputError(f"--out would overwrite the input {out}")
    write_table(rows := fill(broadcast, events, checkpoint), out)
    seen, filled, rejected = rows.seen.sum(), rows.x[rows.seen == 0].count(), rows.rejected.sum()
    print(f"Wrote {out}: {seen:,} positions seen, {filled:,} filled, {rejected:,} sightings rejected.")


def evaluate(result: Path, truth: Path) -> None:
    """Score a result against the truth."""
    rows = pd.concat(compare(*each) for each in load_result(read_table(result), read_table(truth)))
    if rows.error.isna().all():
        raise InputError(f"{result}: no row has the period, time, team and agent of one in play in {truth}")
    print(report(rows))
    if lacking := rows.error.isna().sum():
        print(f"Not scored: {lacking:,} rows of the truth that the result lacks or leaves empty")


def check(truth: Path, events: Path | None, checkpoint: Path) -> None:
    """Film full-pitch tracking with simulated cameras, and score a model and the baselines on it."""
    (model, recipe), match = load_model(checkpoint), load_footage(truth, None, events, scoring=True)
    if any(each.fullest.seen.sum() < 0.8 * each.fullest.on_pitch.sum() for each in match):
        raise InputError(f"{truth} lacks over a fifth of its positions. Give full-pitch tracking")
    cameras = min(FILMED_FRAMES // sum(len(period.fullest.times) for period in match) + 1, MOST_CAMERAS)
    tasks = [period.film(np.random.default_rng(seed)) for seed in range(cameras) for period in match]
    print(f"{cameras} simulated cameras, and {'logged' if events else 'derived'} events.")
    for name, system in ("Straight lines", straight_lines), ("The smoother", smooth):
        errors = score(pd.concat(compare(system(task.visible, task.events), task) for task in tasks))
        print(f"{name}: players {errors.players:.2f} m, ball {errors.ball:.2f} m")
    results = (inference.reconstruct(model, recipe, task.visible, task.events) for task in tasks)
    print(report(pd.concat(map(compare, results, tasks))))


def plot(
    result: Path,
    truth: Path | None,
    events: Path | None,
    out: Path,
    period: str | None,
    time: float,
    until: float | None,
) -> None:
    """Draw a moment of a result, or animate a passage."""
    from .plots.viewer import plot_result

    _check_ending(out, *([".png", ".jpg", ".svg", ".pdf"] if until is None else []), ".gif")
    logged = read_table(events, EVENT_COLUMNS) if events else None
    plot_result(read_table(result), read_table(truth) if truth else None, logged, out, period, time, until)
    print(f"Wrote {out}")


def convert(provider: str, files: list[str], events: list[str] | None, out: Path) -> None:
    """Turn a provider's files, or an open match, into tables."""
    from . import datasets, providers

    if provider in ("sportec", "metrica-epts") and len(files) == 3:
        files, events = files[:2], events or [provider, files[2], files[0]]
    events = events or ([provider, *files] if provider == "open-idsse" else None)
    if not events and (out / "events.csv").exists():
        raise InputError(f"{out / 'events.csv'} may be another match's. Remove it, or choose another --out")
    logged = providers.load(*events, events=True) if events else None
    rows = datasets.tracking_rows(providers.load(provider, *files))
    touches = None if logged is None else datasets.event_rows(logged, rows)
    write_table(rows.round(CENTIMETRES), out / "tracking.csv.gz")
    if touches is not None:
        write_table(touches.round(CENTIMETRES), out / "events.csv")
    print(f"Wrote {out / 'tracking.csv.gz'}" + f" and {out / 'events.csv'}" * bool(events))


def train(
    match: list[NamedFiles], validation: NamedFiles | None, teacher: Path | None, out: Path, **settings: Any
) -> None:
    """Train a model, or carry on with a run that was stopped."""
    from .training import loop

    recipe, options = _recipe_and_options(**settings)
    held_out = _load(validation, scoring=True) if validation else None
    options["teacher"] = teacher and zlib.crc32(teacher.read_bytes())
    matches = [[_guessed(each, teacher) for each in _load(files)] for files in match]
    loop.train(recipe, matches, out, held_out, **options)
    print(f"All {recipe.steps:,} steps are done. The weights are in {out / 'last.ckpt'}")


def table1(data: Path, out: Path, **settings: Any) -> None:
    """Train and score the paper's five systems at five window lengths, and draw its figures."""
    from .paper.study import run_study

    recipe, options = _recipe_and_options(**settings)
    run_study(data, out, recipe, **options)


def demo(out: Path, seed: int, steps: int) -> None:
    """Train STT and Event2Tracking on a real match, print their errors and draw a moment."""
    from .training.demo import run_demo

    run_demo(out, seed, steps)


def _recipe_and_options(
    recipe: str, precision: str, devices: int, nodes: int, **rest: Any
) -> tuple[Recipe, dict]:
    changed = replace(RECIPES[recipe], **{name: value for name, value in rest.items() if value is not None})
    return changed, {"precision": precision, "devices": devices, "num_nodes": nodes}


def _load(files: NamedFiles, scoring: bool = False) -> Match:
    if len(dict(files)) < len(files):
        raise InputError("a match has one file of each kind. Give --match once for each match")
    return load_footage(**dict(files), scoring=scoring)


def _guessed(footage: Footage, teacher: Path | None) -> Footage:
    if teacher is None or footage.truth:
        return footage
    seen = footage.fullest
    guess = fill_tracking(seen, footage.events or derive_touches(seen), *load_model(teacher))
    return replace(footage, guess=replace(seen, positions=guess))


def _check_ending(out: Path, *endings: str) -> None:
    if not out.name.lower().endswith(endings):
        raise InputError(f"--out must end in {' or '.join(endings)}, got {out.name}")
