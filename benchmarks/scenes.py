"""Driving scenes, simulated or real, and the pairs that a trunk reads in them."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import axialformer as af
from benchmarks.workloads import SMOKE, Shape, presence

RADIUS = 50  # metres
SPAN = af.Window(past=10, future=0)  # one second at 10 Hz
FRAMES, TRACKS, MAP_ITEMS = (12, 8, 6) if SMOKE else (110, 58, 77)
CREDIT = "Argoverse 2 (Wilson et al., 2021; Argo AI; CC BY-NC-SA 4.0)"


class Scenes(NamedTuple):
    positions: Tensor  # (batch, time, agents, 2), in metres
    mask: Tensor
    map_positions: Tensor  # (batch, items, 2)

    def pairs(self) -> dict[str, af.Pairs]:
        return {
            "temporal": af.Pairs.during(SPAN, None, mask=self.mask),
            "context": af.Pairs.near(self.positions, self.map_positions, radius=RADIUS, mask=self.mask),
            "spatial": af.Pairs.near(self.positions, radius=RADIUS, mask=self.mask),
        }


def simulated(batch: int) -> Scenes:
    """Agents come, move along a street and go. Tokens and pairs are about as many as in ``argoverse``."""
    torch.manual_seed(0)
    mask = torch.cat([presence(Shape(1, FRAMES, TRACKS, absent=0.62)) for _ in range(batch)])
    middles = (torch.rand(batch, 1, TRACKS, 2) - 0.5) * torch.tensor([40, 170])
    velocities = torch.randn(batch, 1, TRACKS, 2) * torch.tensor([0.3, 4])
    seconds = (torch.arange(FRAMES)[:, None, None] - FRAMES / 2) / 10
    items = (torch.rand(batch, MAP_ITEMS, 2) - 0.5) * torch.tensor([110, 200])
    return Scenes(middles + seconds * velocities, mask, items)


def argoverse(folder: Path, batch: int) -> Scenes:
    """Copies of one scene. A map item is a lane segment or a crossing, placed at its first point."""
    import pandas as pd

    table = pd.read_parquet(folder / "scenario.parquet")
    table = table[table.timestep < FRAMES]
    grid = af.to_grid(
        table.timestep, table.track_id, table[["position_x", "position_y"]], dtype=torch.float64
    )
    chart = json.loads((folder / "map.json").read_text(encoding="utf-8"))
    points = [lane["centerline"][0] for lane in chart["lane_segments"].values()]
    points += [crossing["edge1"][0] for crossing in chart["pedestrian_crossings"].values()]
    items = torch.tensor([[point["x"], point["y"]] for point in points], dtype=torch.float64)
    return Scenes(*(torch.stack([each] * batch) for each in (grid.x, grid.mask, items)))
