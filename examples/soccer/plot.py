"""Draw one moment: the input, the truth and each reconstruction."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Polygon
from mplsoccer import Pitch

from .evaluation import score
from .task import Task
from .tracking import PITCH_SIZE

COLOUR_BY_SIDE = {-1: "#d1392f", 0: "#151515", 1: "#1f6fc4"}
VIEW_COLOUR = "#fdf0c2"
EVENT_COLOUR = "#8d3fb0"
EVENT_SPAN = 3.0  # s either side of the moment
MARKERS: dict[str, dict[str, Any]] = {
    "seen": {},
    "hidden": {"markerfacecolor": "none"},
    "reconstructed": {"marker": "D", "markersize": 5},
    "unscored": {"marker": "D", "markersize": 5, "alpha": 0.22},
}


def draw_moment(
    task: Task, reconstructions: dict[str, np.ndarray], frame: int, title: str, path: Path
) -> None:
    """Save a picture with a column for each of three or more reconstructions, (time, agents, 2) each."""
    figure = Figure(figsize=(5 * len(reconstructions), 8.1), layout=ConstrainedLayoutEngine(h_pad=0.12))
    figure.suptitle(title, fontsize=15, fontweight="bold")
    (input_axes, truth_axes, *spare), lower_row = figure.subplots(2, len(reconstructions))
    hidden = task.hidden.positions[frame]

    _draw_scene(input_axes, task, frame, "Input: a simulated camera and derived touches")
    _draw_events(input_axes, task, frame)
    _draw_scene(truth_axes, task, frame, "Truth: what the real broadcast detected")
    _draw_agents(truth_axes, task, hidden, "hidden")

    for axes, (name, positions) in zip(lower_row, reconstructions.items(), strict=True):
        players, ball = score(positions[frame], task.hidden.cut(slice(frame, frame + 1)))
        _draw_scene(axes, task, frame, f"{name}: players {players:.1f} m, ball {ball:.1f} m")
        scored = task.hidden.seen[frame, :, None]
        unscored = ~scored & (task.visible.on_pitch & ~task.visible.seen)[frame, :, None]
        axes.add_collection(LineCollection(list(np.stack([positions[frame], hidden], 1)), color="0.25", lw=1))
        _draw_agents(axes, task, np.where(unscored, positions[frame], np.nan), "unscored")
        _draw_agents(axes, task, hidden, "hidden")
        _draw_agents(axes, task, np.where(scored, positions[frame], np.nan), "reconstructed")

    for axes in spare:
        axes.set_axis_off()
    spare[0].legend(handles=_legend(), loc="center", frameon=False, fontsize=12, labelspacing=0.8)
    figure.savefig(path, dpi=100)


def _draw_scene(axes: Axes, task: Task, frame: int, title: str) -> None:
    length, width = PITCH_SIZE
    Pitch("skillcorner", pitch_length=length, pitch_width=width, line_color="0.7", linewidth=1).draw(axes)
    axes.set_title(title, fontsize=13)
    axes.add_patch(Polygon(task.camera.outline(frame), color=VIEW_COLOUR, zorder=0))
    _draw_agents(axes, task, task.visible.positions[frame], "seen")


def _marker(kind: str, colour: str) -> dict[str, Any]:
    filled = {"linestyle": "none", "marker": "o", "markersize": 8, "color": colour, "markeredgewidth": 1.4}
    return filled | MARKERS[kind]


def _draw_agents(axes: Axes, task: Task, positions: np.ndarray, kind: str) -> None:
    """Draw the agents whose `positions`, (agents, 2), are not NaN. The ball goes on top."""
    for side, colour in COLOUR_BY_SIDE.items():
        axes.plot(*positions[task.visible.sides == side].T, zorder=3 if side else 4, **_marker(kind, colour))


def _draw_events(axes: Axes, task: Task, frame: int) -> None:
    delays = task.events.times - task.visible.times[frame]
    near = np.abs(delays) <= EVENT_SPAN
    axes.plot(*task.events.positions[near].T, "x:", color=EVENT_COLOUR, markeredgewidth=2, zorder=6)


def _legend() -> list[Line2D | Patch]:
    labels = {
        "seen": "player in view",
        "hidden": "real detection, hidden from the systems",
        "reconstructed": "reconstruction, joined to its detection",
        "unscored": "reconstruction with no detection to score",
    }
    return [
        Patch(color=VIEW_COLOUR, label="view of the simulated camera"),
        *(Line2D([], [], label=text, **_marker(kind, "0.45")) for kind, text in labels.items()),
        Line2D([], [], label="the ball is black", **_marker("hidden", COLOUR_BY_SIDE[0])),
        Line2D(
            [], [], color=EVENT_COLOUR, marker="x", ls=":", label=f"blurred touch within {EVENT_SPAN:g} s"
        ),
    ]
