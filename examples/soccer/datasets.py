"""From kloppy's datasets to the tables, and back."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from math import isnan
from typing import Any

import numpy as np
import pandas as pd
from kloppy import domain

from .files.periods import shirt_numbers
from .files.tables import EVENT_COLUMNS, as_labels
from .files.writing import InputError
from .tracking import PITCH_SIZE

log = logging.getLogger(__name__)

CARDS = {"FIRST_YELLOW": "yellow card", "SECOND_YELLOW": "second yellow card", "RED": "red card"}


def tracking_rows(dataset: Any) -> pd.DataFrame:
    """A row for the ball and for each named player of each frame."""
    dataset = _centred(dataset, domain.TrackingDataset)
    frames = [frame for frame in dataset.frames if frame.period and frame.period.id < 5]  # 5 is a shoot-out
    if not frames:
        raise InputError("kloppy found no frames of play")
    players = [each for each in _players(dataset) if "anon" not in each.player_id]
    index, column, x, y = np.fromiter(_cells(frames, players), (float, 4)).T
    if dataset.metadata.provider.value in ("skillcorner", "pff") and np.isfinite(x[column >= 0]).all():
        log.warning("kloppy passes a provider's estimates as sightings. `providers.load` leaves them out.")

    names = [(p.player_id, p.full_name, p.jersey_no, p.team.ground.value, _role(p)) for p in players]
    agents = pd.DataFrame([*names, ("ball", "ball", None, "ball", "ball")]).astype({2: "Int64"})
    moments = pd.DataFrame((*_moment(frame), frame.frame_id) for frame in frames)
    parts = moments.iloc[index.astype(int)], agents.iloc[column.astype(int)]
    rows = pd.concat([part.reset_index(drop=True) for part in parts], axis="columns")
    rows = rows.set_axis(["period", "time", "frame", "agent", "name", "number", "team", "role"], axis=1)
    rows.attrs = {"axes": _axes(dataset), "pitch": _pitch(dataset)}
    return rows.assign(x=x, y=y * _y_sign(dataset))


def _cells(frames: list, players: list) -> Iterator[tuple[int, int, float, float]]:
    """The starters are in a match's first frame. One with no place is on the bench, unless marked."""
    columns = {player.player_id: column for column, player in enumerate(players)}
    starters = [player for player in players if player.starting]
    if len(starters) == 22 and _moment(frames[0]) < (1, 1):
        absent = (player for player in starters if player not in frames[0].players_data)
        yield from ((0, columns[player.player_id], np.nan, np.nan) for player in absent)
    for index, frame in enumerate(frames):
        for player, data in frame.players_data.items():
            x, y = _xy(data.coordinates if data.other_data.get("seen", True) else None)
            if player.player_id in columns and (not isnan(x) or "seen" in data.other_data):
                yield index, columns[player.player_id], x, y
        yield index, -1, *_xy(frame.ball_coordinates if frame.other_data.get("ball_seen", True) else None)


def event_rows(dataset: Any, tracking: pd.DataFrame) -> pd.DataFrame:
    """The events on the axes of the `tracking` rows, with those rows' names for the teams and players."""
    dataset = _centred(dataset, domain.EventDataset, tracking.attrs.get("pitch", PITCH_SIZE.tolist()))
    (provider, orientation), axes = _axes(dataset), tracking.attrs.get("axes")
    shares_axes = axes in ((provider, orientation), (provider, "not-set")) or orientation == "not-set"
    turn = orientation == "action-executing-team" or not shares_axes
    if turn:
        dataset = dataset.filter(lambda event: event.team is not None and event.period.id < 5)
        dataset = dataset.transform(to_orientation="STATIC_HOME_AWAY")
    teams, agents = _match_players(dataset, tracking)
    rows = pd.DataFrame(
        [
            (*_moment(event), kind, agents.get(player), teams.get(event.team), *_place(event))
            for event in dataset.events
            for kind, player in _kinds(event)
        ],
        columns=list(EVENT_COLUMNS),
    )
    if turn:  # the home team now attacks to the right, as it does in the tracking if it stands to the left
        depths = tracking.groupby(["period", "team"]).x.mean().unstack().reindex(columns=list(teams.values()))
        leads = depths.iloc[:, 0] - depths.iloc[:, 1]
        is_right = as_labels(rows.period).isin(as_labels(leads.index[leads > 0].to_series()))
        rows.loc[is_right, ["x", "y"]] *= -1
    return rows.assign(agent=rows.agent.convert_dtypes())


