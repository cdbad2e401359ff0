"""Fill in a broadcast: a table, a data frame, a kloppy dataset or arrays."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from .checkpoints import SHIPPED, load_model
from .files.event_logs import read_log
from .files.outliers import drop_contradictions
from .files.periods import Period, split_periods
from .files.resampling import back_to_sightings, regular_clock, resample
from .files.tables import EVENT_COLUMNS, TRACKING_COLUMNS, read_table
from .inference import reconstruct
from .ours import laws
from .recipes import Recipe
from .tracking import Events, Tracking

log = logging.getLogger(__name__)

NAMES = ["agent", "team", "role"]
ADDED = ["rejected", "radius", "seen"]
SUSPICIOUS_ABSENCE = 180.0  # s


def fill(tracking: Any, events: Any = None, checkpoint: Path | str = SHIPPED) -> pd.DataFrame:
    """From paths, data frames or kloppy datasets, return the tracking's rows and any that were left out."""
    model, recipe = load_model(Path(checkpoint))
    table = read_table(_as_rows(tracking, None))
    if taken := [name for name in ADDED[::-1] if name in table.rows]:
        raise table.error(f"there is a {taken[0]!r} column already. Give the broadcast itself, or rename it")
    periods = split_periods(table)
    logged = None if events is None else read_table(_as_rows(events, table.rows), EVENT_COLUMNS)

    rows, added = table.rows, []
    for name in rows.columns.intersection(["period", "frame", "number"]) if table.unit == "line" else []:
        if pd.Series(rows[name].unique()).str.fullmatch("|0|[1-9][0-9]{0,17}").all():  # read as text
            rows[name] = rows[name].replace("", None).astype("int64[pyarrow]").astype("Int64")
    values = np.zeros((len(rows), 5))  # x, y and the added columns
    for period, touches in read_log(logged, periods):
        _warn_of_absences(period)
        given, trusted = period.tracking, drop_contradictions(period.tracking)
        result = _fill(trusted, touches, model, recipe)
        result[..., 2] += np.nan_to_num(np.linalg.norm(result[..., :2] - given.positions, axis=-1))
        result[~given.on_pitch] = np.nan
        flags = given.seen & ~trusted.seen, given.seen & given.on_pitch
        cells = np.dstack([result[..., :2].round(3), flags[0], result[..., 2].round(2), flags[1]])
        listed, new = period.rows >= 0, given.on_pitch & (period.rows < 0)
        values[period.rows[listed]] = cells[listed]
        if new.any():
            added.append(_assign(_new_rows(rows, period, new), cells[new]))
    values[:, :2] = np.where(values[:, 4:], rows[["x", "y"]], values[:, :2])
    rows = _assign(rows, values)
    return (_merge(rows, pd.concat(added)) if added else rows).reset_index(drop=True)


def fill_tracking(tracking: Tracking, events: Events, model: nn.Module, recipe: Recipe) -> np.ndarray:
    """Return (time, agents, 2) on the tracking's own clock, through every sighting."""
    filled = _fill(drop_contradictions(tracking), events, model, recipe)[..., :2]
    return np.where(tracking.seen[..., None], tracking.positions, filled)


def _fill(trusted: Tracking, events: Events, model: nn.Module, recipe: Recipe) -> np.ndarray:
    times = regular_clock(trusted.times)
    result = back_to_sightings(reconstruct(model, recipe, resample(trusted, times), events), times, trusted)
    laws.enforce(result[..., :2], trusted, recipe.readable(events))
    return result


def _as_rows(source: Any, tracking: pd.DataFrame | None) -> Path | pd.DataFrame:
    if isinstance(source, str | Path | pd.DataFrame):
        return Path(source) if isinstance(source, str) else source
    from . import datasets  # kloppy is slow to import

    return datasets.tracking_rows(source) if tracking is None else datasets.event_rows(source, tracking)


def _warn_of_absences(period: Period) -> None:
    tracking, names = period.tracking, np.array(period.agents)[:, 1]
    if not tracking.seen[:, ~tracking.is_ball].any():
        log.warning("Period %s: no player is ever seen, so its positions mean nothing.", period.name)
    if benched := ", ".join(names[((period.rows >= 0) & ~tracking.on_pitch).any(axis=0)]):
        log.warning("Period %s: these agents have no position while not playing: %s.", period.name, benched)
    lately = tracking.times > tracking.times[-1] - SUSPICIOUS_ABSENCE
    vanished = tracking.on_pitch[lately].all(axis=0) & ~tracking.seen[lately].any(axis=0)
    if lost := ", ".join(names[vanished & tracking.is_outfield & tracking.seen.any(axis=0)]):
        log.warning("Period %s: unseen for the last 3 minutes, but not logged off: %s.", period.name, lost)


def _assign(rows: pd.DataFrame, values: np.ndarray) -> pd.DataFrame:
    rows = rows.assign(**dict(zip(["x", "y", *ADDED], values.T, strict=True)))
    return rows.astype({"rejected": np.int8, "seen": np.int8})


def _new_rows(rows: pd.DataFrame, period: Period, wanted: np.ndarray) -> pd.DataFrame:
    """Each takes its names from another row of its agent, and its frame's id from the rows around it."""
    examples, times = period.rows.max(axis=0), period.tracking.times
    names = rows[["period", *NAMES, *rows.columns.intersection(["name", "number"])]]
    names = names.iloc[np.where(examples < 0, examples.max(), examples)]
    if examples.min() < 0:
        names = names.astype(dict.fromkeys(names.columns[1:], object) | dict.fromkeys(NAMES, "str"))
        names.iloc[examples.argmin(), 1:] = ["ball"] * 3 + [None] * (names.shape[1] - 4)
    frames, agents = np.nonzero(wanted)
    new = names.iloc[agents].assign(time=times[frames])
    if "frame" in rows:
        listed = period.rows.max(axis=1)
        ids = pd.to_numeric(rows.frame.iloc[listed], errors="coerce").astype(float).where(listed >= 0)
        new["frame"] = ids.set_axis(times).interpolate("index").round().astype("Int64").array[frames]
    return new


def _merge(rows: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    """Order by period and time. The user's other columns keep their types, and are empty in the new rows."""
    others = rows.columns.difference([*TRACKING_COLUMNS, *ADDED])
    nullable = rows[others].select_dtypes(["integer", "bool"]).convert_dtypes().dtypes
    rows = rows.astype(nullable.to_dict() | added.dtypes[NAMES].to_dict())
    merged = pd.concat([rows, added.reindex(columns=rows.columns).astype(rows.dtypes.to_dict())])
    return merged.iloc[np.lexsort((merged.time, pd.factorize(merged.period, sort=True)[0]))]
