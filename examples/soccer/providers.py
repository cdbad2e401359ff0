"""Load providers' files through kloppy, and put back what it drops: who was really seen, and who played."""

import json
from collections.abc import Callable, Iterator
from inspect import signature
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pandas as pd
from kloppy import domain, hawkeye, io, pff, signality, skillcorner

from .files.writing import InputError

PERIOD_STARTS = {1: 0, 2: 2700, 3: 5400, 4: 6300, 5: 7200}  # s on the match's clock
UNSEEN = domain.PlayerData(None, other_data={"seen": False})


def _skillcorner(meta_data: Path, raw_data: Path, coordinates: str = "") -> Any:
    dataset = skillcorner.load(meta_data, raw_data, include_empty_frames=True, coordinates=coordinates)
    players = {player.player_id: player for team in dataset.metadata.teams for player in team.players}
    sheet = pd.DataFrame(next(_records(meta_data))["players"]).set_index("id")[["start_time", "end_time"]]
    spells = list((sheet.apply(pd.to_timedelta) / pd.Timedelta(seconds=1)).fillna(1e9).itertuples())
    half_time = max((f.timestamp.total_seconds() for f in dataset.frames if f.period.id == 1), default=0)
    for frame, record in _beside_records(dataset, raw_data, "frame"):
        if not record.get("ball_data", {}).get("is_detected", True):
            frame.ball_coordinates = None
        clock = PERIOD_STARTS[frame.period.id] + frame.timestamp.total_seconds()
        playing = {each["player_id"]: each.get("is_detected", True) for each in record.get("player_data", [])}
        playing = playing or {key: True for key, start, end in spells if start <= clock < end}
        found, named = frame.players_data, {players[str(key)]: seen for key, seen in playing.items()}
        if 2700 <= clock <= half_time:  # the sheet does not say which half these minutes are in
            named = {each: True for each in found if "anon" not in each.player_id} | named
        frame.players_data = {each: found.get(each, UNSEEN) if named[each] else UNSEEN for each in named}
    return dataset


def _pff(meta_data: Path, roster_meta_data: Path, raw_data: Path, coordinates: str = "") -> Any:
    dataset = pff.load_tracking(meta_data, roster_meta_data, raw_data, coordinates=coordinates)
    for frame, record in _beside_records(dataset, raw_data, "frameNum"):
        if (record.get("ballsSmoothed") or {}).get("visibility") == "ESTIMATED":
            frame.ball_coordinates = None
        for team in dataset.metadata.teams:
            for each in record.get(f"{team.ground.value}PlayersSmoothed") or []:
                player = team.get_player_by_jersey_number(each["jerseyNum"])
                if player and each.get("visibility") == "ESTIMATED":
                    frame.players_data[player] = UNSEEN
    return dataset


def _hawkeye(meta_data: Path, folder: Path, coordinates: str = "") -> Any:
    feeds = (sorted(folder.glob(f"*.samples.{kind}")) for kind in ("ball", "centroids"))
    return hawkeye.load(*feeds, meta_data, coordinates=coordinates)


def _signality(meta_data: Path, venue_information: Path, *raw_data: Path, coordinates: str = "") -> Any:
    return signality.load(meta_data, raw_data, venue_information, coordinates=coordinates)


# A loader is one of the above, or a name in kloppy.
TRACKING: dict[str, Callable[..., Any] | str] = {
    "hawkeye": _hawkeye,
    "metrica": "metrica.load_tracking_csv",
    "metrica-epts": "metrica.load_tracking_epts",
    "pff": _pff,
    "signality": _signality,
    "skillcorner": _skillcorner,
    **{name: f"{name}.load" for name in ("secondspectrum", "tracab")},
    **{name: f"{name}.load_tracking" for name in ("sportec", "statsperform")},
    "open-idsse": "sportec.load_open_tracking_data",
    "open-metrica": "metrica.load_open_data",
}
EVENTS = {
    **{name: f"{name}.load" for name in ("datafactory", "impect", "opta", "statsbomb", "wyscout")},
    **{name: f"{name}.load_event" for name in ("sportec", "statsperform")},
    "metrica-epts": "metrica.load_event",
    "open-idsse": "sportec.load_open_event_data",
}


def load(provider: str, *files: str | Path, events: bool = False) -> Any:
    """A kloppy dataset of tracking in centred metres, or of `events`. An open match takes its id."""
    loaders = EVENTS if events else TRACKING
    if (found := loaders.get(provider)) is None:
        hint = ", whose events go after --events, or with events=True" * (provider in EVENTS)
        raise InputError(f"the provider must be one of {', '.join(sorted(loaders))}, got {provider!r}{hint}")
    loader = resolve_name(f"kloppy.{found}") if isinstance(found, str) else found
    needed = [name for name, each in signature(loader).parameters.items() if each.default is each.empty]
    is_open, given = provider.startswith("open-"), " ".join(map(str, files))
    wanted = ["match_id"] if is_open else needed
    usage = f"{provider} takes {' '.join(wanted).upper()}"
    if len(files) < len(wanted) or (len(files) > len(wanted) and loader is not _signality):
        raise InputError(f"{usage}, got {len(files)} arguments")
    try:
        return loader(*files if is_open else map(Path, files), coordinates=None if events else "skillcorner")
    except Exception as error:  # kloppy lets through whatever its parsers raise
        raise InputError(f"kloppy could not read {given}: {error!r}. {usage}") from error


def _beside_records(dataset: Any, path: Path, key: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    frames = {frame.frame_id: frame for frame in dataset.frames}
    return ((frames[record[key]], record) for record in _records(path) if record[key] in frames)


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """The objects in JSON or JSON Lines, compressed or not."""
    with io.open_as_file(path) as file:
        first = file.readline()
        for chunk in chain([first], file) if first.rstrip().endswith(b"}") else [first + file.read()]:
            parsed = json.loads(chunk.strip() or "[]")
            yield from parsed if isinstance(parsed, list) else [parsed]
