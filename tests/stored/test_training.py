"""A soccer training run that a user left halfway still carries on, and stored weights still fill a match.

A stored file is never remade. The first two were written by `train(RECIPE, made_up_matches(), out)` at commit
a3ac858, on torch 2.13 and Lightning 2.6.

- `training/last.ckpt`: what the run left when it was killed after 64 steps, with its folder renamed `run`.
- `training/finished.safetensors`: the weights that it reached when it was not killed.
- `training/shipped.ckpt`: the weights that were shipped at that commit.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from examples.soccer.checkpoints import load_model, read_checkpoint, write_checkpoint
from examples.soccer.files.outliers import drop_wild
from examples.soccer.files.resampling import back_to_sightings
from examples.soccer.inference import reconstruct
from examples.soccer.models import Architecture
from examples.soccer.recipes import RECIPES, Recipe
from examples.soccer.tracking import Events, Tracking
from examples.soccer.training.loop import train
from examples.soccer.training.sampling import Footage
from tests.support.soccer_files import fill, simulated, tables

pytestmark = pytest.mark.filterwarnings("ignore:The dirpath has changed")

STORED = Path(__file__).with_name("training")
RECIPE = Recipe(
    architecture=Architecture(dim=8, ff_dim=16, num_heads=2, depth=1, event_depth=1, reach=5, proximity=True),
    inputs="ours",
    window=8,
    stride=4,
    learning_rate=3e-3,
    weight_decay=0.05,
    annealed=True,
    batch_size=2,
    steps=96,
)
TOLERANCE = 0.01  # as a share of how far the weights have left to move


def made_up_matches():
    """Integer arithmetic gives the same positions, and so the same checksum, on every machine."""
    frame, agent = np.arange(200)[:, None], np.arange(23)
    x = np.abs((frame * (1 + agent % 3) + 37 * agent) % 256 - 128) / 4 + 3 * agent - 49
    y = np.abs((frame * (1 + agent % 2) + 53 * agent) % 128 - 64) / 4 + 4 * (agent % 11) - 28
    truth = Tracking(
        times=np.arange(200) / 5,
        positions=np.stack([x, y], axis=-1).astype(np.float32),
        on_pitch=np.ones(x.shape, bool),
        roles=np.array([1, *[5] * 10, 0, *[5] * 10, 1]),
        sides=np.sign(agent - 11),
        shirts=agent,
    )
    touches = np.arange(5, 200, 15)
    events = Events(truth.times[touches], truth.ball[touches], touches % 11, np.zeros_like(touches))
    return [[Footage(truth, truth.keep((frame // 20 + agent) % 3 > 0), events)]]


def miss(out):
    """Train in `out`, and return how far that ends from the stored weights, in the tolerance's unit."""
    weights = train(RECIPE, made_up_matches(), out, enable_progress_bar=False).cpu().state_dict()
    stopped = read_checkpoint(STORED / "last.ckpt")["state_dict"]
    finished = load_file(STORED / "finished.safetensors")
    assert weights.keys() == finished.keys()
    missed = sum((weights[name] - finished[name]).abs().sum() for name in finished)
    return missed / sum((stopped[f"model.{name}"] - finished[name]).abs().sum() for name in finished)


def test_the_stored_run_carries_on_to_the_stored_weights(tmp_path):
    shutil.copy(STORED / "last.ckpt", tmp_path)
    steps = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: steps.append({int(state["step"]) for state in optimizer.state.values()})
    ):
        assert miss(tmp_path) < TOLERANCE
    assert steps == [{step} for step in range(64, 96)]
    assert read_checkpoint(tmp_path / "last.ckpt")["global_step"] == 96


def test_the_tolerance_would_show_lost_moments(tmp_path):
    checkpoint = read_checkpoint(STORED / "last.ckpt")
    for state in checkpoint["optimizer_states"][0]["state"].values():
        state["exp_avg"] = torch.zeros_like(state["exp_avg"])
    write_checkpoint(checkpoint, tmp_path / "last.ckpt")
    assert miss(tmp_path) > 5 * TOLERANCE


def test_the_first_shipped_weights_give_what_they_did(tmp_path):
    """A change to the features or the smoother moves these, and needs a new format version."""
    seen, events = simulated().visible, simulated().events
    result = reconstruct(*load_model(STORED / "shipped.ckpt"), drop_wild(seen), events)
    positions = back_to_sightings(result, seen.times, drop_wild(seen))[..., :2]
    expected = [[32.502, -0.312], [-30.899, -8.231], [-18.236, 1.235]]
    np.testing.assert_allclose(positions[200, [0, 3, 22]], expected, atol=0.02)
    rows = fill(tmp_path, tables()[0], None, "--checkpoint", STORED / "shipped.ckpt")
    assert rows.x.notna().all()
    assert rows.radius.isna().all()


def test_a_stored_run_keeps_its_recipe_when_the_named_one_has_changed(tmp_path, caplog):
    shutil.copy(STORED / "last.ckpt", tmp_path)
    train(RECIPES["ours"], made_up_matches(), tmp_path, enable_progress_bar=False)
    assert load_model(tmp_path / "last.ckpt")[1] == RECIPE
    assert "keeps its own architecture" in caplog.text
