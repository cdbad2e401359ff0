"""From kloppy's datasets to the tables, and back."""

import logging
from collections.abc import Iterator
from dataclasses import replace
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
    """A row for the ball and each named player of each frame. One whose coordinates are None is unseen."""
    dataset = _centred(dataset, domain.TrackingDataset)
    frames = [frame for frame in dataset.frames if frame.period and frame.period.id < 5]  # 5 is a shoot-out
    if not frames:
        raise InputError("kloppy found no frames of play")
    players = [each for each in _players(dataset) if "anon" not in each.player_id]
    columns = {player: column for column, player in enumerate(players)} | {"ball": -1}
    starters = dict.fromkeys(player for player in players if player.starting)
    is_start = len(starters) == 22 and frames[0].period.id == 1 and frames[0].timestamp.total_seconds() < 1
    index, column, x, y = np.fromiter(
        (
            (index, columns[agent], *_xy(point))
            for index, frame in enumerate(frames)
            for agent, point in (
                (starters if is_start and index == 0 else {})
                | {player: data.coordinates for player, data in frame.players_data.items() if _is_on(data)}
                | {"ball": frame.ball_coordinates}
            ).items()
            if agent in columns
        ),
        (float, 4),
    ).T
    if dataset.metadata.provider.value in ("skillcorner", "pff") and np.isfinite(x[column >= 0]).all():
        log.warning("kloppy passes a provider's estimates as sightings. `providers.load` leaves them out.")

    names = [(p.player_id, p.full_name, p.jersey_no, p.team.ground.value, _role(p)) for p in players]
    agents = pd.DataFrame([*names, ("ball", "ball", None, "ball", "ball")]).astype({2: "Int64"})
    moments = pd.DataFrame(
        (frame.period.id, frame.timestamp.total_seconds(), frame.frame_id) for frame in frames
    )
    places = pd.DataFrame({"x": x, "y": y * _y_sign(dataset)})
    parts = moments.iloc[index.astype(int)], agents.iloc[column.astype(int)], places
    rows = pd.concat([part.reset_index(drop=True) for part in parts], axis="columns")
    rows.columns = pd.Index(["period", "time", "frame", "agent", "name", "number", "team", "role", "x", "y"])
    rows.attrs = {"provider": dataset.metadata.provider.value, "pitch": _pitch(dataset)}
    return rows


def event_rows(dataset: Any, tracking: pd.DataFrame) -> pd.DataFrame:
    """The events on the axes of the `tracking` rows, with those rows' names for the teams and players."""
    dataset = _centred(dataset, domain.EventDataset, tracking.attrs.get("pitch"))
    orientation, own_axes = dataset.metadata.orientation, dataset.metadata.provider.value
    turn = orientation == domain.Orientation.ACTION_EXECUTING_TEAM or (
        orientation != domain.Orientation.NOT_SET and own_axes != tracking.attrs.get("provider")
    )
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
    rows = filled.dropna(subset=["x", "frame"]).assign(y=lambda rows: rows.y * _y_sign(like))
    found: dict[tuple[int, int], dict] = {}
    for period, frame, agent, x, y, radius, seen in zip(
        *(rows[name].tolist() for name in ("period", "frame", "agent", "x", "y", "radius", "seen")),
        strict=True,
    ):
        data = domain.PlayerData(domain.Point(x, y), other_data={"radius": radius, "seen": bool(seen)})
        found.setdefault((period, frame), {})[players.get(str(agent), "ball")] = data

    def filled_in(frame: Any) -> Any:
        agents = found.get((frame.period and frame.period.id, frame.frame_id))
        if agents is None:
            return replace(frame)
        ball, old = agents.pop("ball"), frame.players_data
        for player in agents.keys() & old.keys():
            if agents[player].other_data["seen"]:
                agents[player] = replace(
                    old[player], other_data=old[player].other_data | agents[player].other_data
                )
        place = frame.ball_coordinates if ball.other_data["seen"] else ball.coordinates
        about = frame.other_data | {f"ball_{name}": value for name, value in ball.other_data.items()}
        return replace(frame, players_data=agents, ball_coordinates=place, other_data=about)

    result = domain.TrackingDataset(list(map(filled_in, centred.frames)), centred.metadata)
    return result.transform(to_coordinate_system=like.metadata.coordinate_system)


