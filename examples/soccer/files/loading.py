"""Load a match's files as footage to train on, or a result to score."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..ours.smoother import smooth
from ..simulation.touches import blur, derive_touches
from ..storage import load_match
from ..task import Task
from ..tracking import NO_EVENTS, Tracking
from ..training.sampling import Footage, Match
from .event_logs import read_log
from .outliers import drop_wild
from .periods import Period, split_periods
from .resampling import regular_clock, resample
from .tables import EVENT_COLUMNS, Table, read_table
from .writing import InputError

log = logging.getLogger(__name__)

EMBEDDED = Path("embedded")  # stands for the SkillCorner match that comes with the example


def load_footage(
    truth: Path | None = None,
    broadcast: Path | None = None,
    events: Path | None = None,
    *,
    scoring: bool = False,
) -> Match:
    """For `scoring`, a truth that comes with a broadcast keeps only its rows in play."""
    if broadcast == EMBEDDED and not (truth or events):
        return [Footage(broadcast=half) for half in load_match()]
    fullest = truth or broadcast
    if fullest is None:
        raise InputError("a match needs truth=FILE, broadcast=FILE or both")
    table = read_table(fullest)
    periods = read_log(read_table(events, EVENT_COLUMNS) if events else None, split_periods(table))
    filmed = split_periods(read_table(broadcast)) if truth and broadcast else None

    match = []
    for period, touches in periods:
        times, logged = regular_clock(period.tracking.times), touches if events else None
        tracking = resample(period.tracking, times) if truth else drop_wild(resample(period.tracking, times))
        if not scoring and np.isnan(tracking.ball).all():
            log.warning("%s has no ball in period %s: the smoother's guess stands in.", fullest, period.name)
            guessed = np.where(tracking.is_ball[:, None], smooth(tracking, touches), tracking.positions)
            tracking = replace(tracking, positions=guessed)
        if scoring and filmed:
            logged = logged or blur(derive_touches(tracking), np.random.default_rng(0))
            tracking = resample(_in_play(table, period), times)
        seen = _alongside(table, period, filmed, times) if filmed else None
        match.append(Footage(tracking, seen, logged) if truth else Footage(None, tracking, logged))
    return match


def load_result(result: Table, truth: Table) -> Iterator[tuple[np.ndarray, Task]]:
    """For each period of the truth, the result in its frames and columns, and its rows in play."""
    if "seen" in truth.rows and "seen" not in result.rows:
        raise truth.error("this has a 'seen' column, so it looks like the result. Give the result first")
    if "seen" not in result.rows and result.rows.x.isna().mean() > 0.1:
        raise result.error("many rows have no x and y. Give the output of reconstruct, not the broadcast")
    filled, seen = {period.name: period for period in split_periods(result)}, result.flags("seen", False)
    for period in split_periods(truth):
        rows = filled[period.name].rows_like(period) if period.name in filled else 0 * period.rows - 1
        yield result.results(rows), Task(period.tracking.keep(seen[rows]), NO_EVENTS, _in_play(truth, period))


def _in_play(table: Table, period: Period) -> Tracking:
    return period.tracking.keep(table.flags("in_play", default=True)[period.rows])


def _alongside(table: Table, truth: Period, filmed: list[Period], times: np.ndarray) -> Tracking:
    """The broadcast of the same period, in the truth's columns."""
    broadcast = next((period for period in filmed if period.name == truth.name), None)
    if broadcast is None:
        raise table.error(f"period {truth.name} is not in the broadcast")
    if strangers := [agent for agent in broadcast.agents if agent not in truth.agents]:
        raise table.error(f"period {truth.name} lacks {strangers[0]}, who is in the broadcast")
    regular, seen = (resample(each.tracking, times) for each in (truth, broadcast))
    positions = np.full_like(regular.positions, np.nan)
    positions[:, list(map(truth.agents.index, broadcast.agents))] = seen.positions
    misses = np.linalg.norm(positions - regular.positions, axis=-1)
    if not (misses < 5).sum() > np.isfinite(misses).sum() / 2:
        raise table.error(f"period {truth.name} differs from the broadcast: check the clocks and coordinates")
    return replace(regular, positions=positions).keep(regular.on_pitch)
