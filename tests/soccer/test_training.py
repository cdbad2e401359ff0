"""Training: its three kinds of data, its checkpoints, resuming, bf16 and two processes."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from examples.soccer.checkpoints import SHIPPED, load_model, read_checkpoint
from examples.soccer.files.writing import InputError
from examples.soccer.filling import fill_tracking
from examples.soccer.models import Architecture
from examples.soccer.recipes import RECIPES
from examples.soccer.training import loop as training
from examples.soccer.training.learning import Muon, position_loss
from examples.soccer.training.loop import train
from examples.soccer.training.sampling import Footage, Round, grown
from tests.support.soccer_files import fill, run, save, simulated, tables

TINY = Architecture(
    dim=16, ff_dim=16, num_heads=2, depth=1, event_depth=1, reach=5, proximity=True, radius=True
)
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


def test_the_loss_is_least_for_a_radius_that_holds_nine_in_ten():
    targets = torch.stack([torch.arange(1.0, 102), torch.zeros(101)], dim=1)
    losses = [
        position_loss(torch.tensor([0.0, 0, radius]), targets, torch.ones(101)) for radius in range(1, 102)
    ]
    assert torch.stack(losses).argmin() + 1 == 91


def test_muon_moves_matrices_as_torchs_does():
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in [(16, 32), (16, 32), (48, 16)]]
    start, theirs = parameters_to_vector(ours).detach(), [each.detach().clone() for each in ours]
    settings = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = Muon(ours, **settings), torch.optim.Muon(theirs, adjust_lr_fn="match_rms_adamw", **settings)
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    moved, expected = (parameters_to_vector(each) - start for each in (ours, theirs))
    assert (moved - expected).norm() < 0.05 * expected.norm()  # torch orthogonalises in bf16


def test_clips_grow_and_each_step_keeps_its_frames():
    recipe = RECIPES["small"]
    stages = [grown(recipe, step) for step in (0, recipe.steps // 2, recipe.steps - 1)]
    assert [stage.window for stage in stages] == [5, 20, 60]
    assert {stage.window * stage.batch_size for stage in stages} == {60}


def test_the_paper_recipe_is_the_papers():
    recipe = RECIPES["paper"]
    learner = training.Learner(recipe, MATCHES, [], {})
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


def changed(part, **changes):
    return [[replace(LOGGED, **{part: replace(getattr(LOGGED, part), **changes)})]]


LOGGED = Footage(truth=simulated(200).answers, events=simulated(200).events)
OTHER_RUNS = [
    ("events", {"matches": changed("events", times=LOGGED.events.times + 0.1)}),
    ("events", {"matches": changed("events", agents=LOGGED.events.agents[::-1])}),
    ("positions", {"matches": changed("truth", positions=LOGGED.truth.positions + 1)}),
    ("validation data", {"validation": [LOGGED]}),
    ("teacher", {"teacher": 1}),
    ("devices", {"devices": 2}),
    ("precision", {"precision": "bf16-mixed"}),
]


def test_a_run_does_not_carry_on_with_other_data_or_hardware(tmp_path):
    same = {"recipe": replace(QUICK, steps=1), "matches": [[LOGGED]], "out": tmp_path}
    train(**same, enable_progress_bar=False)
    for cause, changes in OTHER_RUNS:
        with pytest.raises(InputError, match=f"other settings .*{cause}"):
            train(**same | changes)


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


def test_a_teacher_completes_a_broadcast_that_has_no_truth(files, tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(training, "train", lambda recipe, matches, *_, **__: given.extend(matches))
    run(
        "train",
        "--match",
        files["broadcast"],
        files["events"],
        "--match",
        files["truth"],
        "--teacher",
        SHIPPED,
        "--out",
        tmp_path,
    )
    [taught], [true] = given
    assert true.guess is None
    answers, unseen = taught.film(np.random.default_rng(0)).answers, ~taught.broadcast.seen
    guessed, strayed = (
        np.linalg.norm(each.positions - true.truth.positions, axis=-1) for each in (taught.guess, answers)
    )
    assert guessed[unseen].mean() < np.nanmean(strayed[unseen]) < 8
    assert strayed[~unseen].mean() < 0.5 * strayed[unseen].mean()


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
    expected = [[33.214, -1.963], [-30.64, -8.504], [-19.494, 0.14]]
    assert_close(positions[200, [0, 3, 22]].tolist(), expected, atol=0.02, rtol=0)
    assert SHIPPED.stat().st_size < 5e6
    assert load_model()[1] == RECIPES["ours"]


def test_a_checkpoint_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(read_checkpoint(SHIPPED) | {"extra": Planted()}, tmp_path / "planted.ckpt")
    with pytest.raises(InputError, match="pickled code"):
        load_model(tmp_path / "planted.ckpt")
    assert not (tmp_path / "ran").exists()


def test_newer_and_damaged_checkpoints_are_named(tmp_path):
    torch.save(read_checkpoint(SHIPPED) | {"format_version": 3}, tmp_path / "newer.ckpt")
    with pytest.raises(InputError, match="format version 3"):
        load_model(tmp_path / "newer.ckpt")
    with pytest.raises(InputError, match="damaged"):
        load_model(save(SHIPPED.read_bytes()[:5000], tmp_path / "cut.ckpt"))
