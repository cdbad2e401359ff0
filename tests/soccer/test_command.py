"""The commands other than `reconstruct` and `train`, end to end."""

import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from PIL import Image

from examples.soccer.__main__ import main
from examples.soccer.paper import study
from examples.soccer.plots import pitch
from examples.soccer.recipes import RECIPES, SYSTEMS
from examples.soccer.storage import load_match
from examples.soccer.training import demo, loop
from tests.support.soccer_files import fill, run, save, tables


def test_demo_prints_scores_and_saves_a_picture(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "load_match", lambda: [half.cut(slice(1000)) for half in load_match()])
    main(["demo", "--steps", "3", "--seed", "1", "--out", str(tmp_path / "new" / "folder")])

    printed = capsys.readouterr().out
    for system in "Straight lines", "STT", "Event2Tracking":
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


def test_evaluate_scores_rows_in_play_and_the_unseen_apart(tmp_path, capsys):
    truth = tables(100)[2].assign(x=np.tile(np.arange(23), 100), y=10, in_play=lambda rows: rows.time < 10)
    is_ball, seen = truth.agent == "ball", truth.time < 5
    error = np.select([~truth.in_play, is_ball, seen], [7, 4, 1], 3)
    radius = np.where(truth.time < 9, 3.5, 2)  # holds four fifths of the unseen players, and never the ball
    result = truth.assign(y=truth.y + error, radius=radius, seen=seen & ~is_ball).drop(columns="in_play")
    run("evaluate", save(result[1:], tmp_path / "result.csv"), save(truth, tmp_path / "truth.csv"))
    printed = capsys.readouterr().out
    assert re.search(r"all +2\.00 +4\.00\nunseen +3\.00 +4\.00\nshare within radius +0\.80 +0\.00", printed)
    assert "over 12 m/s: 0.000%" in printed  # everyone jumps by 2 m in play, and by 4 m only after it
    assert "Not scored: 1 rows" in printed
    with pytest.raises(SystemExit, match="2"):
        run("evaluate", tmp_path / "truth.csv", tmp_path / "result.csv")
    assert "Give the result first" in capsys.readouterr().err


def test_plot_draws_a_moment_and_animates_a_passage(tmp_path, capsys):
    broadcast, events, truth = tables(100)
    fill(tmp_path, broadcast, events)
    plot = "plot", tmp_path / "out.csv", "--events", tmp_path / "events.csv", "--time"
    run(*plot, 5, "--truth", save(truth, tmp_path / "truth.csv"), "--out", tmp_path / "moment.png")
    run(*plot, 5, "--until", 6, "--out", tmp_path / "passage.gif")
    assert imread(tmp_path / "moment.png")[..., :3].std() > 0.05
    with Image.open(tmp_path / "passage.gif") as animation:
        assert (animation.n_frames, animation.info["duration"]) == (6, 200)
    with pytest.raises(SystemExit, match="2"):
        run(*plot, 500, "--out", tmp_path / "late.png")
    assert "period 1 runs from 0 to 19.8 s" in capsys.readouterr().err


def test_a_player_keeps_their_number_and_colour_after_half_time(tmp_path, monkeypatch):
    first = tables(50)[0].replace({"team": {"home": r"$\frac$ FC"}})
    result = fill(tmp_path, pd.concat([first, first.assign(period=2, x=-first.x)]))
    drawn, draw = [], pitch._draw
    monkeypatch.setattr(pitch, "_draw", lambda axes, *rest: drawn.append(axes) or draw(axes, *rest))
    for period in 1, 2:
        run("plot", tmp_path / "out.csv", "--time", 5, "--period", period, "--out", tmp_path / "moment.png")
    before, after = (sorted((text.get_text(), text.get_color()) for text in axes.texts) for axes in drawn)
    assert before == after
    assert [number for number, _ in before] == sorted(name[5:] for name in first.agent[:22])
    radii = [patch.radius for patch in drawn[0].patches if patch.get_alpha() == 0.1]
    assert sorted(radii) == sorted(result.query("period == 1 and time == 5 and seen == 0").radius)


def test_check_films_a_truth_and_scores_the_model_beside_the_baselines(tmp_path, capsys):
    _, events, truth = tables(300)
    run("check", save(truth, tmp_path / "truth.csv"), "--events", save(events, tmp_path / "events.csv"))
    printed = capsys.readouterr().out
    lines, model = (float(re.search(rf"{row} +([\d.]+)", printed)[1]) for row in ("lines: players", "\nall"))
    assert 0 < model < 0.7 * lines
    assert "simulated cameras, and logged events" in printed
    with pytest.raises(SystemExit, match="2"):
        run("check", save(tables(300)[0], tmp_path / "broadcast.csv"))
    assert "Give full-pitch tracking" in capsys.readouterr().err


def test_table1_scores_every_system_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "SEEDS", {10: 2, 60: 1})
    for part in "train", "test":
        (tmp_path / part).mkdir()
        for name, table in zip(("broadcast.csv.gz", "events.csv", "truth.csv.gz"), tables(200), strict=True):
            save(table, tmp_path / part / name)
    out = tmp_path / "out"
    run("table1", tmp_path, "--steps", 1, "--out", out)
    table = (out / "table1.md").read_text()
    for system in SYSTEMS.values():
        assert re.search(rf"\| {system} \| [\d.]+ ±[\d.]+ / [\d.]+ ±[\d.]+ \| [\d.]+ / [\d.]+ \|", table)
    assert re.search(r"\| Added timestamps long \|  \| [\d.]+ / [\d.]+ \|", table)
    assert len(list(out.glob("figure[456].png"))) == 3

    monkeypatch.setattr(loop.Learner, "training_step", lambda *_: pytest.fail("it trained again"))
    monkeypatch.setattr(study, "draw_figures", lambda *_: None)
    run("table1", tmp_path, "--steps", 1, "--out", out)
    assert (out / "table1.md").read_text() == table


def test_every_run_of_table1_trains_on_as_many_frames():
    base = RECIPES["small"]
    for name, recipe in study.runs(base):
        seconds = recipe.steps * recipe.batch_size * recipe.window / (6 if name.endswith("long") else 1)
        assert seconds == pytest.approx(base.steps * 60, rel=1e-3)
