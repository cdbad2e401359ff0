"""The modules and random inputs that are timed."""

import os
from dataclasses import dataclass, replace

import pytest
import torch

import axialformer as af

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOKE = os.environ.get("BENCHMARKS_SMOKE") == "1"  # tiny sizes, to try the code and not the speed
RATE = 5  # frames a second

both_modes = pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="measures the CPU kernels")


def titled(title, trains):
    return f"{title}, {'training' if trains else 'inference'}"


def sized(count):
    return max(2, count // 50) if SMOKE else count


@dataclass(frozen=True)
class Shape:
    batch: int
    time: int
    agents: int
    events: int = 0
    absent: float = 0
    scattered: bool = False  # tokens are absent independently, instead of outside each agent's stay
    dim: int = 128
    heads: int = 4
    timed: bool = False  # as in the README: a window, rotary time, and events with times


SHAPES = {
    "soccer": Shape(4, 300, 23, 30),
    "soccer, half absent": Shape(4, 300, 23, 30, 0.5),
    "soccer, half absent at random": Shape(4, 300, 23, 30, 0.5, scattered=True),
    "soccer, three quarters absent": Shape(4, 300, 23, 30, 0.75),
    "driving": Shape(8, 91, 128, 256, 0.6),
    "pedestrians": Shape(64, 20, 40, 0, 0.75),
    "sensors": Shape(8, 24, 207),
    "skeletons": Shape(32, 64, 25, dim=64, heads=8),
    "short clips": Shape(3, 45, 23, 30),
    "tiny": Shape(1, 10, 5, 3),
    "tiny, masked": Shape(1, 10, 5, 3, 0.3),
}


def presence(shape):
    """Agents enter and leave, and some slots stay empty. Exactly the stated share of tokens is absent."""
    grid = (shape.batch, shape.time, shape.agents)
    if shape.scattered:
        remoteness = torch.rand(grid)
    else:
        middle, fringe = torch.rand(2, shape.batch, 1, shape.agents)
        remoteness = (torch.linspace(0, 1, shape.time)[:, None] - middle).abs() + fringe
    ranks = remoteness.flatten().argsort().argsort().view(grid)
    return ranks < round(ranks.numel() * (1 - shape.absent))


def module_and_inputs(subject, shape, dtype=torch.float32, dropout=0.0, backend="auto", device=DEVICE):
    """``subject`` is "temporal", "spatial", "cross", "block", "stack" (one block deep) or "stack of 4"."""
    torch.manual_seed(0)
    if SMOKE:
        shape = replace(
            shape, batch=min(shape.batch, 2), time=min(shape.time, 12), agents=min(shape.agents, 5)
        )
    sizes = (shape.dim, shape.heads)
    layers = {"temporal": af.TemporalAttention, "spatial": af.SpatialAttention, "cross": af.CrossAttention}
    crosses = shape.events > 0 and subject not in ("temporal", "spatial")
    if subject in layers:
        module = layers[subject](*sizes, dropout=dropout, backend=backend)
    else:
        depth = 4 if subject == "stack of 4" else 1
        options = {"context_dim": shape.dim if crosses else None, "dropout": dropout, "backend": backend}
        if shape.timed:
            options |= {"window": af.Window(10, 10), "rotary": af.RotaryTime(min_period=0.8, max_period=60)}
        module = af.AxialTransformer(*sizes, depth, **options)
        module = module.blocks[0] if subject == "block" else module
    inputs = {"x": torch.randn(shape.batch, shape.time, shape.agents, shape.dim, dtype=dtype)}
    if shape.absent:
        inputs["mask"] = presence(shape)
    if crosses:
        inputs["context"] = torch.randn(shape.batch, shape.events, shape.dim, dtype=dtype)
        if shape.absent:
            counts = torch.randint(shape.events // 2 + 1, shape.events + 1, (shape.batch, 1))
            inputs["context_mask"] = torch.arange(shape.events) < counts
    if shape.timed:
        inputs["times"] = torch.arange(shape.time, dtype=torch.float64) / RATE
        inputs["context_times"] = (
            torch.rand(shape.batch, shape.events, dtype=torch.float64) * shape.time / RATE
        )
    return module.to(device, dtype), {name: value.to(device) for name, value in inputs.items()}


def inference(module, inputs):
    return torch.no_grad()(lambda: module(**inputs))


def training(module, inputs):
    """Forward and backward, to the parameters and the inputs. The gradient of ``x`` comes last."""
    inputs = {name: value.detach().requires_grad_(name in ("x", "context")) for name, value in inputs.items()}
    sources = [each for each in (*module.parameters(), *reversed(inputs.values())) if each.requires_grad]
    gradient = torch.randn_like(inputs["x"])
    return lambda: torch.autograd.grad(module(**inputs), sources, gradient)


def useful_flops(module, inputs):
    """Matrix-product operations of one forward pass, counting only tokens that are present."""
    present = inputs.get("mask", torch.ones(inputs["x"].shape[:3], dtype=torch.bool, device=DEVICE))
    events = torch.tensor(0)
    if "context" in inputs:
        events = inputs.get("context_mask", torch.ones_like(inputs["context"][..., 0])).sum(1)
    pairs = {
        af.TemporalAttention: present.sum(1).square().sum(),
        af.SpatialAttention: present.sum(2).square().sum(),
        af.CrossAttention: (present.sum((1, 2)) * events).sum(),
    }
    total = 0
    for name, part in module.named_modules():
        if isinstance(part, torch.nn.Linear):
            total += (
                2 * part.weight.numel() * int((events if name.split(".")[-1] == "kv_proj" else present).sum())
            )
        elif type(part) in pairs:
            total += 4 * part.dim * int(pairs[type(part)])
    return total
