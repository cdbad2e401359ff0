"""The encodings beside the usual few lines, which keep their phases in float64 as ours do."""

import math
from functools import partial

import pytest
import torch

import axialformer as af
from benchmarks.racing import race
from benchmarks.workloads import DEVICE


def frequencies(dim, min_period, max_period):
    exponents = torch.arange(0, dim, 2, dtype=torch.float64, device=DEVICE) / dim
    return 2 * math.pi / (min_period * (max_period / min_period) ** exponents)


def inputs():
    torch.manual_seed(0)
    return torch.randn(4, 300, 23, 4, 32, device=DEVICE), 60 * torch.rand(
        4, 300, dtype=torch.float64, device=DEVICE
    )


def timestamps(name):
    _, times = inputs()
    if name == "ours":
        return partial(af.TimestampEncoding(128), times)
    table = frequencies(128, 2 * math.pi * 1e-3, 2 * math.pi * 10)

    def encode():
        phases = times[..., None] * table
        return torch.stack((phases.sin(), phases.cos()), -1).flatten(-2).float()

    return encode


def rotation(name):
    x, times = inputs()
    times = times[:, :, None, None]
    if name == "ours":
        return partial(af.RotaryTime(min_period=1, max_period=100), x, times)
    table = frequencies(32, 1, 100)

    def rotate():
        phases = times[..., None] * table
        turns = torch.complex(phases.cos().float(), phases.sin().float())
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (16, 2))) * turns).flatten(-2)

    return rotate


@pytest.mark.parametrize(("label", "build"), [("TimestampEncoding", timestamps), ("RotaryTime", rotation)])
def test_an_encoding(benchmark, record, label, build):
    torch.testing.assert_close(build("ours")(), build("plain torch")())
    race(benchmark, {name: partial(build, name) for name in ("ours", "plain torch")}, 1)
    record["row"] = f"{label}, soccer"
