"""The shipped model through `reconstruct`, on what happens in real matches."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from examples.soccer.evaluation import score
from examples.soccer.events import ball_between_events
from examples.soccer.interpolation import interpolate_linearly
from examples.soccer.lineups import guess_spells, role_index
from examples.soccer.tracking import ROLES
from tests.support.soccer_files import distances, fill, simulated, tables

BROADCAST, EVENTS, TRUTH = tables()
XY = ["x", "y"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("plain"), BROADCAST, EVENTS)


def test_it_beats_the_interpolator_and_nobody_jumps(plain):
    errors, task = distances(plain, TRUTH), simulated()
    assert errors.drop("ball").mean() < 0.7 * score(interpolate_linearly(task.visible), task.answers).players
    lines = ball_between_events(task.events, task.answers.times)
    assert errors["ball"].mean() < score(lines[:, None], task.answers).ball

    def top_speeds(table):
        moves = table.groupby("agent")[XY].diff()
        return np.hypot(moves.x, moves.y).groupby(table.agent).max() * 5

    # The real detections behind the truth swap a few identities, and those players do jump.
    steady = (top_speeds(TRUTH) < 10).drop("ball")
    assert steady.sum() > 15
    assert top_speeds(plain).drop("ball")[steady].max() < 12


def test_events_help_the_ball_and_are_not_needed(plain, tmp_path):
    without = distances(fill(tmp_path, BROADCAST), TRUTH)["ball"].mean()
    assert distances(plain, TRUTH)["ball"].mean() < without < 12


@pytest.mark.parametrize(("rate", "start"), [(25, 0), (29.97, 1.7e9), (2, -30)])
def test_any_frame_rate_and_origin(rate, start, plain, tmp_path):
    times = np.arange(0, 79.8, 1 / rate)
    frames = (times * 5).astype(int)
    tracks = simulated().visible.positions
    share = (times * 5 - frames)[:, None, None]
    x, y = (tracks[frames] * (1 - share) + tracks[frames + 1] * share).reshape(-1, 2).T
    table = pd.concat([BROADCAST[:23]] * len(times)).assign(time=np.repeat(times, 23) + start, x=x, y=y)
    result = fill(tmp_path, table, EVENTS.assign(time=EVENTS.time + start))
    assert_allclose(result.time, table.time, rtol=0, atol=1e-6)
    assert distances(result.assign(time=((result.time - start) * 5).round() / 5), plain).mean() < 1


def test_dropped_frames(plain, tmp_path):
    kept = BROADCAST[np.repeat(np.random.default_rng(0).random(400) < 0.8, 23)]
    result = fill(tmp_path, kept, EVENTS)
    assert_array_equal(result.time, kept.time)
    assert distances(result, plain).mean() < 0.7


def test_rows_left_out_come_back(plain, tmp_path):
    result = fill(tmp_path, BROADCAST.dropna().assign(track=2**60 + 1), EVENTS)
    ever_seen = plain[plain.agent.isin([*BROADCAST.dropna().agent, "ball"])]
    assert len(result) == len(ever_seen.query("@result.time.min() <= time <= @result.time.max()"))
    assert distances(result, plain).mean() < 0.3
    assert f",{2**60 + 1},1\n" in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("restart", [0, 2700])
def test_a_change_of_ends(restart, plain, tmp_path):
    def both(table):
        return pd.concat([table, table.assign(period=2, time=table.time + restart, x=-table.x)])

    result = fill(tmp_path, both(BROADCAST), both(EVENTS))
    assert_allclose(result[result.period == 1][XY], plain[XY], atol=0.01)
    assert np.abs(result[result.period == 2][XY].to_numpy() * [-1, 1] - plain[XY].to_numpy()).mean() < 0.1


def test_a_camera_on_the_other_side(plain, tmp_path):
    result = fill(tmp_path, BROADCAST.assign(y=-BROADCAST.y), EVENTS.assign(y=-EVENTS.y))
    assert_allclose(result[XY] * [1, -1], plain[XY], atol=0.01)


def test_a_substitution_and_a_red_card(plain, tmp_path):
    def change(table):
        late = table.time >= 40
        renamed = table.assign(agent=table.agent.mask(late & (table.agent == "home_7"), "home_77"))
        return renamed[~(late & (table.agent == "away_19"))]

    assert len(change(BROADCAST)) < len(BROADCAST)
    result = fill(tmp_path, change(BROADCAST), change(EVENTS))
    assert_array_equal(result.agent, change(BROADCAST).agent)
    assert distances(result, change(plain)).mean() < 0.6


def test_substitutes_with_rows_sit_on_the_bench(plain, tmp_path, caplog):
    substitute = BROADCAST[BROADCAST.agent == "home_7"].assign(agent="home_77", x=np.nan, y=np.nan)
    result = fill(tmp_path, pd.concat([BROADCAST, substitute]), EVENTS)
    assert (result[result.agent == "home_77"].y < -34).all()
    assert distances(result, plain).mean() < 0.05
    assert "bench" in caplog.text


def test_spells_are_guessed_from_sightings():
    """Twelve share eleven places. Player 0 makes way for player 11, and player 1 is sent off."""
    times = np.arange(0, 2000.0, 10)
    seen = (times[:, None] % 100 == 50) & np.ones(12, bool)
    seen[times > 500, 0] = seen[times < 600, 11] = seen[times > 1000, 1] = False
    spells = guess_spells(times, seen, np.ones(12), np.full(12, ROLES.index("outfield")))
    assert spells[:, 2:11].all()
    assert (spells[:, 0] != spells[:, 11]).all()
    assert_array_equal(spells[:, 1], times <= 950)


def test_a_stray_sighting_and_an_unseen_goalkeeper_leave_eleven():
    """Player 0 makes way for player 11 near the end. Player 10 keeps goal, and player 12 is not used."""
    times = np.arange(2000.0)
    seen = np.tile(np.arange(13) != 10, (2000, 1))
    seen[1800:, 0] = seen[:1800, 11] = seen[:, 12] = False
    seen[5, 11] = True
    roles = np.where(np.arange(13) == 10, ROLES.index("goalkeeper"), ROLES.index("outfield"))
    assert_array_equal(guess_spells(times, seen, np.ones(13), roles), seen | (np.arange(13) == 10))


def test_a_wild_detection_stays_but_moves_nothing(plain, tmp_path):
    row = BROADCAST[(BROADCAST.agent == "home_1") & BROADCAST.x.isna()].index[50]
    wild = BROADCAST.copy()
    wild.loc[row, XY] = 150, 90
    result = fill(tmp_path, wild, EVENTS)
    assert result.loc[row, XY].tolist() == [150, 90]
    assert_allclose(result[XY].drop(row), plain[XY].drop(row), atol=0.01)


def test_an_event_is_never_given_to_an_opponent_with_the_same_number(tmp_path, caplog):
    def numbered(table):
        return table.assign(agent=table.agent.str.split("_").str[-1])

    events = pd.concat([EVENTS[:1].assign(agent="away_7", team="away"), EVENTS])
    fill(tmp_path, numbered(BROADCAST), numbered(events))
    assert "1 events name agents with no tracking, such as '7'" in caplog.text


def test_a_quiet_clip_and_an_empty_period_are_filled_with_warnings(tmp_path, caplog):
    table = pd.concat([BROADCAST[: 23 * 20], BROADCAST[:46].assign(period=2, x=np.nan, y=np.nan)])
    assert fill(tmp_path, table, EVENTS)[XY].notna().all(axis=None)
    assert "Period 1 has no events" in caplog.text
    assert "Period 2: no player is ever seen" in caplog.text


def test_players_who_are_never_seen_stay_with_their_team(tmp_path):
    lost = BROADCAST.agent.isin(["home_7", "home_1"])
    result = fill(tmp_path, BROADCAST.assign(x=BROADCAST.x.mask(lost), y=BROADCAST.y.mask(lost)), EVENTS)
    assert distances(result, TRUTH)["home_1"].mean() < 12
    team = TRUTH[TRUTH.team == "home"].groupby(["period", "time"], as_index=False)[XY].median()
    assert distances(result, team.assign(agent="home_7")).mean() < 15


def test_a_seen_ball_is_kept_and_used(plain, tmp_path):
    shown = (BROADCAST.agent == "ball") & (BROADCAST.time % 2 < 1)
    result = fill(tmp_path, BROADCAST.mask(shown, TRUTH), EVENTS)
    assert_array_equal(result[shown][XY], TRUTH[shown][XY])
    assert distances(result[~shown], TRUTH)["ball"].mean() < 0.6 * distances(plain, TRUTH)["ball"].mean()


def test_unknown_types_roles_and_teams_change_nothing(plain, tmp_path):
    teams = {"home": "Bayern München", "away": "BVB 09"}
    roles = {"goalkeeper": "Torwart", "defender": "Abwehr", "midfielder": "", "forward": "Sturm"}
    cards = EVENTS[::3].assign(type="Yellow card", x=0, y=-34)
    events = pd.concat([EVENTS.assign(type="Ballkontakt"), cards]).replace({"team": teams})
    result = fill(tmp_path, BROADCAST.replace({"team": teams, "role": roles}), events)
    assert_allclose(result[XY], plain[XY], atol=0.01)


def test_a_small_offset_of_the_events_clock_is_corrected(plain, tmp_path, caplog):
    result = fill(tmp_path, BROADCAST, EVENTS.assign(time=EVENTS.time + 3))
    assert re.search(r"added -[23]\.\d s to the events' times", caplog.text)
    assert distances(result, plain)["ball"].mean() < 1.5


@pytest.mark.parametrize("frames", [1, 2, 3, 7])
def test_a_few_frames(frames, tmp_path):
    assert fill(tmp_path, BROADCAST[: 23 * frames])[XY].abs().max(skipna=False).lt(60).all()


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("gk", "goalkeeper"),
        ("lwb", "defender"),
        ("left wing", "forward"),
        ("cdm", "midfielder"),
        ("libero", "outfield"),
    ],
)
def test_common_names_of_roles(name, role):
    assert ROLES[role_index(name)] == role
