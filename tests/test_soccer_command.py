"""`python -m examples.soccer demo`, end to end."""

import re

import pytest
from matplotlib.image import imread

from examples.soccer import demo
from examples.soccer.__main__ import main
from examples.soccer.storage import load_match


def test_demo_prints_scores_and_saves_a_picture(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "load_match", lambda: [half.cut(slice(1000)) for half in load_match()])
    main(["demo", "--steps", "3", "--seed", "1", "--out", str(tmp_path / "new" / "folder")])

    printed = capsys.readouterr().out
    for system in "Linear interpolator", "STT", "Event2Tracking":
        assert re.search(rf"^{system} +\d+\.\d\d +\d+\.\d\d$", printed, re.MULTILINE)
    assert "simulated" in printed
    assert "derived from the ball's track" in printed
    assert imread(tmp_path / "new" / "folder" / "soccer-demo.png")[..., :3].std() > 0.05


@pytest.mark.parametrize(
    ("option", "value"), [("--steps", "0"), ("--steps", "1.5"), ("--seed", "-1"), ("--out", __file__)]
)
def test_bad_options_are_named(option, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", option, value])
    assert re.search(f"{option}: wanted .*, got '{re.escape(value)}'", capsys.readouterr().err)
