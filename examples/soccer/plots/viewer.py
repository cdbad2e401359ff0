"""Draw a moment or a passage of a filled table."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..files.event_logs import read_log
from ..files.periods import Period, split_periods
from ..files.tables import Table
from ..files.writing import InputError
from ..task import Task
from ..tracking import FRAME_RATE, nearest_frames
from .pitch import draw_passage

LONGEST_ANIMATION = 180.0  # s; all of a GIF's frames are held in memory


def plot_result(
    result: Table,
    truth: Table | None,
    events: Table | None,
    out: Path,
    period: str | None,
    time: float,
    until: float | None,
) -> None:
    """Draw a moment of a period, or animate from there `until` another."""
    if until is not None and not 0 < until - time <= LONGEST_ANIMATION:
        raise InputError(f"--until must be later than --time, by at most {LONGEST_ANIMATION:g} s")
    periods = split_periods(result)
    shown = _period_at(result, periods, period, time)
    teams = sorted({team for each in periods for team, _ in each.agents} - {"ball"}, reverse=True)
    colours = [0 if team == "ball" else 2 * teams.index(team) - 1 for team, _ in shown.agents]
    tracking = replace(shown.tracking, sides=np.array(colours), on_pitch=shown.tracking.seen)
    answers = tracking.keep(np.array(False))
    if truth is not None:
        rows = _period_at(truth, split_periods(truth), shown.name, time).rows_like(shown)
        answers = replace(tracking, positions=truth.results(rows)[..., :2])
    touches = read_log(events, periods)[periods.index(shown)][1]
    task = Task(tracking.keep(result.flags("seen", default=True)[shown.rows]), touches, answers)

    moments = np.arange(time, (time if until is None else until) + 1e-6, 1 / FRAME_RATE)
    frames = np.unique(nearest_frames(moments, tracking.times))
    title = " v ".join(f"{team} ({colour})" for team, colour in zip(teams, ("red", "blue"), strict=False))
    draw_passage(task, result.results(shown.rows), frames, f"{title}, period {shown.name}", out)


def _period_at(table: Table, periods: list[Period], name: str | None, time: float) -> Period:
    spans = {period: period.tracking.times[[0, -1]] for period in periods}
    named = (period for period in periods if (name or period.name).casefold() == period.name)
    if len(found := [period for period in named if spans[period][0] <= time <= spans[period][1]]) != 1:
        listed = "; ".join(f"period {each.name} runs from {a:g} to {b:g} s" for each, (a, b) in spans.items())
        problem = "is in several periods, so give --period" if found else "is not there"
        raise table.error(f"{time:g} s{f' of period {name}' if name else ''} {problem}: {listed}")
    return found[0]