def to_kloppy(filled: pd.DataFrame, like: Any) -> Any:
    """The dataset `like`, with the positions that `fill` gave it. `other_data` has each radius and `seen`."""
    centred, players = _centred(like, domain.TrackingDataset), {p.player_id: p for p in _players(like)}
    is_filled = isinstance(filled, pd.DataFrame) and {"frame", "radius", "seen"} <= {*filled}
    if not is_filled or {*map(str, filled.agent.unique())} - {"ball", *players}:
        raise InputError("wanted the data frame that `fill` returned for this dataset")
    rows = filled.dropna(subset=["x", "frame"]).assign(y=lambda rows: rows.y * _y_sign(like))
    found: dict[tuple, dict] = {}
    for row in rows.itertuples():
        about = {"radius": row.radius, "seen": bool(row.seen)}
        found.setdefault((row.period, row.frame), {})[str(row.agent)] = domain.Point(row.x, row.y), about

    def filled_in(frame: Any) -> Any:
        if not (agents := found.get((frame.period and frame.period.id, frame.frame_id))):
            return replace(frame)
        (ball, about), data = agents.pop("ball"), {}
        for agent, (place, more) in agents.items():
            old = (more["seen"] and frame.players_data.get(players[agent])) or domain.PlayerData(place)
            data[players[agent]] = replace(old, other_data=old.other_data | more)
        other = frame.other_data | {f"ball_{name}": value for name, value in about.items()}
        ball = frame.ball_coordinates if about["seen"] else ball
        return replace(frame, players_data=data, ball_coordinates=ball, other_data=other)

    result = domain.TrackingDataset(list(map(filled_in, centred.frames)), centred.metadata)
    return result.transform(to_coordinate_system=like.metadata.coordinate_system)


def _centred(dataset: Any, kind: Any, pitch: tuple[float, float] | None = None) -> Any:
    """In metres from the centre spot, with y upwards, and on axes that do not turn with possession."""
    if not isinstance(dataset, kind):
        raise InputError(f"wanted a kloppy {kind.__name__}, got {type(dataset).__name__}")
    if dataset.metadata.coordinate_system is None:
        raise InputError("the provider's files do not give the size of the pitch. Add it to their metadata")
    turns_with, is_tracking = dataset.metadata.orientation.value, kind is domain.TrackingDataset
    if turns_with == "ball-owning-team" or (turns_with == "action-executing-team" and is_tracking):
        raise InputError("the dataset turns with possession. Give it as it was before that transformation")
    wanted = domain.SkillCornerCoordinateSystem(*pitch or _pitch(dataset))
    is_centred = dataset.metadata.coordinate_system == wanted
    return dataset if is_centred else dataset.transform(to_coordinate_system=wanted)