def _centred(dataset: Any, kind: Any, pitch: tuple[float, float] | None = None) -> Any:
    """In metres from the centre spot, with y upwards, and on axes that do not turn with possession."""
    if not isinstance(dataset, kind):
        raise InputError(
            f"wanted a path, a data frame or a kloppy {kind.__name__}, got {type(dataset).__name__}"
        )
    if dataset.metadata.coordinate_system is None:
        raise InputError("the provider's files do not give the size of the pitch. Add it to their metadata")
    if dataset.metadata.orientation == domain.Orientation.BALL_OWNING_TEAM:
        raise InputError("the dataset turns with possession. Give it as it was before that transformation")
    wanted = domain.SkillCornerCoordinateSystem(*pitch or _pitch(dataset))
    is_centred = dataset.metadata.coordinate_system == wanted
    return dataset if is_centred else dataset.transform(to_coordinate_system=wanted)


def _match_players(events: Any, tracking: pd.DataFrame) -> tuple[dict, dict]:
    """The tracking's team and agent for each of the log's: by shirt number, or by name if it has none."""
    squad = tracking.dropna(subset="team").drop_duplicates(["team", "agent"])
    squad = squad[as_labels(squad.team) != "ball"]
    keys = shirt_numbers(squad), as_labels(squad["name" if "name" in squad else "agent"])
    known = {
        (team, key): agent
        for each in keys
        for team, key, agent in zip(squad.team, each, squad.agent, strict=True)
    }
    players = _players(events)
    names = as_labels(pd.Series([player.full_name for player in players]))

    def matches(teams: dict) -> dict:
        found = (
            known.get((teams[p.team], name), known.get((teams[p.team], p.jersey_no)))
            for p, name in zip(players, names, strict=True)
        )
        return {player: agent for player, agent in zip(players, found, strict=True) if agent is not None}

    labels = [*sorted(squad.team.unique(), key=lambda team: str(team).casefold() != "home"), None][:2]
    ways = (dict(zip(events.metadata.teams, labels[::way], strict=True)) for way in (1, -1))
    teams = max(ways, key=lambda teams: len(matches(teams)))
    agents = matches(teams)
    if lost := {event.player for event in events.events if event.player and event.player not in agents}:
        log.warning(
            "%d players of the events, such as %s, match none in the tracking.",
            len(lost),
            min(map(str, lost)),
        )
    return teams, agents


def _kinds(event: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(event, domain.SubstitutionEvent):
        yield from (("player off", event.player), ("player on", event.replacement_player))
    else:
        card = getattr(event, "card_type", None)
        yield CARDS[card.value] if card else event.event_name, event.player


def _moment(event: Any) -> tuple[int, float]:
    """Metrica's events may name a period that has ended."""
    period, time = event.period, event.timestamp
    while event.dataset.metadata.provider.value == "metrica" and (following := period.next_period):
        if time < following.start_timestamp - period.start_timestamp:
            break
        period, time = following, time - (following.start_timestamp - period.start_timestamp)
    return period.id, time.total_seconds()


def _place(event: Any) -> tuple[float, float]:
    """kloppy puts Sportec's events where they end. Their source is on the file's axes, from a corner."""
    raw, place = event.raw_event, _xy(event.coordinates)
    if not (isinstance(raw, dict) and {"X-Source-Position", "X-Position"} <= raw.keys()):
        return place
    centre = np.divide(_pitch(event.dataset), 2)
    end, source = (
        np.array([raw[f"{axis}-{key}"] for axis in "XY"], float) for key in ("Position", "Source-Position")
    )
    return tuple(place + (source - end) * (-1 if (end - centre) @ place < 0 else 1))


def _is_on(data: Any) -> bool:
    """Some providers give NaN for those on the bench."""
    return data.coordinates is None or not np.isnan(_xy(data.coordinates)[0])


def _xy(point: Any) -> tuple[float, float]:
    return (np.nan, np.nan) if point is None or point.x is None else (point.x, point.y)


def _y_sign(dataset: Any) -> int:
    """kloppy turns Metrica's CSV files upside down. Only in those does it name players by their ground."""
    is_csv = dataset.metadata.provider.value == "metrica" and _players(dataset)[0].player_id.startswith(
        "home_"
    )
    return -1 if is_csv else 1


def _players(dataset: Any) -> list:
    return [player for team in dataset.metadata.teams for player in team.players]


def _pitch(dataset: Any) -> tuple[float, float]:
    pitch = dataset.metadata.pitch_dimensions
    return pitch.pitch_length or float(PITCH_SIZE[0]), pitch.pitch_width or float(PITCH_SIZE[1])


def _role(player: Any) -> str:
    role = str(player.starting_position).lower()
    return "outfield" if role in ("none", "unknown") else role
