"""Load providers' files through kloppy, and put back what it drops: who was really seen, and who played."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import kloppy.io
import pandas as pd
from kloppy import (
    datafactory,
    domain,
    hawkeye,
    impect,
    metrica,
    opta,
    pff,
    secondspectrum,
    signality,
    skillcorner,
    sportec,
    statsbomb,
    statsperform,
    tracab,
    wyscout,
)

from .files.writing import InputError

PERIOD_STARTS = {1: 0, 2: 45, 3: 90, 4: 105, 5: 120}  # minutes on the match's clock


def _skillcorner(meta_data: Path, raw_data: Path, **options: Any) -> Any:
    dataset = skillcorner.load(meta_data, raw_data, include_empty_frames=True, **options)
    raw, players = {each["frame"]: each for each in _records(raw_data)}, _by_id(dataset)
    sheet = pd.DataFrame(next(_records(meta_data))["players"]).set_index("id")[["start_time", "end_time"]]
    spells = list(sheet.apply(pd.to_timedelta).fillna(pd.Timedelta.max).itertuples(name=None))
    for frame in dataset.frames:
        record, period = raw[frame.frame_id], frame.period.id
        if not record.get("ball_data", {}).get("is_detected", True):
            frame.ball_coordinates = None
        clock = pd.Timedelta(minutes=PERIOD_STARTS[period]) + frame.timestamp
        clock = (
            min(clock, pd.Timedelta(seconds=2699)) if period == 1 else clock
        )  # added time is not half time
        playing = {each["player_id"]: each.get("is_detected", True) for each in record.get("player_data", [])}
        playing = playing or {key: True for key, start, end in spells if start <= clock < end}
        _keep(frame, {players[str(key)]: detected for key, detected in playing.items()})
    return dataset


def _pff(meta_data: Path, roster_meta_data: Path, raw_data: Path, **options: Any) -> Any:
    dataset = pff.load_tracking(meta_data, roster_meta_data, raw_data, **options)
    frames = {frame.frame_id: frame for frame in dataset.frames}
    for record in _records(raw_data):
        if (frame := frames.get(record["frameNum"])) is not None:
            if (record.get("ballsSmoothed") or {}).get("visibility") == "ESTIMATED":
                frame.ball_coordinates = None
            estimated = {
                (ground, int(each["jerseyNum"]))
                for ground in ("home", "away")
                for each in record.get(f"{ground}PlayersSmoothed") or []
                if each.get("visibility") == "ESTIMATED"
            }
            _keep(frame, {p: (p.team.ground.value, p.jersey_no) not in estimated for p in frame.players_data})
    return dataset


def _hawkeye(meta_data: Path, folder: Path, **options: Any) -> Any:
    feeds = (sorted(folder.glob(f"*.samples.{kind}")) for kind in ("ball", "centroids"))
    return hawkeye.load(*feeds, meta_data, **options)


def _signality(meta_data: Path, venue_information: Path, *raw_data: Path, **options: Any) -> Any:
    return signality.load(meta_data, raw_data, venue_information, **options)


TRACKING: dict[str, Callable[..., Any]] = {
    "hawkeye": _hawkeye,
    "metrica": metrica.load_tracking_csv,
    "metrica-epts": metrica.load_tracking_epts,
    "pff": _pff,
    "secondspectrum": secondspectrum.load,
    "signality": _signality,
    "skillcorner": _skillcorner,
    "sportec": sportec.load_tracking,
    "statsperform": statsperform.load_tracking,
    "tracab": tracab.load,
    "open-idsse": partial(sportec.load_open_tracking_data, only_alive=False),
    "open-metrica": metrica.load_open_data,
}
EVENTS: dict[str, Callable[..., Any]] = {
    "datafactory": datafactory.load,
    "impect": impect.load,
    "metrica-epts": metrica.load_event,
    "opta": opta.load,
    "sportec": sportec.load_event,
    "statsbomb": statsbomb.load,
    "statsperform": statsperform.load_event,
    "wyscout": wyscout.load,
    "open-idsse": sportec.load_open_event_data,
}


def load(provider: str, *files: str | Path, events: bool = False) -> Any:
    """A kloppy dataset of tracking in centred metres, or of `events`. An open match takes its id."""
    loaders = EVENTS if events else TRACKING
    if provider not in loaders:
        raise InputError(f"the provider must be one of {', '.join(loaders)}, got {provider!r}")
    is_open, parameters = provider.startswith("open-"), signature(loaders[provider]).parameters.values()
    wanted = (
        ["match_id"]
        if is_open
        else [p.name for p in parameters if p.default is p.empty and p.name != "options"]
    )
    if len(files) < len(wanted) or (len(files) > len(wanted) and provider != "signality"):
        raise InputError(f"{provider} takes {' '.join(wanted).upper()}, got {len(files)} arguments")
    try:
        return loaders[provider](
            *files if is_open else map(Path, files), coordinates=None if events else "skillcorner"
        )
    except Exception as error:  # kloppy lets through whatever its parsers raise
        raise InputError(
            f"kloppy could not read {' '.join(map(str, files))} as {provider}: {error!r}"
        ) from error


def _keep(frame: Any, detected: dict[Any, bool]) -> None:
    """The frame gets these players, and those who were not detected get no coordinates."""
    unseen, found = domain.PlayerData(None), frame.players_data
    frame.players_data = {
        player: found.get(player, unseen) if seen else unseen for player, seen in detected.items()
    }


def _by_id(dataset: Any) -> dict[str, Any]:
    return {player.player_id: player for team in dataset.metadata.teams for player in team.players}


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """The objects in JSON or JSON Lines, compressed or not."""
    with kloppy.io.open_as_file(path) as file:
        text = file.read()
    for chunk in text.splitlines() if text.lstrip().partition(b"\n")[0].rstrip().endswith(b"}") else [text]:
        parsed = json.loads(chunk or "[]")
        yield from parsed if isinstance(parsed, list) else [parsed]
