"""Score a result, (time, agents, 2 or 3): x, y and perhaps a radius."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..task import Task

SPRINT, IMPOSSIBLE_SPEED = 5.5, 12.0  # m/s, for a player


class Score(NamedTuple):
    """Mean distances in metres. NaN where there was nothing to score."""

    players: float
    ball: float


def compare(result: np.ndarray, task: Task) -> pd.DataFrame:
    """A row for each of the task's answers."""
    truth = task.answers
    columns = {
        "frame": np.arange(len(truth.times))[:, None],
        "ball": truth.is_ball,
        "seen": task.visible.seen,
        "error": np.linalg.norm(result[..., :2] - truth.positions, axis=-1),
        "radius": result[..., 2] if result.shape[-1] > 2 else np.nan,
        "speed": replace(truth, positions=result[..., :2]).speeds,
        "true_speed": truth.speeds,
    }
    return pd.DataFrame(
        {name: np.broadcast_to(each, truth.seen.shape)[truth.seen] for name, each in columns.items()}
    )


def score(rows: pd.DataFrame) -> Score:
    return Score(rows.error[~rows.ball].mean(), rows.error[rows.ball].mean())


def report(rows: pd.DataFrame) -> str:
    """The errors, how well the radius tells them, and how fast the players run."""
    unseen = rows[~rows.seen & rows.error.notna()]
    figures = {"all": score(rows), "unseen": score(unseen)}
    if unseen.radius.notna().any():
        both = unseen[~unseen.ball], unseen[unseen.ball]
        figures["share within radius"] = Score(*((each.error <= each.radius).mean() for each in both))
        figures["rank correlation"] = Score(*(each.error.rank().corr(each.radius.rank()) for each in both))
    table = pd.DataFrame(figures, Score._fields).T.to_string(
        float_format="{:.2f}".format, na_rep="-", col_space=8
    )
    moves = unseen[~unseen.ball].dropna(subset=["speed", "true_speed"])
    too_fast = (rows.speed[~rows.ball].dropna() > IMPOSSIBLE_SPEED).mean()
    return (
        f"Mean error in metres over {rows.error.count():,} rows, and the radius of the unseen:\n{table}\n"
        f"Unseen running over {SPRINT:g} m/s: {(moves.speed > SPRINT).mean():.2%}, "
        f"against {(moves.true_speed > SPRINT).mean():.2%} in the truth\n"
        f"Players' speeds over {IMPOSSIBLE_SPEED:g} m/s: {too_fast:.3%}"
    )
