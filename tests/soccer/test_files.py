"""`reconstruct` on files as people save them, and on files that are wrong."""

import gzip
import signal
import subprocess
import sys
import time
import unicodedata

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from examples.soccer import filling
from examples.soccer.files.tables import write_table
from tests.support.soccer_files import attacking_right, fill, run, save, tables

BROADCAST, EVENTS, _ = tables(300)
LONG_BROADCAST, LONG_EVENTS, _ = tables(1500)


def text(table, **options):
    return table.to_csv(index=False, **options)


def as_timedeltas(seconds):
    return pd.to_timedelta(seconds, unit="s").dt.round("ms")


def in_order(table):
    table = table.assign(agent=table.agent.str.replace("^M.*ller$", "home_7", regex=True))
    return table.sort_values(["time", "agent"], key=lambda c: c if c.name == "time" else c.str.lower())


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return in_order(fill(tmp_path_factory.mktemp("clean"), BROADCAST, EVENTS))


SAVINGS = {
    "semicolons and decimal commas": lambda table: text(table, sep=";", decimal=","),
    "quoted decimal commas": lambda table: text(table, decimal=","),
    "tabs and NA": lambda table: text(table, sep="\t", na_rep="NA"),
    "capitals": lambda table: text(table).upper(),
    "byte-order mark and CRLF": lambda table: "\ufeff" + text(table, lineterminator="\r\n"),
    "empty rows": lambda table: text(table).replace("\n", "\n\n,,,,,,\n", 5) + "\n\n",
    "a title": lambda table: "Match export, 2019; first half\n\n" + text(table),
    "spaces": lambda table: text(table).replace(",", " , "),
    "shuffled rows and columns": lambda table: text(table.sample(frac=1, random_state=0).iloc[:, ::-1]),
    "empty last columns": lambda table: text(table).replace("\n", ",,\n"),
    "Windows-1252": lambda table: text(table).replace("home_7", "Müller").encode("cp1252"),
    "UTF-16": lambda table: text(table, sep="\t").replace("home_7", "Müller").encode("utf-16"),
    "an accent decomposed once": lambda table: (
        text(table).replace("home_7", unicodedata.normalize("NFD", "Müller"), 1).replace("home_7", "Müller")
    ),
    "mm:ss": lambda table: text(table.assign(time=[f"{t // 60:02.0f}:{t % 60:05.2f}" for t in table.time])),
    "timedeltas": lambda table: text(table.assign(time=as_timedeltas(table.time))),
    "periods with a point": lambda table: text(table.astype({"period": float})),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_any_saving_gives_the_clean_result(saving, clean, tmp_path):
    result = in_order(fill(tmp_path, SAVINGS[saving](BROADCAST), SAVINGS[saving](EVENTS)))
    numbers = ["time", "x", "y", "seen"]
    np.testing.assert_allclose(result[numbers], clean[numbers], atol=0.0011)


def test_gzip_and_parquet_go_in_and_out(clean, tmp_path):
    save(gzip.compress(text(BROADCAST).encode()), tmp_path / "in.csv.gz")
    BROADCAST.to_parquet(tmp_path / "in.parquet")
    EVENTS.to_parquet(tmp_path / "events.parquet")
    for source, target, read in (
        ("in.csv.gz", "out.parquet", pd.read_parquet),
        ("in.parquet", "out.csv.gz", pd.read_csv),
    ):
        run(
            "reconstruct",
            tmp_path / source,
            "--events",
            tmp_path / "events.parquet",
            "--out",
            tmp_path / target,
        )
        columns = ["period", "x", "y"]
        assert_frame_equal(in_order(read(tmp_path / target))[columns], clean[columns], check_dtype=False)


def test_a_workbook_with_a_title_and_cells_of_time(clean, tmp_path):
    BROADCAST.to_excel(tmp_path / "in.xlsx", index=False, startrow=2)
    events = EVENTS.assign(time=(pd.Timestamp(0) + as_timedeltas(EVENTS.time)).dt.time)
    events.to_excel(tmp_path / "events.xlsx", index=False)
    run(
        "reconstruct",
        tmp_path / "in.xlsx",
        "--events",
        tmp_path / "events.xlsx",
        "--out",
        tmp_path / "out.csv",
    )
    assert_frame_equal(in_order(pd.read_csv(tmp_path / "out.csv")), clean)


def test_data_frames_give_the_files_result_and_are_not_changed(clean):
    broadcast = BROADCAST.assign(time=as_timedeltas(BROADCAST.time)).set_index(["period", "time"])
    given = broadcast.copy()
    result = in_order(filling.fill(broadcast, EVENTS))
    assert_frame_equal(result, clean, check_dtype=False)
    assert_frame_equal(broadcast, given)
    with pytest.raises(ValueError, match="the log has no column 'x'"):
        filling.fill(BROADCAST, EVENTS.drop(columns="x"))


def test_rows_columns_and_sightings_come_back_as_they_were(tmp_path):
    given = BROADCAST.sample(frac=1, random_state=0).assign(Note="007", x=BROADCAST.x + 1e-7)
    fill(tmp_path, given)
    result = pd.read_csv(tmp_path / "out.csv", dtype={"Note": str}, converters={"x": float})
    assert result[["x", "y"]].notna().all(axis=None)
    assert list(result) == [*given, "rejected", "radius", "seen"]
    result.loc[result.seen == 0, ["x", "y"]] = np.nan
    assert_frame_equal(result[list(given)], given.reset_index(drop=True), check_exact=True)


def with_cell(table, column, value):
    changed = table.astype({column: object})
    changed.loc[table.x.notna().idxmax(), column] = value
    return changed


def sparse_table(step, gaps):
    """A small file whose missing rows would fill the memory."""
    times = (np.arange(gaps + 1)[:, None] * 59 + np.arange(4) * step).ravel()
    return pd.concat(
        BROADCAST.dropna()[index % 9 :][:12].assign(time=time) for index, time in enumerate(times)
    )


WRONG = {
    "no column 'role'": (BROADCAST.drop(columns="role"), None),
    "no column 'type'": (BROADCAST, EVENTS.drop(columns="type")),
    "more than one column named 'x'": (BROADCAST.assign(X=0), None),
    "line 6902: 'ball' has duplicate rows at 0 s": (pd.concat([BROADCAST, BROADCAST[22:23]]), None),
    "metres from the centre spot": (BROADCAST.assign(x=BROADCAST.x + 52.5, y=BROADCAST.y + 34), None),
    "must be metres": (BROADCAST.assign(x=BROADCAST.x / 105 + 0.5, y=BROADCAST.y / 68 + 0.5), None),
    "events.csv: x runs from": (BROADCAST, EVENTS.assign(x=EVENTS.x * 100)),
    "x must be a number of metres, got '3 m'": (with_cell(BROADCAST, "x", "3 m"), None),
    "y must be given if x is": (with_cell(BROADCAST, "y", ""), None),
    "must not mix points and commas": (with_cell(BROADCAST, "time", "1,320"), None),
    "It must be in seconds": (BROADCAST.assign(time=BROADCAST.time * 1000), None),
    "together at (0, 0)": (BROADCAST.fillna(0), None),
    "3 teams": (with_cell(BROADCAST, "team", "referees"), None),
    "no player is ever seen": (BROADCAST.assign(x=np.nan, y=np.nan), None),
    "no rows": (BROADCAST[:0], None),
    "has none": ("", None),
    "or mm:ss or hh:mm:ss, got '0.0'": (with_cell(BROADCAST, "time", "00:01"), None),
    "in steps of 2.31481e-06. It must be in seconds, not in days": (
        BROADCAST.assign(time=BROADCAST.time / 86400),
        None,
    ),
    "over ten events a second": (BROADCAST, EVENTS.assign(time=EVENTS.time / 86400)),
    "0.004 to 2.5 s apart": (sparse_table(1e-4, gaps=2), None),
    "the limit is 20,000,000": (sparse_table(0.004, gaps=150), None),
    "Give each its team": (LONG_BROADCAST, attacking_right(LONG_EVENTS).assign(agent="", team="")),
    "'seen' column already": (BROADCAST.assign(seen=1), None),
    "on another clock. In period 1 they run from 27": (BROADCAST, EVENTS.assign(time=EVENTS.time + 2700)),
    "not in minutes or frames": (BROADCAST.assign(time=BROADCAST.time * 5), None),
    "not in days, minutes": (BROADCAST.assign(time=BROADCAST.time / 60), None),
    "if -12 s is added": (LONG_BROADCAST, LONG_EVENTS.assign(time=LONG_EVENTS.time + 12)),
    "if -280 s is added": (LONG_BROADCAST, LONG_EVENTS.assign(time=LONG_EVENTS.time + 280)),
    "In period 1 they fit": (LONG_BROADCAST, LONG_EVENTS.assign(time=LONG_EVENTS.time + 40, agent="NA")),
    "the events' periods are first": (BROADCAST, EVENTS.assign(period="first")),
    "no agent is in the tracking": (BROADCAST, EVENTS.assign(agent="someone")),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_file_is_named_and_the_old_output_stays(message, tmp_path, capsys):
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(SystemExit, match="2"):
        fill(tmp_path, *WRONG[message])
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_the_input_is_never_overwritten(tmp_path, capsys):
    path = save(BROADCAST, tmp_path / "broadcast.csv")
    with pytest.raises(SystemExit, match="2"):
        run("reconstruct", path, "--out", path)
    assert "overwrite the input" in capsys.readouterr().err


def test_a_write_that_fails_halfway_leaves_nothing(tmp_path):
    class Unwritable:
        def __str__(self):
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_table(pd.DataFrame({"x": [0] * 200_000 + [Unwritable()]}), tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == []


def test_a_command_that_is_terminated_while_writing_leaves_nothing(tmp_path):
    slowly = (
        "import pandas, runpy, time; pandas.DataFrame.to_csv = lambda *_, **__: time.sleep(99); "
        "runpy.run_module('examples.soccer', run_name='__main__')"
    )
    path, out = save(BROADCAST, tmp_path / "broadcast.csv"), tmp_path / "new" / "out.csv"
    with subprocess.Popen([sys.executable, "-c", slowly, "reconstruct", path, "--out", out]) as process:
        while process.poll() is None and not list(out.parent.glob(".draft-*")):
            time.sleep(0.1)
        time.sleep(0.5)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert list(out.parent.iterdir()) == []
