"""`convert` and the notebook's calls, on the files that come with kloppy. They replace the downloads."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from kloppy import metrica, skillcorner, sportec, statsbomb, statsperform, tracab

from examples.soccer import providers
from examples.soccer.checkpoints import load_model
from examples.soccer.datasets import event_rows, to_kloppy, tracking_rows
from examples.soccer.filling import fill
from examples.soccer.skillcorner import SAMPLES
from tests.support.soccer_files import run

TRACKING = {
    "hawkeye": "hawkeye_meta.json .",
    "metrica": "metrica_home.csv metrica_away.csv",
    "metrica-epts": "epts_metrica_metadata.xml epts_metrica_tracking.txt",
    "pff": "pff_metadata_10517.json pff_rosters_10517.json pff_10517.jsonl",
    "secondspectrum": "second_spectrum_fake_metadata.xml second_spectrum_fake_data.jsonl",
    "signality": "signality_meta_data.json signality_venue_information.json "
    "signality_p1_raw_data_subset.json",
    "skillcorner": "skillcorner_meta_data.json skillcorner_v3_raw_data.jsonl",
    "sportec": "sportec_meta.xml sportec_positional.xml",
    "statsperform": "statsperform_tracking_ma1.xml statsperform_tracking_ma25.txt",
    "tracab": "tracab_meta.xml tracab_raw.dat",
}
EVENTS = {
    "datafactory": "datafactory_events.json",
    "impect": "impect_events.json impect_lineups.json",
    "metrica-epts": "metrica_events.json epts_metrica_metadata.xml",
    "opta": "opta_f7.xml opta_f24.xml",
    "sportec": "sportec_events.xml sportec_meta.xml",
    "statsbomb": "statsbomb_event.json statsbomb_lineup.json",
    "statsperform": "statsperform_event_ma1.json statsperform_event_ma3.json",
    "wyscout": "wyscout_events_v3.json",
}
XY = ["x", "y"]
pytestmark = pytest.mark.filterwarnings("ignore:::kloppy", "ignore:The pitch dimensions")


def paths(provider, files=TRACKING):
    return [SAMPLES / name for name in files[provider].split()]


def converted(folder, *arguments):
    run("convert", *arguments, "--out", folder)
    return pd.read_csv(folder / "tracking.csv.gz", dtype={"agent": str})


@pytest.mark.parametrize("provider", TRACKING)
def test_each_providers_tracking_becomes_a_table(provider, tmp_path):
    rows = converted(tmp_path, provider, *paths(provider))
    assert set(rows.team) == {"home", "away", "ball"}
    assert rows[rows.team != "ball"][["frame", "name", "number"]].notna().all(axis=None)
    assert rows.x.abs().max() > 20
    if provider not in ("secondspectrum", "tracab"):  # their samples' frames are too far apart to fill
        result = fill(tmp_path / "tracking.csv.gz")
        assert (result[XY].dropna().abs() < [65, 45]).all(axis=None)
        assert result.frame.notna().all()
        assert result.x.notna().mean() > 0.9


@pytest.mark.parametrize(
    ("provider", "agent", "position"),
    [
        ("sportec", "DFL-OBJ-002G3I", (0.35, -25.26)),
        ("metrica", "home_11", ((0.00082 - 0.5) * 105, (0.5 - 0.48238) * 68)),  # the file's y points down
        ("pff", "ball", (np.nan, np.nan)),  # an estimate
    ],
)
def test_positions_are_the_files_own(provider, agent, position, tmp_path):
    rows = converted(tmp_path, provider, *paths(provider))
    assert tuple(rows[rows.agent == agent].iloc[0][XY]) == pytest.approx(position, abs=0.01, nan_ok=True)


def test_players_with_no_place_get_no_row():
    dataset = metrica.load_tracking_epts(*paths("metrica-epts"))
    player = dataset.metadata.teams[0].players[3]
    for frame in dataset.frames:
        frame.players_data[player].coordinates = None
    assert player.player_id not in set(tracking_rows(dataset).agent)


def test_estimates_are_not_sightings(tmp_path, caplog):
    assert converted(tmp_path, "skillcorner", *paths("skillcorner")).query("team != 'ball'").x.count() == 54
    frames = [json.loads(line) for line in paths("pff")[2].open()]
    listed = [
        each for frame in frames for key in frame if "PlayersSmoothed" in key for each in frame[key] or []
    ]
    visible = sum(each["visibility"] == "VISIBLE" for each in listed)
    assert (
        converted(tmp_path, "pff", *paths("pff")).query("team != 'ball'").x.count() == visible < len(listed)
    )
    assert "estimates" not in caplog.text
    tracking_rows(skillcorner.load(*paths("skillcorner")))
    assert "estimates as sightings" in caplog.text


def tracking_of(events):
    """A log's players under other ids, in the halves that they defend. Home starts on the right."""
    squad = [(p.team.ground.value, p.jersey_no) for team in events.metadata.teams for p in team.players]
    rows = pd.DataFrame(squad, columns=["team", "number"]).rename_axis("agent").reset_index()
    rows = pd.concat([rows.assign(period=1), rows.assign(period=2)])
    return rows.assign(x=np.where((rows.team == "home") == (rows.period == 1), 9, -9))


