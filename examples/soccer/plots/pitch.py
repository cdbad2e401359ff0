"""Draw moments of a match on a pitch: what was seen, the truth, and results of (time, agents, 2 or 3)."""

from pathlib import Path

import numpy as np
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Patch, Polygon
from mplsoccer import Pitch

from ..files.writing import replacing
from ..interpolation import usual_step
from ..task import Task
from ..tracking import PITCH_SIZE
from ..training.scoring import compare, score

CROWD = 5  # players
COLOURS = {-1: "#d1392f", 0: "#151515", 1: "#1f6fc4"}  # by side
VIEW, EVENT = "#fdf0c2", "#8d3fb0"
SHIRT: dict = {"size": 7, "weight": "bold", "ha": "center", "va": "center_baseline", "zorder": 4}
SPAN = 3.0  # s of a trail, and of events either side of the moment


def typical_frame(result: np.ndarray, task: Task) -> int:
    """Among frames with a ball and a crowd both in and out of view, the one nearest to both median errors."""
    rows, seen = compare(result, task), task.visible.seen
    crowded = ((task.answers.seen & ~seen).sum(axis=1) > CROWD) & (seen.sum(axis=1) >= CROWD)
    errors = rows[crowded[rows.frame]].pivot_table("error", "frame", "ball").dropna()
    return int((errors / errors.median() - 1).abs().sum(axis=1).idxmin()) if len(errors) else len(seen) // 2


def draw_moment(task: Task, results: dict[str, np.ndarray], frame: int, title: str, path: Path) -> None:
    """Save a picture with a column for each of three results."""
    figure = Figure(figsize=(16.5, 8.8), layout="constrained")
    figure.suptitle(title, fontsize=15, fontweight="bold")
    *panels, spare = figure.subplots(2, 3).flat[[0, 1, 3, 4, 5, 2]]
    shown = {"Input: players in view, and events": None, "Truth, where it is known": task.answers.positions}
    for name, result in results.items():
        errors = score(compare(result, task).query(f"frame == {frame}"))
        shown[f"{name}: players {errors.players:.1f} m, ball {errors.ball:.1f} m"] = result
    for axes, (name, positions) in zip(panels, shown.items(), strict=True):
        _draw(axes, task, task.visible.positions if positions is None else positions, frame, name)
    spare.set_axis_off()
    spare.legend(handles=_legend(task, result), loc="center", frameon=False, fontsize=12, labelspacing=0.8)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=100)


def draw_passage(task: Task, result: np.ndarray, frames: np.ndarray, title: str, path: Path) -> None:
    """Save one frame as a picture, or several, evenly spaced, as a GIF that plays in real time."""
    figure, times = Figure(figsize=(8, 6.3)), task.visible.times
    axes = figure.add_axes((0.01, 0.1, 0.98, 0.84))
    figure.legend(handles=_legend(task, result), loc="lower center", ncols=3, frameon=False, fontsize=9)
    with replacing(path) as draft:
        if path.suffix.lower() != ".gif":
            _draw(axes, task, result, frames[0], f"{title}, {times[frames[0]]:.1f} s")
            return figure.savefig(draft, dpi=120)
        writer = PillowWriter(fps=max(round(1 / usual_step(times[frames], if_alone=1.0)), 1))
        with writer.saving(figure, str(draft), dpi=80):
            for frame in frames:
                _draw(axes, task, result, frame, f"{title}, {times[frame]:.1f} s")
                writer.grab_frame()


def _draw(axes: Axes, task: Task, result: np.ndarray, frame: int, title: str) -> None:
    axes.clear()
    length, width = PITCH_SIZE
    Pitch("skillcorner", pitch_length=length, pitch_width=width, line_color="0.7", linewidth=1).draw(axes)
    axes.set_title(title, fontsize=13, parse_math=False)
    if task.view is not None:
        axes.add_patch(Polygon(task.view[frame], color=VIEW, zorder=0))
    visible, now = task.visible, task.visible.times[frame]
    past = slice(np.searchsorted(visible.times, now - SPAN), frame + 1)
    trails = np.where(visible.seen[past, :, None], visible.positions[past], result[past, :, :2])
    for agent in np.flatnonzero(visible.on_pitch[frame] & ~np.isnan(trails[-1, :, 0])):
        colour, seen, place = COLOURS[visible.sides[agent]], visible.seen[frame, agent], trails[-1, agent]
        face, ink = (colour, "white") if seen else ("white", colour)
        size, layer = (6, 7) if visible.is_ball[agent] else (12, 4)
        axes.plot(*trails[:, agent].T, color=colour, alpha=0.45, lw=1.3, zorder=2)
        axes.plot(*place, "o", markersize=size, color=colour, markerfacecolor=face, mew=1.3, zorder=layer)
        if visible.shirts[agent] >= 0 and not visible.is_ball[agent]:
            axes.annotate(str(visible.shirts[agent]), place, color=ink, **SHIRT)
        if not seen and result.shape[-1] > 2:
            axes.add_patch(Circle(place, result[frame, agent, 2], color=colour, alpha=0.1, lw=0, zorder=1))
        if not seen and result is not task.answers.positions:
            truth = task.answers.positions[frame, agent]
            axes.plot(*np.c_[place, truth], "*-", color=colour, lw=0.7, markevery=[1], zorder=3)
    near = task.events.positions[np.abs(task.events.times - now) <= SPAN]
    axes.plot(*near.T, "x", color=EVENT, markeredgewidth=2, zorder=6)


def _legend(task: Task, result: np.ndarray) -> list[Line2D | Patch]:
    has_radii = np.isfinite(result[..., 2:]).any()
    entries: list[tuple[object, Line2D | Patch]] = [
        (True, Line2D([], [], label=f"seen, with a trail of {SPAN:g} s", c="0.4", marker="o")),
        (True, Line2D([], [], label="unseen; the ball is black", c="0.4", marker="o", mfc="white")),
        (has_radii, Patch(label="radius: right nine times in ten", color="0.4", alpha=0.15, lw=0)),
        (task.answers.seen.any(), Line2D([], [], label="true position", c="0.4", marker="*", lw=0.7)),
        (len(task.events.times), Line2D([], [], label="recent or coming event", c=EVENT, marker="x", lw=0)),
        (task.view is not None, Patch(label="view of the simulated camera", color=VIEW)),
    ]
    return [entry for wanted, entry in entries if wanted]
