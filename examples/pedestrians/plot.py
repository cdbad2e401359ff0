"""Draw a typical clip of each scene."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from .data import OBSERVED, Clip
from .training import Forecast, predict, score

FANS = 3  # all 20 forecasts are drawn for this many people: those who go furthest
STYLES: dict[str, dict] = {
    "other people": {"color": "0.8", "linewidth": 1.5},
    "observed, 8 steps": {"color": "0.45", "linewidth": 2.5},
    "true, 12 steps": {"color": "black", "linewidth": 1.4, "zorder": 2.8},
    "single forecast": {"color": "#d55e00", "linewidth": 1.6, "linestyle": "--", "zorder": 2.5},
    "20 forecasts": {"color": "#56b4e9", "linewidth": 0.7, "alpha": 0.45, "zorder": 1.5},
    "best of the 20": {"color": "#0072b2", "linewidth": 2},
}


def draw(scenes: dict[str, tuple[Forecast, list[Clip]]], path: Path) -> None:
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    panels = list(figure.subplots(2, 3).flat)
    for axes, (scene, (model, clips)) in zip(panels, scenes.items(), strict=False):
        _draw_clip(axes, scene, model, _typical(model, clips))
    for axes in panels[len(scenes) :]:
        axes.set_axis_off()
    handles = [Line2D([], [], label=label, **style) for label, style in STYLES.items()]
    panels[-1].legend(handles=handles, loc="center", frameon=False, title="All in metres")
    figure.savefig(path, dpi=120, bbox_inches="tight")


def _typical(model: Forecast, clips: list[Clip]) -> Clip:
    """Return the clip with the median ADE, among those that score three people or more if there are any."""
    groups = [clip for clip in clips if clip.mask.all(0).sum() >= 3] or clips
    return sorted(groups, key=lambda clip: float(score(model, [clip])[0]))[len(groups) // 2]


def _draw_clip(axes: Axes, scene: str, model: Forecast, clip: Clip) -> None:
    def lines(tracks: Tensor, label: str) -> None:
        axes.plot(tracks.real.T, tracks.imag.T, **STYLES[label])

    stays = clip.mask.all(0)
    observed = clip.positions.where(clip.mask, complex("nan"))[:OBSERVED].T
    forecasts, truth = predict(model, [clip])
    lines(observed[~stays], "other people")
    lines(observed[stays], "observed, 8 steps")
    now, modes = observed[stays, -1:], forecasts[:, 1:]
    best = modes[torch.arange(len(modes)), (modes - truth[:, None]).abs().mean(-1).argmin(1)]
    futures = {"true, 12 steps": truth, "single forecast": forecasts[:, 0], "best of the 20": best}
    for label, future in futures.items():
        lines(torch.cat((now, future), 1), label)
    for person in (truth[:, -1] - now[:, 0]).abs().argsort()[-FANS:]:
        lines(torch.cat((now[person].expand(modes.shape[1], 1), modes[person]), 1), "20 forecasts")
    axes.scatter(now.real, now.imag, 14, "black", zorder=3)
    single, _, least, _ = score(model, [clip])
    axes.set_title(f"{scene}: ADE {single:.2f}, best of 20 {least:.2f}", fontsize=10)
    axes.locator_params(nbins=5, integer=True)
    axes.set_aspect("equal", adjustable="datalim")
