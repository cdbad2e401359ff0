"""Attention without its projections, at growing sizes."""

import math
from statistics import linear_regression

import torch

from axialformer import backends
from axialformer.plan.patterns import Pattern
from benchmarks.cores import sequences
from benchmarks.workloads import DEVICE, sized

LENGTHS = tuple(map(sized, (250, 500, 1000, 2000)))
FRAMES, CROWDS = sized(150), (4, 8, 16, 32)


def _core(backend, *grids):
    rows = torch.randn(math.prod(grids[0]), 4, 32, device=DEVICE)
    patterns = [Pattern(*[sequences(*grid, DEVICE)] * 2) for grid in grids]
    return lambda: tuple(backends.attend(backend, rows, rows, rows, pattern) for pattern in patterns)


def axial(backend, time, agents):
    return _core(backend, (1, agents, time), (time, 1, agents))


def joint(backend, time, agents):
    return _core(backend, (1, 1, time * agents))


def exponent(sizes, costs):
    return linear_regression([math.log(size) for size in sizes], [math.log(cost) for cost in costs]).slope
