"""The encodings beside the usual few lines, which keep their phases in float64 as ours do."""

import math
from functools import partial

import pytest
import torch

import axialformer as af
from benchmarks.peers import frequencies, rotated, turns
from benchmarks.racing import race
from benchmarks.report import Gain
from benchmarks.workloads import DEVICE, sized


def inputs():
    torch.manual_seed(0)
    times = 60 * torch.rand(4, sized(300), dtype=torch.float64, device=DEVICE)
    return torch.randn(*times.shape, 23, 4, 32, device=DEVICE), times


def timestamps(name):
    _, times = inputs()
    if name == "ours":
        return partial(af.TimestampEncoding(128), times)
    table = frequencies(128, 2 * math.pi * 1e-3, 2 * math.pi * 10, DEVICE)

    def encode():
        phases = times[..., None] * table
        return torch.stack((phases.sin(), phases.cos()), -1).flatten(-2).float()

    return encode


def rotation(name):
    x, times = inputs()
    times = times[:, :, None, None]
    if name == "ours":
        return partial(af.RotaryTime(min_period=1, max_period=100), x, times)
    table = frequencies(32, 1, 100, DEVICE)
    return lambda: rotated(x, turns(times, table))


@pytest.mark.parametrize(("label", "build"), [("TimestampEncoding", timestamps), ("RotaryTime", rotation)])
def test_an_encoding(benchmark, record, label, build):
    builders = {name: partial(build, name) for name in ("ours", "plain torch")}
    race(benchmark, builders, 15, alike=["plain torch"], tolerance=1e-6)
    record.update(row=f"{label}, soccer", gains=[Gain(["plain torch"], 1)])
