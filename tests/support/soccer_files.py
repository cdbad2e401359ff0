"""Small tables for the soccer tests, from the embedded match with its gaps smoothed over."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from examples.soccer.__main__ import main
from examples.soccer.ours.smoother import smooth
from examples.soccer.simulation.camera import Pinhole
from examples.soccer.simulation.touches import blur, derive_touches
from examples.soccer.storage import load_match
from examples.soccer.task import Task
from examples.soccer.tracking import EVENT_TYPES, NO_EVENTS, ROLES


@cache
def simulated(frames=400):
    """Real detections, completed into a stand-in for full-pitch tracking, and a simulated broadcast of it."""
    real = load_match()[0].cut(slice(0, 1500))
    positions = smooth(real, NO_EVENTS)
    playing = real.on_pitch.any(axis=0)
    truth = replace(
        real,
        positions=positions[:, playing],
        on_pitch=real.on_pitch[:, playing],
        **{name: getattr(real, name)[playing] for name in ("roles", "sides", "shirts")},
    ).cut(slice(0, frames))
    rng = np.random.default_rng(0)
    return Task(Pinhole(cut_interval=40).film(truth, rng), blur(derive_touches(truth), rng, metres=1), truth)


def names(tracking):
    teams = np.array(["ball", "away", "home"])[tracking.sides]
    agents = [
        "ball" if team == "ball" else f"{team}_{shirt}"
        for team, shirt in zip(teams, tracking.shirts, strict=True)
    ]
    return np.array(agents), teams


def tracking_rows(tracking):
    agents, teams = names(tracking)
    frame, agent = np.nonzero(tracking.on_pitch)
    x, y = tracking.positions[frame, agent].astype(float).round(2).T
    labels = {"agent": agents[agent], "team": teams[agent], "role": np.array(ROLES)[tracking.roles[agent]]}
    return pd.DataFrame({"period": 1, "time": tracking.times[frame].round(3), **labels, "x": x, "y": y})


def tables(frames=400):
    """The broadcast, the events and the truth."""
    task = simulated(frames)
    agents, teams = (each[task.events.agents] for each in names(task.answers))
    x, y = task.events.positions.astype(float).round(2).T
    labels = {"type": np.array(EVENT_TYPES)[task.events.types], "agent": agents, "team": teams}
    events = pd.DataFrame({"period": 1, "time": task.events.times.round(2), **labels, "x": x, "y": y})
    return tracking_rows(task.visible), events, tracking_rows(task.answers)


def save(table, path):
    if isinstance(table, pd.DataFrame):
        table.to_csv(path, index=False)
    else:
        path.write_bytes(table.encode() if isinstance(table, str) else table)
    return path


def run(*arguments):
    main([str(argument) for argument in arguments])


def fill(folder, broadcast, events=None, *more):
    """Run `reconstruct` on frames, text or bytes, and read its result."""
    logged = () if events is None else ("--events", save(events, folder / "events.csv"))
    run("reconstruct", save(broadcast, folder / "broadcast.csv"), *logged, "--out", folder / "out.csv", *more)
    return pd.read_csv(folder / "out.csv")


def distances(result, truth):
    both = result.merge(truth, on=["period", "time", "agent"])
    return np.hypot(both.x_x - both.x_y, both.y_x - both.y_y).set_axis(both.agent)


def attacking_right(events):
    """As Opta and StatsBomb log them. The home team defends the right."""
    signs = np.where(events.team == "home", -1, 1)
    return events.assign(x=events.x * signs, y=events.y * signs)