@pytest.mark.parametrize("provider", sorted({*EVENTS} - {"metrica-epts"}))  # its line-up is another match's
def test_each_providers_events_take_the_trackings_players_and_directions(provider):
    events = providers.load(provider, *paths(provider, EVENTS), events=True)
    tracking = tracking_of(events)
    shots = (
        event_rows(events, tracking).query("type == 'shot'").merge(tracking, on=["period", "team", "agent"])
    )
    expected = [
        shot.player.jersey_no for shot in events.find_all("shot") if shot.period.id < 3 and shot.player
    ]
    assert shots.number.tolist() == expected
    assert (-shots.x_x * np.sign(shots.x_y)).between(
        20, 53
    ).mean() > 0.6  # one of Opta's three is an own goal


def test_teams_are_told_apart_by_their_numbers_and_players_without_one_by_their_names():
    events = providers.load("wyscout", SAMPLES / "wyscout_events_v2.json", events=True)
    names = [player.full_name.upper() for team in events.metadata.teams for player in team.players]
    tracking = tracking_of(events).assign(name=names * 2).replace({"team": {"home": "Z", "away": "A"}})
    rows = (
        event_rows(events, tracking).query("type == 'shot'").merge(tracking, on=["period", "team", "agent"])
    )
    assert rows.name.tolist() == [shot.player.full_name.upper() for shot in events.find_all("shot")]
    assert (rows.x_x * rows.x_y < 0).all()


def test_teams_with_the_same_numbers_need_their_names():
    events = providers.load("statsbomb", *paths("statsbomb", EVENTS), events=True)
    clubs = {"home": "Barcelona", "away": "Deportivo Alavés"}
    rows = pd.concat(tracking_of(events).assign(team=team) for team in ("away", "home")).assign(role="")
    rows = pd.concat([rows[:1].assign(team="", role="Ball"), rows])
    found = event_rows(events, rows.replace({"team": clubs}))
    assert set(found.team[found.type == "shot"][:3]) == {"Barcelona"}
    with pytest.raises(ValueError, match="which of the tracking's teams is which"):
        event_rows(events, rows.replace({"team": {"home": "A", "away": "B"}}))


def test_a_red_card_that_kloppy_drops_is_written_out(tmp_path):
    path = edited(
        paths("wyscout", EVENTS)[0],
        tmp_path,
        r'"yellowCard": ?true,\s*"redCard": ?false',
        '"yellowCard": false, "redCard": true',
    )
    events = providers.load("wyscout", path, events=True)
    assert event_rows(events, tracking_of(events)).query("type == 'red card'").agent.count() == 2


