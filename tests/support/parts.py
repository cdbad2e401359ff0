"""A small stack, inputs that use all of its arguments, and an adapter to put in it."""

import torch
from torch import nn

import axialformer as af
from tests.support.cases import ROTARY


def example(batch=2, time=5, agents=3, events=4, dim=8):
    mask = torch.rand(batch, time, agents) < 0.7
    mask[0, :, 0] = mask[0, 1] = False
    return {
        "x": torch.randn(batch, time, agents, dim).where(mask[..., None], torch.nan),
        "context": torch.randn(batch, events, 6),
        "mask": mask,
        "key_mask": torch.rand(batch, time, agents) < 0.7,
        "times": torch.rand(batch, time).cumsum(1).double(),
        "context_mask": torch.rand(batch, events) < 0.7,
        "context_times": 3 * torch.rand(batch, events).double(),
        "pair_bias": torch.randn(batch, time, 1, agents, agents),
    }


def stack(windowed=True, depth=1, **options):
    timed = {"window": af.Window(1.5, 0), "rotary": ROTARY} if windowed else {}
    return af.AxialTransformer(8, 2, depth, context_dim=6, **timed, **options)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = (
            nn.Linear(base.in_features, 2, bias=False),
            nn.Linear(2, base.out_features, bias=False),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))
