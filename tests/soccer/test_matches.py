"""The shipped model through `reconstruct`, on what happens in real matches."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import spearmanr

from examples.soccer import filling
from examples.soccer.files.roles import role_index
from examples.soccer.interpolation import straight_lines
from examples.soccer.tracking import ROLES
from examples.soccer.training.scoring import compare, score
from tests.support.soccer_files import attacking_right, distances, fill, simulated, tables

BROADCAST, EVENTS, TRUTH = tables()
XY = ["x", "y"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("plain"), BROADCAST, EVENTS)


def test_it_beats_the_interpolator_and_nobody_jumps(plain):
    errors, task = distances(plain, TRUTH), simulated()
    lines = score(compare(straight_lines(task.visible, task.events), task))
    assert errors.drop("ball").mean() < 0.7 * lines.players
    assert errors["ball"].mean() < lines.ball

    def top_speeds(table):
        moves = table.groupby("agent")[XY].diff()
        return np.hypot(moves.x, moves.y).groupby(table.agent).max() * 5

    # The real detections behind the truth swap a few identities, and those players do jump.
    steady = (top_speeds(TRUTH) < 10).drop("ball")
    assert steady.sum() > 15
    assert top_speeds(plain).drop("ball")[steady].max() < 12


def test_the_radius_grows_with_the_error(plain):
    unseen = (plain.seen == 0).to_numpy()
    errors, radii = distances(plain, TRUTH).to_numpy()[unseen], plain.radius.to_numpy()[unseen]
    assert spearmanr(errors, radii).statistic > 0.4
    assert 0.8 < (errors <= radii).mean() < 0.99


@pytest.mark.parametrize("late", [0, 3])
@pytest.mark.parametrize("named", [True, False])
def test_events_of_teams_that_both_attack_to_the_right_are_turned_round(named, late, tmp_path, caplog):
    broadcast, events, truth = tables(1500)
    events = events if named else events.assign(agent="")
    expected = distances(fill(tmp_path, broadcast, events), truth)["ball"].mean()
    assert "to fit" not in caplog.text
    result = fill(tmp_path, broadcast, attacking_right(events).assign(time=events.time + late))
    assert distances(result, truth)["ball"].mean() == pytest.approx(expected, abs=0.2)
    assert re.search("'home' in x and y, .* no axis|'away' in no axis, .* x and y", caplog.text)


@pytest.mark.parametrize("signs", [(1, -1), (-1, 1), (-1, -1)])
def test_a_short_log_that_is_mirrored_is_put_right_for_both_teams(signs, plain, tmp_path):
    mirrored = EVENTS.assign(x=EVENTS.x * signs[0], y=EVENTS.y * signs[1])
    assert_array_equal(fill(tmp_path, BROADCAST, mirrored)[XY], plain[XY])


def test_events_that_say_nothing_or_lie_years_away_change_nothing(plain, tmp_path):
    empty = EVENTS.assign(time=EVENTS.time + 1, agent="", x=np.nan, y=np.nan)
    events = pd.concat([EVENTS, empty, EVENTS[:1].assign(time=1.6e12)])
    assert_array_equal(fill(tmp_path, BROADCAST, events)[XY], plain[XY])


def test_events_at_the_origin_have_no_place(tmp_path):
    unplaced = EVENTS.assign(x=EVENTS.x.where(EVENTS.index % 3 > 0), y=EVENTS.y.where(EVENTS.index % 3 > 0))
    assert_array_equal(*(fill(tmp_path, BROADCAST, each)[XY] for each in (unplaced, unplaced.fillna(0))))


def test_a_ball_at_the_origin_whenever_it_is_unseen_is_filled(tmp_path, caplog):
    shown = BROADCAST.mask((BROADCAST.agent == "ball") & (BROADCAST.time % 20 < 10), TRUTH)
    expected = fill(tmp_path, shown, EVENTS)
    shown.loc[(shown.agent == "ball") & shown.x.isna(), XY] = 0
    pd.testing.assert_frame_equal(fill(tmp_path, shown, EVENTS), expected)
    assert "leaps to (0, 0)" in caplog.text


@pytest.mark.parametrize("kind", ["ball_out", "GENERIC:Offside", "GoalDisallowed", "pressure", "Shot faced"])
def test_events_away_from_the_ball_do_not_pin_it(kind, plain, tmp_path):
    away = pd.DataFrame({"period": 1, "time": [20, 50], "type": kind, "agent": "home_1", "team": "home"})
    assert_array_equal(fill(tmp_path, BROADCAST, pd.concat([EVENTS, away]))[XY], plain[XY])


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
    assert f",{2**60 + 1},0," in (tmp_path / "out.csv").read_text()


def test_added_rows_take_their_agents_names_and_their_frames_id():
    rows = BROADCAST.dropna()
    rows = rows.assign(frame=(rows.time * 5).round().astype(int), name=rows.agent.str.upper())
    result = filling.fill(rows.assign(number=rows.agent.str[5:].astype(int)))
    assert (result.frame == (result.time * 5).round()).all()
    players, ball = result[result.team != "ball"], result[result.team == "ball"]
    assert (players.name == players.team.str.upper() + "_" + players.number.astype(str)).all()
    assert ball[["name", "number"]].isna().all(axis=None)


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


def test_substitutes_with_rows_get_no_position(plain, tmp_path, caplog):
    substitute = BROADCAST[BROADCAST.agent == "home_7"].assign(agent="home_77", x=np.nan, y=np.nan)
    result = fill(tmp_path, pd.concat([BROADCAST, substitute]), EVENTS)
    assert result[result.agent == "home_77"][[*XY, "radius"]].isna().all(axis=None)
    assert distances(result, plain).mean() < 0.05
    assert "not playing: home_77" in caplog.text


def test_a_wild_detection_stays_but_moves_nothing(plain, tmp_path):
    row = BROADCAST[(BROADCAST.agent == "home_1") & BROADCAST.x.isna()].index[50]
    wild = BROADCAST.copy()
    wild.loc[row, XY] = 150, 90
    result = fill(tmp_path, wild, EVENTS)
    assert result.loc[row, [*XY, "rejected"]].tolist() == [150, 90, 1]
    assert result.radius[row] > 100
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
    assert result.radius[lost].min() > result.radius[~lost & (result.seen == 0)].quantile(0.75)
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
