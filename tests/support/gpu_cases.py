"""The stack and inputs of the GPU tests: the paper's sizes on a GPU, and tiny ones without."""

import math
from collections.abc import Iterator
from typing import Any

import pytest
import torch
from torch import Tensor

import axialformer as af
from tests.support.cases import DEVICE, running

# Several tiles of frames, and lengths that fill none.
BATCH, TIME, AGENTS, EVENTS, DIM, HEADS = (
    (2, 150, 23, 30, 128, 4) if DEVICE == "cuda" else (2, 4, 2, 3, 16, 1)
)
WINDOW = af.Window(past=TIME // 2, future=1)


@pytest.fixture(params=["sdpa", "cpu", "xformers", "triton"])
def backend(request: pytest.FixtureRequest) -> Iterator[str]:
    if request.param == "cpu" and DEVICE != "cpu":
        pytest.skip("the cpu back end takes no CUDA tensors")
    if request.param == "triton":
        pytest.importorskip("triton")
    with running(request.param):
        yield request.param


def stack(backend: str, depth: int = 1, **options: Any) -> af.AxialTransformer:
    """The same weights on every back end."""
    torch.manual_seed(0)
    return af.AxialTransformer(DIM, HEADS, depth, context_dim=DIM, backend=backend, **options)


def dense(batch: int = BATCH, time: int = TIME) -> dict[str, Tensor]:
    return {"x": torch.randn(batch, time, AGENTS, DIM), "context": torch.randn(batch, EVENTS, DIM)}


def padded(time: int = TIME) -> dict[str, Tensor]:
    """NaN under both masks. In the first clip, a frame, an agent and the context have nothing to read."""
    inputs = dense(time=time)
    mask, key_mask = torch.rand(2, BATCH, time, AGENTS) < 0.8
    context_mask = torch.arange(EVENTS).expand(BATCH, -1) % 3 != 1
    mask[0, 0] = mask[0, :, 0] = True
    key_mask[0, 0] = key_mask[0, :, 0] = mask[1, 1] = context_mask[0] = False
    inputs["x"][~mask] = inputs["context"][~context_mask] = math.nan
    return inputs | {"mask": mask, "key_mask": key_mask, "context_mask": context_mask}


def pair_bias(time: int = TIME) -> dict[str, Tensor]:
    return {"pair_bias": torch.randn(BATCH, time, 1, AGENTS, AGENTS)}


def clocks(time: int = TIME, dtype: torch.dtype = torch.float64) -> dict[str, Tensor]:
    return {
        "times": torch.arange(time).to(dtype),
        "context_times": torch.randint(time, (BATCH, EVENTS)).to(dtype),
    }
