"""`reconstruct` on files as people save them, and on files that are wrong."""

import gzip

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from examples.soccer.tables import write_table
from tests.support.soccer_files import fill, run, save, tables

BROADCAST, EVENTS, _ = tables(300)
LONG_BROADCAST, LONG_EVENTS, _ = tables(1500)


def text(table, **options):
    return table.to_csv(index=False, **options)


def in_order(table):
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
    "periods with a point": lambda table: text(table.astype({"period": float})),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_any_saving_gives_the_clean_result(saving, clean, tmp_path):
    result = in_order(fill(tmp_path, SAVINGS[saving](BROADCAST), SAVINGS[saving](EVENTS)))
    numbers = ["time", "x", "y", "seen"]
    np.testing.assert_array_equal(result[numbers], clean[numbers])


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
        assert_frame_equal(in_order(read(tmp_path / target))[["x", "y"]], clean[["x", "y"]])


def test_rows_columns_and_sightings_come_back_as_they_were(tmp_path):
    given = BROADCAST.sample(frac=1, random_state=0).assign(Note="007", x=BROADCAST.x + 1e-7)
    fill(tmp_path, given)
    result = pd.read_csv(tmp_path / "out.csv", dtype={"Note": str}, converters={"x": float})
    assert result[["x", "y"]].notna().all(axis=None)
    result.loc[result.pop("seen") == 0, ["x", "y"]] = np.nan
    assert_frame_equal(result, given.reset_index(drop=True), check_exact=True)


def with_cell(table, column, value):
    changed = table.astype({column: object})
    changed.loc[table.x.notna().idxmax(), column] = value
    return changed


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
    "not UTF-8": (text(BROADCAST).encode("utf-16"), None),
    "'seen' column already": (BROADCAST.assign(seen=1), None),
    "on another clock. In period 1 they run from 27": (BROADCAST, EVENTS.assign(time=EVENTS.time + 2700)),
    "not in minutes or frames": (BROADCAST.assign(time=BROADCAST.time * 5), None),
    "not in minutes": (BROADCAST.assign(time=BROADCAST.time / 60), None),
    "if -12 s is added": (LONG_BROADCAST, LONG_EVENTS.assign(time=LONG_EVENTS.time + 12)),
    "if -280 s is added": (LONG_BROADCAST, LONG_EVENTS.assign(time=LONG_EVENTS.time + 280)),
    "In period 1 they fit": (LONG_BROADCAST, LONG_EVENTS.assign(time=LONG_EVENTS.time + 40, agent="NA")),
    "fit only if mirrored in x and y": (
        LONG_BROADCAST,
        LONG_EVENTS.assign(x=-LONG_EVENTS.x, y=-LONG_EVENTS.y),
    ),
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