def test_a_change_in_the_first_halfs_added_time_loses_no_sighting(tmp_path):
    meta, raw = paths("skillcorner")
    sheet, frames = json.loads(meta.read_text()), [json.loads(line) for line in raw.open()]
    late = next(each for each in sheet["players"] if each["start_time"] == "00:47:21")
    sighting = {"trackable_object": late["trackable_object"], "x": 1, "y": 2}
    moments = (1, "47:30.0", []), (2, "45:01.0", [sighting]), (2, "50:00.0", [sighting])
    old = [
        frames[0] | {"frame": index, "period": period, "time": time, "data": data}
        for index, (period, time, data) in enumerate(moments)
    ]
    old = [{key: each[key] for key in ("frame", "period", "time", "data", "possession")} for each in old]
    (tmp_path / "raw.json").write_text(json.dumps(old))
    rows = converted(tmp_path, "skillcorner", meta, tmp_path / "raw.json")
    assert rows[rows.agent == str(late["id"])].x.count() == 2


def test_cards_and_substitutions_are_written_out():
    events = providers.load("opta", *paths("opta", EVENTS), events=True)
    tracking = tracking_of(events)
    rows = event_rows(events, tracking).merge(tracking, on=["period", "agent"]).set_index("type")
    assert rows.number[["player off", "player on"]].tolist() == [19, 39]
    assert rows.time["red card"] == pytest.approx(319.452)


def test_one_providers_events_go_with_anothers_tracking(tmp_path):
    rows = converted(tmp_path, "tracab", *paths("tracab"), "--events", "opta", *paths("opta", EVENTS))
    actors = pd.read_csv(tmp_path / "events.csv", dtype={"agent": str}).agent.dropna()
    assert len(actors) == 10  # the samples are of two matches, which share few shirt numbers
    assert actors.isin(rows.agent).all()


def test_sportecs_events_are_at_their_source(tmp_path):
    converted(tmp_path, "sportec", *paths("sportec"), SAMPLES / "sportec_events.xml")
    second = pd.read_csv(tmp_path / "events.csv").iloc[1]
    assert (second.x, second.y) == pytest.approx((77.75 - 50, 38.71 - 34))  # from a corner of 100 x 68
    assert len(fill(tmp_path / "tracking.csv.gz", tmp_path / "events.csv")) > 400


