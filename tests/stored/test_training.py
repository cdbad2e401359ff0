"""A soccer training run that a user left halfway still carries on.

A stored file is never remade. Both were written by `train(RECIPE, made_up_matches(), out)` at commit a3ac858,
on torch 2.13 and Lightning 2.6.

- `training/last.ckpt`: what the run left when it was killed after 64 steps, with its folder renamed `run`.
- `training/finished.safetensors`: the weights that it reached when it was not killed.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from examples.soccer.checkpoints import read_checkpoint, write_checkpoint
from examples.soccer.events import Events
from examples.soccer.models import Architecture
from examples.soccer.recipes import Recipe
from examples.soccer.sampling import Footage
from examples.soccer.tracking import Tracking
from examples.soccer.training import train

pytestmark = pytest.mark.filterwarnings("ignore:The dirpath has changed")

STORED = Path(__file__).with_name("training")
RECIPE = Recipe(
    architecture=Architecture(dim=8, ff_dim=16, num_heads=2, depth=1, event_depth=1, reach=5, proximity=True),
    anchored=True,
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
