"""The pedestrian example, on made-up files."""

import ast
import cmath
import random
import re
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

import axialformer
from examples import pedestrians
from examples.pedestrians.__main__ import main
from examples.pedestrians.data import (
    FILES,
    SCENES,
    VALIDATION,
    Clip,
    cut_clips,
    read_folder,
    read_recording,
    split,
)
from examples.pedestrians.model import Forecaster, constant_velocity
from examples.pedestrians.training import score, train
from tests.support.cases import assert_close


def write(path, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def walkers(seed, count=12):
    """People who enter every three steps, and slow down steadily over 24."""
    rng = random.Random(seed)
    for person in range(count):
        position, step = complex(rng.uniform(0, 9), rng.uniform(0, 9)), cmath.rect(0.8, rng.uniform(0, 7))
        for age in range(24):
            position += step * 0.93**age
            yield 10 * (3 * person + age), float(person), position.real, position.imag


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(FILES):
        write(tmp_path / name, sorted(walkers(seed)))
    return tmp_path


def test_errors_count_each_pedestrian_who_stays_for_twenty_steps(tmp_path):
    stops = [(10 * step, 1, min(step, 7), 0) for step in range(20)]  # missed by 1 m more at each step
    walks_on = [(10 * step, 2, 0, step) for step in range(21)]  # in two clips
    leaves = [(10 * step, 3, step**2, 5) for step in range(19)]
    comes_late = [(10 * step, 4, 3, 3) for step in range(9, 21)]
    after_a_gap = [(10 * step, 2, 0, 0) for step in range(22, 30)]
    clips = cut_clips(
        read_recording(write(tmp_path / "a", stops + walks_on + leaves + comes_late + after_a_gap))
    )
    assert [clip.mask.shape for clip in clips] == [(20, 3), (20, 3)]
    assert score(constant_velocity, clips).tolist() == pytest.approx([6.5 / 3, 12 / 3])


def test_the_least_ade_and_fde_are_taken_apart_for_each_person_and_without_the_single_forecast():
    guesses = torch.zeros(2, 3, 12, dtype=torch.complex64)
    guesses[0, 1, -1], guesses[0, 2] = 12, 2  # ADE 1 with FDE 12, and ADE 2 with FDE 2
    guesses[1, 1], guesses[1, 2] = 9, 4j
    clip = Clip(torch.zeros(20, 2, dtype=torch.complex64), torch.ones(20, 2, dtype=torch.bool))
    assert score(lambda *_: guesses, [clip]).tolist() == pytest.approx([0, 0, (1 + 4) / 2, (2 + 4) / 2])


@pytest.mark.parametrize("files", [*SCENES.values(), VALIDATION])
def test_training_shares_no_file_with_what_is_scored(files):
    training, scored = split({name: [name] for name in FILES}, files)
    assert scored == files
    assert sorted(name for (name,) in training) == sorted(set(FILES) - set(files))


def test_validation_scores_no_test_scene():
    assert not set(VALIDATION) & {name for names in SCENES.values() for name in names}


def forecast_all(model, positions, mask):
    """(time, agents, 21, 12), for one clip."""
    return model(positions[None], mask[None], torch.ones_like(mask[None])).unflatten(0, mask.shape)


def test_a_forecast_reads_neighbours_but_not_the_future_or_the_padding():
    torch.manual_seed(0)
    model = Forecaster()
    positions, mask = torch.randn(8, 4, dtype=torch.complex64), torch.ones(8, 4, dtype=torch.bool)
    mask[:, 3] = mask[:2, 2] = False
    forecasts = forecast_all(model, positions.where(mask, torch.nan), mask)
    assert forecasts.shape == (8, 4, 21, 12)
    seen = mask[:5, :3]
    assert_close(forecast_all(model, positions[:5, :3], seen)[seen], forecasts[:5, :3][seen], 1e-4)
    assert (forecast_all(model, positions[:, :1], mask[:, :1]) - forecasts[:, :1]).abs().max() > 0.01


def test_training_learns_that_people_slow_down(folder):
    training, test = split(read_folder(folder), SCENES["eth"])
    torch.manual_seed(0)
    model = Forecaster(dim=16, depth=1)
    train(model, training, steps=60, jitter=0.01, seed=0)
    single, _, best, _ = score(model, test)
    assert max(single, best) < 0.5 * score(constant_velocity, test)[0]


@pytest.mark.parametrize("validate", [False, True])
def test_the_command_prints_a_table_and_draws_the_test_scenes(folder, validate, capsys):
    main([str(folder), "--steps", "1", "--out", str(folder / "out"), *["--validate"] * validate])
    rows = re.findall(r"^(\w+) +(\S+) / \S+(?: +\S+ / \S+){2}$", capsys.readouterr().out, re.MULTILINE)
    assert [name for name, _ in rows] == (["validation"] if validate else [*SCENES, "mean"])
    if validate:
        assert not list((folder / "out").iterdir())
    else:
        assert float(rows[-1][1]) == pytest.approx(sum(float(ade) for _, ade in rows[:-1]) / 5, abs=1e-3)
        assert imread(folder / "out" / "pedestrians.png")[..., :3].std() > 0.05


@pytest.mark.parametrize(
    "text",
    [
        "0 1 2.5 3\n10 1 4 -5",
        "Hotel, 2009\nFrame,ID,X,Y\n0,1,2.5,3\n10,1,4,-5",
        "\ufeff0,1,2.5,3\r\n,,,\r\n10,1,4,-5\r\n",
        '\n"0";"1";"2.5";"3"\n1e1; 1.0; 4; -5\n\n',
    ],
)
def test_other_separators_and_empty_rows_read_alike(text, tmp_path):
    (tmp_path / "a").write_bytes(text.encode())
    grid = read_recording(tmp_path / "a")
    assert (grid.times.tolist(), grid.x.tolist()) == ([0, 10], [[[2.5, 3]], [[4, -5]]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("frame\tid\ty\tx\n0\t1\t2\t3", "line 1 is 'frame"),
        ("0;1;2;3\n\n10;1;2,5;3,5", "line 3 is '10;1;2,5;3,5', but each line must be four numbers"),
        ("0,1,,3", "line 1 is '0,1,,3'"),
        ("0 1 nan 3", "line 1 is '0 1 nan 3'"),
        ("0 1 2 3\n0 1 4 5", "agent 1.0 has 2 rows at time 0.0"),
        ("".join(f"{frame} 1 0 0\n" for frame in range(30)), "nobody stays for 20 steps, 10 frames apart"),
        ("", "nobody stays"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(folder, text, cause, capsys):
    (folder / "biwi_hotel.txt").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main([str(folder)])
    assert f"biwi_hotel.txt: {cause}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "has no uni_examples.txt"),
        (["--steps", "0"], "--steps: wanted"),
        (["--jitter", "nan"], "--jitter: wanted"),
    ],
)
def test_missing_files_and_bad_options_are_named(folder, options, cause, capsys):
    (folder / "uni_examples.txt").unlink()
    with pytest.raises(SystemExit, match="2"):
        main([str(folder), *options])
    assert cause in capsys.readouterr().err


def test_the_example_imports_public_names_only():
    imported = {
        f"{node.module}.{alias.name}"
        for path in Path(pedestrians.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("axialformer")
        for alias in node.names
    }
    assert imported
    assert imported <= {f"axialformer.{name}" for name in axialformer.__all__}