def edited(path, folder, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
    assert count
    (folder / path.name).write_text(text)
    return folder / path.name


def test_a_second_half_alone_and_frames_between_periods(tmp_path):
    meta, raw = paths("sportec")
    raw = edited(raw, tmp_path, r'<FrameSet GameSection="firstHalf".*?</FrameSet>', "")
    assert set(converted(tmp_path / "a", "sportec", meta, raw, SAMPLES / "sportec_events.xml").period) == {2}
    meta, raw = paths("metrica-epts")
    meta = edited(meta, tmp_path, r"(first_half_end</Name>\s*<Value>)\d+", r"\g<1>470")
    assert converted(tmp_path / "b", "metrica-epts", meta, raw).frame.nunique() == 71


def test_metricas_events_move_to_the_period_that_they_fall_in(tmp_path):
    converted(tmp_path, "metrica-epts", *paths("metrica-epts"), SAMPLES / "metrica_events.json")
    assert pd.read_csv(tmp_path / "events.csv").query("period == 1").time.max() < 8  # when the second starts


def test_a_kloppy_dataset_is_filled_and_comes_back_in_its_own_coordinates():
    whole = statsperform.load_tracking(*paths("statsperform"), coordinates="opta")
    lost = list(whole.frames[0].players_data)[3]
    frames = [replace(frame, players_data=dict(frame.players_data)) for frame in whole.frames]
    for frame in frames[10:20]:
        del frame.players_data[lost]
    dataset = replace(whole, records=frames)
    result = to_kloppy(fill(dataset), dataset)
    assert [frame.frame_id for frame in result.frames] == [frame.frame_id for frame in frames]
    for frame, truth in zip(result.frames, whole.frames, strict=True):
        for player, data in truth.players_data.items():
            found = frame.players_data[player]
            assert found.coordinates.distance_to(data.coordinates) < (1e-6 if found.other_data["seen"] else 1)
    assert [frame.players_data[lost].other_data["seen"] for frame in result.frames].count(False) == 10
    assert result.frames[15].players_data[lost].other_data["radius"] > 0
    assert lost not in dataset.frames[15].players_data
    assert fill(result).seen.sum() == fill(dataset).seen.sum()
    with pytest.raises(ValueError, match="the data frame that `fill` returned"):
        to_kloppy(tracking_rows(dataset), dataset)


def test_a_dataset_gives_one_table_in_any_coordinates():
    own, normalised = (tracab.load(*paths("tracab"), coordinates=name) for name in ("tracab", "kloppy"))
    np.testing.assert_allclose(tracking_rows(own)[XY], tracking_rows(normalised)[XY], atol=0.011)
    with pytest.raises(ValueError, match="kloppy TrackingDataset, got EventDataset"):
        fill(statsbomb.load(*paths("statsbomb", EVENTS)))


def test_the_real_match_kicks_off_legally_with_eleven_a_side_who_never_fly():
    files = SAMPLES / "skillcorner_match_data.json", SAMPLES / "skillcorner_structured_data.json"
    rows = fill(tracking_rows(providers.load("skillcorner", *files)).query("period == 1"))
    players, start = rows[rows.team != "ball"], rows[rows.time == 0].set_index("team")
    assert set(players.groupby(["time", "team"]).x.count()) == {11}
    assert players.query("team == 'away' and number == 13").time.min() == 35 * 60 + 17  # by the team sheet
    assert start.loc["ball", XY].tolist() == [0, 0]
    assert start.x["home"].min() > 0 > start.x["away"].max()

    before = players.groupby("agent")[[*XY, "seen", "rejected"]].shift()
    speeds = np.hypot(players.x - before.x, players.y - before.y) * 10
    filled = (players.seen + before.seen < 2) & (players.rejected + before.rejected == 0)
    assert speeds[filled].max() < 12
    assert players[players.time.between(326, 329)].rejected.any()
    assert players.rejected.sum() < 0.02 * players.seen.sum()


@pytest.mark.parametrize("source", ["open-idsse", "open-metrica"])
def test_open_matches_can_be_trained_on(source, tmp_path, monkeypatch):
    match = providers.load("sportec", *paths("sportec")), sportec.load_event(*paths("sportec", EVENTS))
    monkeypatch.setattr(sportec, "load_open_tracking_data", lambda match_id, coordinates: match[0])
    monkeypatch.setattr(sportec, "load_open_event_data", lambda match_id, coordinates: match[1])
    monkeypatch.setattr(
        metrica, "load_open_data", lambda *_, **__: providers.load("metrica", *paths("metrica"))
    )
    run("convert", source, "1", "--out", tmp_path)
    logged = [f"events={path}" for path in tmp_path.glob("events.csv")]
    run("train", "--match", f"truth={tmp_path / 'tracking.csv.gz'}", *logged, "--steps", 2, "--out", tmp_path)
    assert len(logged) == (source == "open-idsse")
    assert all(weight.isfinite().all() for weight in load_model(tmp_path / "last.ckpt")[0].parameters())


def test_what_cannot_be_converted_is_named_and_changes_nothing(tmp_path, capsys):
    meta, raw = paths("metrica-epts")
    sizeless = edited(meta, tmp_path, "<FieldSize>.*?</FieldSize>", "")
    converted(tmp_path / "used", "sportec", *paths("sportec"), SAMPLES / "sportec_events.xml")
    for message, arguments in {
        "takes META_DATA RAW_DATA": ["sportec", "a", "--out", tmp_path / "new"],
        "could not read": ["metrica", *paths("sportec"), "--out", tmp_path / "new"],
        "one of datafactory": ["metrica", *paths("metrica"), "--events", "tracab", "--out", tmp_path / "new"],
        "the size of the pitch": ["metrica-epts", sizeless, raw, "--out", tmp_path / "new"],
        "may be another match's": ["metrica", *paths("metrica"), "--out", tmp_path / "used"],
    }.items():
        with pytest.raises(SystemExit, match="2"):
            run("convert", *arguments)
        assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
    assert "DFL" in pd.read_csv(tmp_path / "used" / "tracking.csv.gz").agent[0]
