"""Turn a tracking table into periods."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from axialformer import to_grid

from ..tracking import ROLES, Tracking
from . import lineups
from .checks import check_rows, check_speeds
from .roles import find_goalkeepers, find_sides, role_index
from .tables import Table, as_labels

log = logging.getLogger(__name__)

BALL = ("ball", "ball")
LONGEST_CUT = 60.0  # s; in a table of sightings only, shorter spells with no rows get their frames back


@dataclass(frozen=True, eq=False)
class Period:
    name: str
    tracking: Tracking  # on the table's own clock
    agents: list[tuple[str, str]]  # the team and name in each column
    rows: np.ndarray  # (time, agents) the place of each row in the table, or -1 where there is none

    def rows_like(self, other: "Period") -> np.ndarray:
        """These rows, laid out by the other's frames and agents. Times match to a millisecond."""
        times, wanted = pd.Index(self.tracking.times), pd.Index(other.tracking.times)
        frames = times.get_indexer(wanted, "nearest", tolerance=1e-3)
        columns = [self.agents.index(agent) if agent in self.agents else -1 for agent in other.agents]
        return np.pad(self.rows, (0, 1), constant_values=-1)[frames][:, columns]

    def lined_up(self, logged: dict[int, np.ndarray]) -> "Period":
        """Work out who plays, given the spells that a log has for some columns."""
        on_pitch = lineups.find_spells(self.tracking, self.rows >= 0, logged)
        return replace(self, tracking=replace(self.tracking, on_pitch=on_pitch))


def split_periods(table: Table) -> list[Period]:
    """Each period has a ball, whether or not the table has. The order of the rows changes nothing."""
    if table.rows.empty:
        raise table.error("there are no rows under the header")
    keys = pd.DataFrame({name: table.labels(name) for name in ("period", "team", "agent", "role")})
    is_ball = (keys[["team", "agent", "role"]] == "ball").any(axis=1)
    for name in "team", "agent":
        table.refuse((keys[name] == "") & ~is_ball, name, "must be given for every player")
        categories = keys[name].cat.categories.union(["ball"])
        keys[name] = keys[name].cat.set_categories(categories).mask(is_ball, "ball")
    keys = keys.assign(time=table.rows.time, x=table.rows.x, y=table.rows.y, row=np.arange(len(keys)))
    check_rows(table, keys)

    ball = keys[is_ball].dropna().sort_values(["period", "time"])
    at_origin = (ball.x == 0) & (ball.y == 0)
    leaps = (at_origin | at_origin.shift(fill_value=False)) & (np.hypot(ball.x.diff(), ball.y.diff()) > 5)
    if (leaps & (ball.time.diff().abs() <= 1)).any() or (len(ball) > 100 and at_origin.all()):
        log.warning("The ball leaps to (0, 0), so its %d rows there count as unseen.", at_origin.sum())
        keys.loc[ball.index[at_origin], ["x", "y"]] = np.nan
    return [_period(table, str(name), part).lined_up({}) for name, part in keys.groupby("period")]


def shirt_numbers(rows: pd.DataFrame) -> pd.Series:
    """From the `number` column, or else the digits that end a name. -1 if there is none."""
    labels = as_labels(rows["number" if "number" in rows else "agent"])
    return labels.str.extract(r"(?<![0-9])([0-9]{1,2})$")[0].fillna("-1").astype(int)


def _period(table: Table, name: str, keys: pd.DataFrame) -> Period:
    by_agent = keys.groupby(["team", "agent"])
    usual = by_agent.role.agg(lambda roles: roles.mode().iloc[0])  # a role may change
    agents: list[tuple[str, str]] = list(usual.index)
    values = torch.from_numpy(keys[["x", "y", "row"]].to_numpy(float, copy=True))
    grid = to_grid(keys.time, by_agent.ngroup(), values)
    times, cells = grid.times.numpy(), grid.x.where(grid.mask[..., None], torch.nan).numpy()
    if BALL not in agents:
        agents, cells = [*agents, BALL], np.pad(cells, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
    roles = [ROLES.index("ball") if agent == BALL else role_index(usual[agent]) for agent in agents]
    first_team = min((team for team, _ in agents if team != "ball"), default=None)
    teams = np.array([0 if agent == BALL else 1 if agent[0] == first_team else -1 for agent in agents])

    present = ~np.isnan(cells[:, teams != 0])
    if lineups.lists_only_sightings(present[..., 2], present[..., 0]):
        times, cells = _restore_cuts(times, cells)
    positions, rows = cells[..., :2].astype(np.float32), np.nan_to_num(cells[..., 2], nan=-1).astype(int)
    check_speeds(table, name, times, positions[:, teams != 0])
    sides = find_sides(positions, teams)
    keepers_found = find_goalkeepers(positions, sides, np.array(roles))
    shirts = shirt_numbers(table.rows.iloc[rows.max(axis=0)]).to_numpy()
    return Period(name, Tracking(times, positions, rows >= 0, keepers_found, sides, shirts), agents, rows)


def _restore_cuts(times: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    gaps = np.diff(times)
    usual = gaps[gaps < 1.5 * np.median(gaps)].mean()
    steps = np.where(gaps <= LONGEST_CUT, np.maximum(np.round(gaps / usual), 1), 1).astype(int)
    frames = np.concatenate([[0], steps.cumsum()])
    all_times = np.interp(np.arange(frames[-1] + 1), frames, times).round(6)
    all_cells = np.full((len(all_times), *cells.shape[1:]), np.nan)
    all_times[frames], all_cells[frames] = times, cells
    return all_times, all_cells
