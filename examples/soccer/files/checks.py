"""Signs that a tracking table does not mean what it seems to. `keys` are its rows, with labels to compare."""

import numpy as np
import pandas as pd

from ..interpolation import usual_step
from ..tracking import FRAME_RATE
from .tables import Table

LONGEST_PERIOD = 3 * 3600.0  # s
SHORTEST_STEP, LONGEST_STEP = 0.004, 2.5  # s from one frame to the next, typically
MOST_AGENTS = 60  # in a period
MOST_POSITIONS = 20_000_000  # in a table, were every agent in every frame


def check_rows(table: Table, keys: pd.DataFrame) -> None:
    identity, players = ["period", "time", "team", "agent"], keys[keys.team != "ball"]
    if (repeats := keys.duplicated(identity)).any():
        repeat = keys[repeats].iloc[0]
        first = (keys[identity] == repeat[identity]).all(axis=1).idxmax()
        raise table.error(
            f"{repeat.agent!r} has duplicate rows at {repeat.time:.10g} s in period {repeat.period}: "
            f"this one and number {first} ({repeats.sum():,} duplicates in all). "
            "Keep one row for each agent at each time",
            repeats.index[repeats][0],
        )
    if len(teams := sorted(players.team.unique())) > 2:
        raise table.error(f"there are {len(teams)} teams: {', '.join(teams[:6])}. Keep two, and no officials")
    if len(points := players[["x", "y"]].dropna().to_numpy()) == 0:
        raise table.error("no player is ever seen: x and y are empty throughout")

    sample, counts = np.unique(points[:: len(points) // 20_000 + 1], axis=0, return_counts=True)
    x, y = sample[counts.argmax()]
    there = players[(players.x == x) & (players.y == y)]
    if (there.groupby(["period", "time"]).size() >= 3).sum() >= 3:
        raise table.error(
            f"{len(there):,} rows put players together at ({x:g}, {y:g}). If that stands for unseen, "
            "leave x and y empty instead"
        )
    if (count := sum(_check_size(table, *part) for part in keys.groupby("period"))) > MOST_POSITIONS:
        raise table.error(f"its frames hold {count:,.0f} positions, and the limit is {MOST_POSITIONS:,}")


def _check_size(table: Table, name: object, keys: pd.DataFrame) -> float:
    times, agents = np.unique(keys.time), keys.groupby(["team", "agent"]).ngroups
    step = usual_step(times, if_alone=1.0)
    if agents > MOST_AGENTS:
        raise table.error(f"period {name} has {agents} agents. Each player must keep one name")
    if agents > 10 and len(keys) < 1.5 * len(times):
        raise table.error(f"in period {name}, each row has a time of its own. A frame's rows must share one")
    if not SHORTEST_STEP <= round(step, 6) <= LONGEST_STEP or np.ptp(times) > LONGEST_PERIOD:
        raise table.error(
            f"in period {name}, time runs from {times[0]:.10g} to {times[-1]:.10g} in steps of {step:g}. "
            f"It must be in seconds, not in days, minutes or milliseconds, with frames {SHORTEST_STEP:g} to "
            f"{LONGEST_STEP:g} s apart and a period of at most three hours"
        )
    return agents * np.ptp(times) / min(step, 1 / FRAME_RATE)


def check_speeds(table: Table, name: str, times: np.ndarray, players: np.ndarray) -> None:
    """Minutes make the players fly, and frame numbers make them crawl."""
    step = usual_step(times, if_alone=1.0)
    lag = max(round(0.5 / step), 1)  # long enough for jitter not to count
    speeds = np.linalg.norm(players[lag:] - players[:-lag], axis=-1) / (times[lag:] - times[:-lag])[:, None]
    if np.isfinite(speeds).sum() > 200 and not 0.6 * (step >= 1) <= (speed := np.nanmedian(speeds)) <= 10:
        raise table.error(
            f"in period {name}, players typically move {speed:.2g} m for each unit of time. Time must be "
            "in seconds, not in minutes or frames"
        )
