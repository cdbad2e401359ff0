"""DistributedDataParallel over two local processes, one of which has no events."""

import os
import sys
from datetime import timedelta
from itertools import product

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import axialformer as af
from tests.support.cases import ROTARY, assert_close

# For the process without events: their number (all masked), and whether its agents are absent too.
LACKS = [(0, False), (3, False), (0, True)]


def build(timed, checkpoint):
    torch.manual_seed(0)
    options = {"window": af.Window(2, 0), "rotary": ROTARY} if timed else {}
    return af.AxialTransformer(8, 2, 2, context_dim=6, checkpoint=checkpoint, **options)


def loss(model, rank, step):
    torch.manual_seed(2 * step + rank)
    events, empty = LACKS[step] if rank else (4, False)
    y = model(
        torch.randn(2, 6, 3 + rank, 8),
        torch.randn(2, events, 6),
        mask=torch.rand(2, 6, 3 + rank) < (0 if empty else 0.7),
        context_mask=torch.full((2, events), rank == 0),
        context_times=torch.randint(4, (2, events)),
    )
    return y[..., 0].square().mean()


def train(rank, rendezvous):
    torch.set_num_threads(1)
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", rendezvous, timedelta(seconds=60), world_size=2, rank=rank)
    for timed, checkpoint in product((False, True), repeat=2):
        alone, shared = build(timed, checkpoint), DistributedDataParallel(build(timed, checkpoint))
        for step in range(len(LACKS)):
            alone.zero_grad()
            shared.zero_grad()
            loss(shared, rank, step).backward()
            ((loss(alone, 0, step) + loss(alone, 1, step)) / 2).backward()
            actual, expected = ([each.grad for each in model.parameters()] for model in (shared, alone))
            assert_close(actual, expected, 1e-5)
    distributed.destroy_process_group()


def test_both_processes_get_the_mean_gradient(tmp_path):
    torch.multiprocessing.spawn(train, ((tmp_path / "rendezvous").as_uri(),), nprocs=2)
