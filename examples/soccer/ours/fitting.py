"""Fit the smoother's springs to a match: `python -m examples.soccer.ours.fitting TRUTH`."""

import sys
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from ..files.loading import load_footage
from ..task import Task
from ..training.scoring import compare, score
from .smoother import SPRINGS, smooth


def error(springs: np.ndarray, tasks: list[Task]) -> float:
    """The mean distance, with the ball counting as four players."""
    scores = [score(compare(smooth(task.visible, task.events, springs), task)) for task in tasks]
    return float(np.average(scores, axis=1, weights=[22, 4]).mean())


def fit(tasks: list[Task], steps: int = 15) -> np.ndarray:
    """L-BFGS on the logarithms, from one weight for every velocity and another for every place."""
    start = np.log([1e-2, 1e-5])[:, None, None] + np.zeros_like(SPRINGS)

    def loss(logs: np.ndarray) -> float:
        return error(np.exp(logs).reshape(start.shape), tasks)

    found = minimize(loss, start.ravel(), method="L-BFGS-B", options={"maxiter": steps, "eps": 0.02})
    return np.exp(found.x).reshape(start.shape)


if __name__ == "__main__":
    tasks = [period.film(np.random.default_rng(0)) for period in load_footage(Path(sys.argv[1]))]
    print(springs := fit(tasks))
    print(f"These miss by {error(springs, tasks):.2f} m, and ours by {error(SPRINGS, tasks):.2f} m.")
