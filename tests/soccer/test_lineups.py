"""Who plays: by the log, by the rows, or by the sightings alone."""

import numpy as np
import pandas as pd
import pytest

from examples.soccer.files.event_logs import read_log
from examples.soccer.files.periods import split_periods
from examples.soccer.files.tables import EVENT_COLUMNS, read_table
from tests.support.soccer_files import fill, tables

END = 1999
ELEVEN = dict.fromkeys(map(str, range(1, 12)), (0, END))


def match(spells, empty_rows=False):
    """One team, with player 1 in goal. Each is seen for half of every ten seconds of their spell."""
    rows = pd.MultiIndex.from_product([np.arange(END + 1.0), spells], names=["time", "agent"]).to_frame(False)
    start, end = np.array([spells[agent] for agent in rows.agent]).T
    number = rows.agent.astype(int)
    seen = rows.time.between(start, end) & ((rows.time + number) % 10 < 5)
    roles = np.where(number == 1, "goalkeeper", "")
    rows = rows.assign(period=1, team="home", role=roles, x=number + rows.time % 10, y=number - 10.0)
    return rows.assign(x=rows.x.where(seen), y=rows.y.where(seen)) if empty_rows else rows[seen]


def playing(rows, *changes, period=0):
    logged = pd.DataFrame([(1, *change, "home", None, None) for change in changes], columns=EVENT_COLUMNS)
    found, _ = read_log(read_table(logged, EVENT_COLUMNS), split_periods(read_table(rows)))[period]
    names = [name for _, name in found.agents]
    return pd.DataFrame(found.tracking.on_pitch, found.tracking.times, names).drop(columns="ball")


def spell(on_pitch):
    return tuple(on_pitch.index[on_pitch][[0, -1]])


@pytest.mark.parametrize("empty_rows", [False, True])
@pytest.mark.parametrize("logged", [False, True])
def test_substitutes_after_a_red_card_leave_ten(empty_rows, logged):
    spells = ELEVEN | {"2": (0, 1300), "3": (0, 1470), "4": (0, 1593), "12": (1470, END), "13": (1593, END)}
    changes = [(1300, "Red card", 2), (1470, "substitution", 3), (1470, "substitution", 12)]
    changes += [(1593, "SUB_OFF", 4), (1593, "player on", 13)]
    on_pitch = playing(match(spells, empty_rows), *changes * logged)
    for agent, expected in spells.items():
        assert spell(on_pitch[agent]) == pytest.approx(expected, abs=1 if logged else 6)
    assert set(on_pitch.loc[:1290].sum(axis=1)) == {11}
    assert set(on_pitch.loc[1301:].drop([1470, 1593]).sum(axis=1)) == {10}  # both are seen as they change


@pytest.mark.parametrize("empty_rows", [False, True])
@pytest.mark.parametrize("card", ["red card", "2nd yellow", "Sent off"])
def test_a_late_red_card_ends_a_spell(empty_rows, card):
    rows = match(ELEVEN | {"2": (0, 1760)}, empty_rows)
    assert spell(playing(rows, (1700, "yellow card", 3), (1760, card, 2))["2"]) == (0, 1759)
    assert playing(rows, (1700, "yellow card", 3), (1760, "cleared", 3))["3"].all()


@pytest.mark.parametrize("seconds", [300, END])
@pytest.mark.parametrize("stray", [(0, -1), (100, 104)])
def test_a_red_card_lasts_into_the_next_period(seconds, stray):
    first, second = (
        match(ELEVEN | {"2": each, "12": (0, -1)}, empty_rows=True) for each in ((0, 900), stray)
    )
    rows = pd.concat([first, second[second.time <= seconds].assign(period=2)])
    on_pitch = playing(rows, (900, "red card", 2), period=1)
    assert not on_pitch[["2", "12"]].any(axis=None)
    assert set(on_pitch.sum(axis=1)) == {10}


def test_a_logged_player_who_is_never_seen_takes_nobodys_place():
    rows = match(ELEVEN | {"12": (0, -1)}, empty_rows=True)
    assert playing(rows, (1500, "red card", 12))[list(ELEVEN)].all(axis=None)
    rows = match(ELEVEN | {"2": (0, 1900), "12": (0, -1)}, empty_rows=True)
    on_pitch = playing(rows, (1900, "substitution", 2), (1900, "substitution", 12))
    assert set(on_pitch.sum(axis=1)) == {11}
    assert spell(on_pitch["12"]) == (1900, END)


@pytest.mark.parametrize("stray", [{"2": (1248, 1249)}, {"12": (748, 749)}])
def test_a_mistaken_identity_does_not_move_a_substitution(stray):
    rows = pd.concat([match(ELEVEN | {"2": (0, 1000), "12": (1000, END)}), match(stray)])
    assert spell(playing(rows)["12"]) == pytest.approx((1000, END), abs=6)


def test_one_missing_row_does_not_bring_back_a_player_whose_rows_end():
    rows = match(ELEVEN, empty_rows=True).assign(x=lambda rows: rows.agent.astype(int) + rows.time % 10, y=1)
    assert spell(playing(rows.query("agent != '2' or time <= 1850").drop(555))["2"]) == (0, 1850)


def test_a_card_for_nobody_in_the_tracking_is_not_dropped_silently(caplog):
    playing(match(ELEVEN), (5, "yellow card", 2), (900, "red card", "Smith"))
    assert "ignored the red card of 'smith' at 900 s" in caplog.text


def test_a_player_who_is_logged_off_but_plays_on_keeps_their_place(caplog):
    assert playing(match(ELEVEN), (500, "player off", 2))["2"].all()
    assert "'2' is logged off, but plays on" in caplog.text


def test_a_stray_sighting_an_unseen_goalkeeper_and_an_unused_substitute_leave_eleven():
    rows = match(ELEVEN | {"1": (0, -1), "2": (0, 1800), "12": (1800, END), "13": (0, -1)}, empty_rows=True)
    rows.loc[(rows.agent == "12") & (rows.time == 5), ["x", "y"]] = 3
    on_pitch = playing(rows)
    assert set(on_pitch.sum(axis=1)) == {11}
    assert on_pitch["1"].all()
    assert spell(on_pitch["12"]) == pytest.approx((1800, END), abs=6)


@pytest.mark.parametrize("y", [36, 30])
def test_substitutes_who_warm_up_do_not_play(y, tmp_path):
    broadcast, events, _ = tables(600)
    minute = broadcast[(broadcast.agent == "home_7") & broadcast.time.between(30, 90)]
    warming = [minute.assign(agent=f"home_9{each}", x=minute.time - 60 + each, y=y) for each in range(4)]
    result = fill(tmp_path, pd.concat([broadcast, *warming]), events)
    assert set(result.groupby(["time", "team"]).x.count().drop("ball", level="team")) == {11}
    assert result.x[: len(broadcast)].notna().all()
    assert result.rejected[len(broadcast) :].all()