def _match_players(events: Any, tracking: pd.DataFrame) -> tuple[dict, dict]:
    """The tracking's team and agent for each of the log's: by shirt number, or by name if it has none."""
    squad = tracking.drop_duplicates(["team", "agent"])
    squad = squad[(squad.filter(["team", "agent", "role"]).apply(as_labels) != "ball").all(axis=1)]
    known, players = dict[tuple, Any](), _players(events)
    for keys in shirt_numbers(squad), as_labels(squad["name" if "name" in squad else "agent"]):
        known |= dict(zip(zip(squad.team, keys, strict=True), squad.agent, strict=True))
    names = dict(zip(players, as_labels(pd.Series(map(str, players))), strict=True))

    def matches(teams: dict) -> list[tuple]:
        keys = ((p, (teams[p.team], key)) for p in players for key in (names[p], p.jersey_no))
        return [(player, known[key]) for player, key in keys if key in known]

    def agreement(teams: dict) -> tuple[int, ...]:
        called = [(team, str(label).casefold()) for team, label in teams.items()]
        by_name = sum(label in (team.name.casefold(), str(team.team_id).casefold()) for team, label in called)
        return by_name, len(matches(teams)), sum(label == team.ground.value for team, label in called)

    labels = [*squad.team.unique(), None][:2]
    one, other = (dict(zip(events.metadata.teams, labels[::way], strict=True)) for way in (1, -1))
    if agreement(one) == agreement(other):
        raise InputError("nothing tells which of the tracking's teams is which. Call them home and away")
    agents = dict(matches(teams := max(one, other, key=agreement)))
    if lost := {str(event.player) for event in events.events if event.player and event.player not in agents}:
        log.warning("Players of the log are not in the tracking: %s. Is it the same match?", sorted(lost))
    return teams, agents


def _kinds(event: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(event, domain.SubstitutionEvent):
        yield from (("player off", event.player), ("player on", event.replacement_player))
        return
    card, raw = getattr(event, "card_type", None), _raw(event)
    yield CARDS[card.value] if card else event.event_name, event.player
    # kloppy drops the red cards of Wyscout's version 3, and the colour of Metrica's.
    if (raw.get("infraction") or {}).get("redCard") or "'RED'" in str(raw.get("subtypes")):
        yield "red card", event.player


def _moment(record: Any) -> tuple[int, float]:
    """Metrica's events may name a period that has ended."""
    period, time = record.period, record.timestamp
    if isinstance(record, domain.Event) and record.dataset.metadata.provider.value == "metrica":
        while (later := period.next_period) and period.start_timestamp + time >= later.start_timestamp:
            period, time = later, period.start_timestamp + time - later.start_timestamp
    return period.id, time.total_seconds()


def _place(event: Any) -> tuple[float, float]:
    """kloppy puts Sportec's events where they end. Their source is on the file's axes, from a corner."""
    raw, place = _raw(event), _xy(event.coordinates)
    if not {"X-Source-Position", "X-Position"} <= raw.keys():
        return place
    end, source = np.array([[raw[f"{xy}-{key}Position"] for xy in "XY"] for key in ("", "Source-")], float)
    is_turned = (end - np.divide(_pitch(event.dataset), 2)) @ place < 0
    return tuple(place + (source - end) * (-1 if is_turned else 1))


def _raw(event: Any) -> dict:
    return event.raw_event if isinstance(event.raw_event, dict) else {}


def _xy(point: Any) -> tuple[float, float]:
    return (np.nan, np.nan) if point is None or point.x is None else (point.x, point.y)


def _y_sign(dataset: Any) -> int:
    """kloppy turns Metrica's CSV files upside down. Only in those does it name players by their ground."""
    first = _players(dataset)[0].player_id
    return -1 if dataset.metadata.provider.value == "metrica" and first.startswith("home_") else 1


def _players(dataset: Any) -> list:
    return [player for team in dataset.metadata.teams for player in team.players]


def _axes(dataset: Any) -> tuple[str, str]:
    return dataset.metadata.provider.value, dataset.metadata.orientation.value


def _pitch(dataset: Any) -> tuple[float, float]:
    pitch = dataset.metadata.pitch_dimensions
    return pitch.pitch_length or float(PITCH_SIZE[0]), pitch.pitch_width or float(PITCH_SIZE[1])


def _role(player: Any) -> str:
    role = str(player.starting_position).lower()
    return "outfield" if role in ("none", "unknown") else role
