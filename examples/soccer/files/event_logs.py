"""Turn an event table into each period's events, and into changes of its line-ups."""

import logging
import re

import numpy as np
import pandas as pd

from ..interpolation import usual_step
from ..ours.laws import WHOLE_HALF
from ..tracking import EVENT_TYPES, NO_EVENTS, NOBODY, Events
from .checks import LONGEST_PERIOD
from .lineups import CHANGES, logged_spell
from .periods import Period
from .resampling import regular_clock, resample
from .synchronising import synchronise
from .tables import NO_VALUE, Table
from .writing import InputError

log = logging.getLogger(__name__)

TYPE_PATTERNS = {"pass": "pass|cross|clear", "control": "control|rece|carry|dribble", "shot": "shot"}
# These do not say that their agent is at the ball.
OFF_BALL = (
    rf"{CHANGES}|card|caution|booking|formation|tactic|line ?up|starting|whistle|half|ball ?out|^out\b|"
    "offside|disallow|^goal$|pressure|dribbled past|faced|against|goal keeper|chance|stoppage|interruption|"
    "delay|injury|referee|fair ?play|camera|video|deleted|sweeper|shield"
)
LONGEST_LULL = 120.0  # s without an event
LONGEST_EXIT = 60.0  # s for which a player may be seen when the log has them off


def read_log(table: Table | None, periods: list[Period]) -> list[tuple[Period, Events]]:
    """Each period with the logged line-ups, and its events on the ball."""
    if table is None:
        return [(period, NO_EVENTS) for period in periods]
    labels = {name: table.labels(name).astype(str) for name in ("period", "type", "team", "agent")}
    rows = table.rows[["time", "x", "y"]].assign(**labels).sort_values(["time", "y", "x", "agent", "type"])
    rows["agent"] = rows.agent.mask(rows.agent.isin([*NO_VALUE, "ball"]), "")
    rows["type"] = rows.type.str.replace(r"[_-]", " ", regex=True)
    names, actors = {name for period in periods for _, name in period.agents}, set(rows.agent) - {""}
    if actors and names.isdisjoint(actors):
        raise table.error(
            f"no agent is in the tracking: {min(actors)!r} is not among {', '.join(sorted(names)[:4])}, ... "
            "Use the same names, or leave the column empty"
        )
    if len(rows) and not rows.period.isin([period.name for period in periods]).any():
        raise table.error(
            f"the events' periods are {', '.join(rows.period.unique())}, "
            f"and the tracking's are {', '.join(period.name for period in periods)}"
        )
    if len(rows) > 10 and np.ptp(rows.time) < 0.1 * rows.groupby("period").time.nunique().max():
        raise table.error("there are over ten events a second. Time must be in seconds, not days or minutes")
    changes, touches = rows[rows.type.str.contains(CHANGES)], rows[~rows.type.str.contains(OFF_BALL)]
    if (at_origin := (touches.x == 0) & (touches.y == 0)).sum() > 3 + 0.02 * len(touches):
        log.warning("%d events are at (0, 0), so they count as having no place.", at_origin.sum())
        touches.loc[at_origin, ["x", "y"]] = np.nan
    touches = touches[touches.x.notna() | (touches.agent != "")]
    touches = touches.drop_duplicates(["period", "time", "team", "agent", "x", "y"])
    try:
        return [(period.lined_up(_spells(changes, period)), _events(touches, period)) for period in periods]
    except InputError as error:
        raise table.error(str(error)) from None


def _spells(changes: pd.DataFrame, period: Period) -> dict[int, np.ndarray]:
    changes = changes.sort_values("period", kind="stable")
    times, columns, spells = period.tracking.times, _columns(changes, period), {}
    is_here = changes.period == period.name
    is_late = (changes.time > times[-1] + 600) & (np.ptp(times) > WHOLE_HALF)
    for lost in changes[is_here & ((columns == NOBODY) | is_late)].itertuples():
        message = "Period %s: ignored the %s of %r at %g s, for the tracking lacks that player or time."
        log.warning(message, period.name, lost.type, lost.agent, lost.time)
    changes["time"] = changes.time.where(is_here, np.where(changes.period < period.name, -np.inf, np.inf))
    for agent in {*columns.tolist()} - {NOBODY}:
        own, seen = changes[columns == agent], period.tracking.seen[:, agent]
        spells[agent] = logged_spell(times, seen, list(zip(own.time, own.type, strict=True)))
        if (seen & ~spells[agent]).sum() * usual_step(times, 1.0) > LONGEST_EXIT:
            log.warning("Period %s: %r is logged off, but plays on.", period.name, own.agent.iloc[0])
            del spells[agent]
    return spells


def _events(rows: pd.DataFrame, period: Period) -> Events:
    """Those outside the tracking's times are left out."""
    rows, times = rows[rows.period == period.name], period.tracking.times
    is_near = (rows.time - times.mean()).abs() < LONGEST_PERIOD
    rows = rows[is_near] if is_near.any() else rows
    columns = _columns(rows, period)
    if len(strangers := rows.agent[(columns == NOBODY) & (rows.agent != "")]):
        message = "Period %s: %d events name agents with no tracking, such as %r."
        log.warning(message, period.name, len(strangers), strangers.iloc[0])
    types = np.array([_type_index(kind) for kind in rows.type], int)
    events = Events(rows.time.to_numpy(), rows[["x", "y"]].to_numpy(np.float32), columns, types)
    if len(events.during(times).times) > 0:
        visible = resample(period.tracking, regular_clock(times))
        teams = np.where(columns == NOBODY, rows.team, np.array(period.agents)[columns, 0])
        return synchronise(visible, events, teams, period.name).during(times).in_order()
    is_lull = np.ptp(times) < LONGEST_LULL and (np.abs(events.times - times.mean()) < LONGEST_LULL).any()
    if len(events.times) > 0 and not is_lull:
        raise InputError(
            f"the events are on another clock. In period {period.name} they run from {events.times[0]:.10g} "
            f"to {events.times[-1]:.10g}, and the tracking from {times[0]:.10g} to {times[-1]:.10g} s"
        )
    log.warning("Period %s has no events on the ball.", period.name)
    return NO_EVENTS


def _columns(rows: pd.DataFrame, period: Period) -> np.ndarray:
    """If the tracking calls the teams something else, a name that only one player has is enough."""
    teams, names = zip(*period.agents, strict=True)
    known = {agent: column for column, agent in enumerate(period.agents)}
    known |= {("", name): column for column, name in enumerate(names) if names.count(name) == 1}
    actors = zip(rows.team.where(rows.team.isin(teams), ""), rows.agent, strict=True)
    return np.array([known.get(actor, NOBODY) for actor in actors], int)


def _type_index(kind: str) -> int:
    matches = (name for name, pattern in TYPE_PATTERNS.items() if re.search(pattern, kind))
    return EVENT_TYPES.index(next(matches, "other"))
