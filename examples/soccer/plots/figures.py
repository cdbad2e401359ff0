"""The paper's figures 4, 5 and 6."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..files.writing import replacing
from ..task import Task
from ..training.scoring import compare, score
from .pitch import draw_moment, typical_frame

LINES = "Straight lines"


def draw_figures(
    errors: pd.DataFrame, results: dict[tuple[str, int], np.ndarray], task: Task, out: Path
) -> None:
    """`errors` has a row for each run, and `results` are by system and window."""
    shortest, longest = errors.window.min(), errors.window.max()
    pictured = ("STT", shortest), ("STT", longest), ("Event2Tracking", longest)
    named = {f"{name} ({window} s)": results[name, window] for name, window in pictured}
    _draw_errors(errors.rename(columns={"window": "window (s)"}), out / "figure4.png")
    by_minute = []
    for name, result in named.items():
        rows = compare(result, task)
        minutes = task.answers.times[rows.frame] // 60 + 0.5
        by_minute += [(name, minute, *score(rows[minutes == minute])) for minute in np.unique(minutes)]
    columns = ["system", "minute", "players", "ball"]
    _draw_errors(pd.DataFrame(by_minute, columns=columns), out / "figure5.png")
    frame = typical_frame(results[pictured[-1]], task)
    title = f"A typical moment, at {task.visible.times[frame]:.1f} s"
    draw_moment(task, named, frame, title, out / "figure6.png")


def _draw_errors(errors: pd.DataFrame, path: Path) -> None:
    """Each system's mean errors against the second column."""
    figure, across = Figure(figsize=(11, 4.2), layout="constrained"), errors.columns[1]
    for axes, agents in zip(figure.subplots(1, 2), ("players", "ball"), strict=True):
        for name, rows in errors.groupby("system", sort=False):
            axes.plot(rows.groupby(across)[agents].mean(), "k--" if name == LINES else "o-", label=name)
        axes.set(title=agents.title(), xlabel=across, ylabel="mean error (m)", ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(handles=axes.lines, loc="outside lower center", ncols=4, frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=100)
