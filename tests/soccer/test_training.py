"""Training: its three kinds of data, its checkpoints, resuming, bf16 and two processes."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from examples.soccer import training
from examples.soccer.checkpoints import SHIPPED, load_model, read_checkpoint
from examples.soccer.files import InputError
from examples.soccer.filling import fill_tracking
from examples.soccer.models import Architecture
from examples.soccer.recipes import RECIPES
from examples.soccer.sampling import Footage, Round
from examples.soccer.training import position_loss, train
from tests.support.soccer_files import fill, run, save, simulated, tables

TINY = Architecture(dim=8, ff_dim=16, num_heads=2, depth=1, event_depth=1, reach=5, proximity=True)
QUICK = replace(RECIPES["ours"], architecture=TINY, window=8, batch_size=2, steps=6)
MATCHES = [[Footage(truth=simulated(200).answers)]]


def weights(recipe, out, **options):
    return parameters_to_vector(
        train(recipe, MATCHES, out, enable_progress_bar=False, **options).parameters()
    )


@pytest.fixture
def files(tmp_path):
    names = "broadcast", "events", "truth"
    return {
        name: f"{name}={save(table, tmp_path / name)}" for name, table in zip(names, tables(200), strict=True)
    }


def test_loss_weighs_agents_and_skips_missing_targets():
    arguments = (
        torch.zeros(3, 2),
        torch.tensor([[3.0, 4], [torch.nan, torch.nan], [0, 1]]),
        torch.tensor([1, 1, 3]),
    )
    assert position_loss(*arguments) == (5 + 3 * 1) / 4
    assert position_loss(*arguments, squared=True) == (25 + 3 * 1) / 4


def test_the_paper_recipe_is_the_papers():
    recipe = RECIPES["paper"]
    learner = training.Learner(recipe, MATCHES, [])
    assert sum(weight.shape == (512, 128) for weight in learner.parameters()) == 4 + 4
    [settings] = learner.configure_optimizers().param_groups
    assert (settings["lr"], settings["weight_decay"], recipe.ball_weight) == (1e-4, 0, 11)

    inputs, _, is_ball = Round([[Footage(truth=simulated().answers)]], recipe, 1, [0])[0]
    assert_close(inputs.times, torch.arange(300, dtype=torch.float64) / 5)
    assert (inputs.tokens[:, is_ball, 0] * inputs.scales[:, is_ball] < -52.5).all(), "off the pitch"
    assert (inputs.tokens[..., 2:].sum(dim=-1) == 3).all(), "one role, one team and one formation"
    assert not inputs.anchors.any()


def test_a_killed_run_carries_on_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "ROUND_STEPS", 2)
    whole, step, steps = weights(QUICK, tmp_path / "whole"), training.Learner.training_step, []

    def step_until_killed(self, batch):
        steps.append(self.global_step)
        if len(steps) == 4:
            raise MemoryError
        return step(self, batch)

    monkeypatch.setattr(training.Learner, "training_step", step_until_killed)
    with pytest.raises(MemoryError):
        weights(QUICK, tmp_path / "killed")
    assert torch.equal(weights(QUICK, tmp_path / "killed"), whole)
    assert torch.equal(weights(QUICK, tmp_path / "killed"), whole)
    assert steps == [0, 1, 2, 3, 2, 3, 4, 5]
    assert not torch.equal(weights(replace(QUICK, seed=1), tmp_path / "other"), whole)
    with pytest.raises(InputError, match=r"other settings \(seed\)"):
        weights(replace(QUICK, seed=1), tmp_path / "killed")


def test_bf16_trains_near_float32(tmp_path):
    full, half = weights(QUICK, tmp_path / "32"), weights(QUICK, tmp_path / "16", precision="bf16-mixed")
    assert 0 < (full - half).abs().mean() < QUICK.learning_rate / 3


@pytest.mark.parametrize("kinds", ["truth", "truth broadcast events", "broadcast events", "broadcast"])
def test_each_kind_of_data_trains_a_checkpoint_that_fills_a_table(kinds, files, tmp_path):
    match, out = [files[kind] for kind in kinds.split()], tmp_path / "run"
    run(
        "train",
        "--match",
        *match,
        "--validation",
        *files.values(),
        "--recipe",
        "demo",
        "--steps",
        2,
        "--out",
        out,
    )
    assert load_model(out / "best.ckpt")[1] == replace(RECIPES["demo"], steps=2)
    assert fill(tmp_path, tables(200)[0], None, "--checkpoint", out / "last.ckpt").x.abs().lt(70).all()


def test_two_processes_train_on_clips_of_their_own(files, tmp_path):
    arguments = ["train", "--match", files["truth"], "--recipe", "demo", "--steps", "2", "--batch-size", "1"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "examples.soccer",
            *arguments,
            "--validation",
            files["truth"],
            "--devices",
            "2",
            "--out",
            tmp_path / "two",
        ],
        check=True,
        timeout=300,
    )
    run(*arguments, "--out", tmp_path / "one")
    one, two = (
        parameters_to_vector(load_model(tmp_path / name / "last.ckpt")[0].parameters())
        for name in ("one", "two")
    )
    assert 1e-4 < (one - two).abs().mean() < 2 * RECIPES["demo"].learning_rate


def test_the_shipped_checkpoint_still_means_what_it_did():
    """A change to the features or the smoother moves these, and needs a new format version."""
    positions = fill_tracking(simulated().visible, simulated().events, *load_model())
    expected = [[32.502, -0.312], [-30.899, -8.231], [-18.236, 1.235]]
    assert_close(positions[200, [0, 3, 22]].tolist(), expected, atol=0.02, rtol=0)
    assert SHIPPED.stat().st_size < 5e6


def test_a_checkpoint_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(read_checkpoint(SHIPPED) | {"extra": Planted()}, tmp_path / "planted.ckpt")
    with pytest.raises(InputError, match="pickled code"):
        load_model(tmp_path / "planted.ckpt")
    assert not (tmp_path / "ran").exists()


def test_newer_and_damaged_checkpoints_are_named(tmp_path):
    torch.save(read_checkpoint(SHIPPED) | {"format_version": 2}, tmp_path / "newer.ckpt")
    with pytest.raises(InputError, match="format version 2"):
        load_model(tmp_path / "newer.ckpt")
    with pytest.raises(InputError, match="damaged"):
        load_model(save(SHIPPED.read_bytes()[:5000], tmp_path / "cut.ckpt"))
