"""`convert`, on the small files that come with kloppy. The downloads are replaced by those files."""

from pathlib import Path

import kloppy
import pandas as pd
import pytest

from examples.soccer import providers
from examples.soccer.checkpoints import load_model
from tests.support.soccer_files import run

SAMPLES = Path(kloppy.__file__).parent / "tests" / "files"
FILES = {
    "skillcorner": ["skillcorner_meta_data.json", "skillcorner_v3_raw_data.jsonl"],
    "sportec": ["sportec_meta.xml", "sportec_positional.xml", "sportec_events.xml"],
    "metrica": ["metrica_home.csv", "metrica_away.csv"],
    "metrica-epts": ["epts_metrica_metadata.xml", "epts_metrica_tracking.txt", "metrica_events.json"],
}
pytestmark = pytest.mark.filterwarnings("ignore:Could not determine orientation")


def paths(provider):
    return [SAMPLES / name for name in FILES[provider]]


@pytest.mark.parametrize(
    ("provider", "agent", "position"),
    [
        ("sportec", "DFL-OBJ-002G3I", (0.35, -25.26)),  # as the file has it
        ("metrica", "home_11", ((0.00082 - 0.5) * 105, (0.48238 - 0.5) * 68)),
        ("skillcorner", None, None),
        ("metrica-epts", None, None),
    ],
)
def test_a_providers_files_become_tables_that_can_be_filled(provider, agent, position, tmp_path):
    run("convert", provider, *paths(provider), "--out", tmp_path)
    events = (
        ["--events", tmp_path / "events.csv"] if provider == "sportec" else []
    )  # the other is cut differently
    run("reconstruct", tmp_path / "tracking.csv.gz", *events, "--out", tmp_path / "out.csv")
    rows = pd.read_csv(tmp_path / "out.csv")
    assert set(rows.team) == {"home", "away", "ball"}
    assert set(rows.period) == {1, 2}
    assert (rows[["x", "y"]].abs() < [65, 45]).all(axis=None)
    if agent:
        assert tuple(rows[rows.agent == agent].iloc[0][["x", "y"]]) == pytest.approx(position, abs=0.01)


def test_events_come_in_the_trackings_coordinates(tmp_path):
    run("convert", "sportec", *paths("sportec"), "--out", tmp_path)
    pass_ = pd.read_csv(tmp_path / "events.csv").iloc[0]
    assert (pass_.x, pass_.y) == pytest.approx((56.41 - 50, 68 - 34))  # the file's, from a corner of 100 x 68


@pytest.mark.parametrize("source", ["open-idsse", "open-metrica"])
def test_open_matches_can_be_trained_on(source, tmp_path, monkeypatch):
    tracking, events = providers.PROVIDERS["sportec"](*paths("sportec"))
    monkeypatch.setattr(kloppy.sportec, "load_open_tracking_data", lambda match, only_alive: tracking)
    monkeypatch.setattr(kloppy.sportec, "load_open_event_data", lambda match: events)
    monkeypatch.setattr(
        kloppy.metrica, "load_open_data", lambda match: providers.PROVIDERS["metrica"](*paths("metrica"))[0]
    )
    run("convert", source, "1", "--out", tmp_path)
    logged = [f"events={path}" for path in tmp_path.glob("events.csv")]
    run("train", "--match", f"truth={tmp_path / 'tracking.csv.gz'}", *logged, "--steps", 2, "--out", tmp_path)
    assert len(logged) == (source == "open-idsse")
    assert all(weight.isfinite().all() for weight in load_model(tmp_path / "last.ckpt")[0].parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sportec", "a"], "takes META TRACKING [EVENTS]"),
        (["metrica", *paths("sportec")[:2]], "could not read"),
    ],
)
def test_wrong_files_are_named(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("convert", *arguments, "--out", tmp_path)
    assert message in capsys.readouterr().err
