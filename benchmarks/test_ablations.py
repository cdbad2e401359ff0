"""Our stack against itself: with tokens absent, and with its fast routes turned off."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import axialformer as af
from axialformer.backends.cpu import ops
from benchmarks import test_pairs, test_real_time
from benchmarks.contenders import contender
from benchmarks.racing import race
from benchmarks.report import Gain
from benchmarks.workloads import DEVICE, SHAPES, both_modes, cpu_only, module_and_inputs, titled


class Lora(nn.Module):
    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class SwiGlu(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.widen, self.narrow = nn.Linear(dim, 6 * dim), nn.Linear(3 * dim, dim)

    def forward(self, x):
        gate, value = self.widen(x).chunk(2, -1)
        return self.narrow(F.silu(gate) * value)


def with_lora(model):
    for layer in list(model.requires_grad_(False).modules()):
        for name, part in list(layer.named_children()):
            if name.endswith("_proj"):
                setattr(layer, name, Lora(part))


def with_swiglu(model):
    for block in model.blocks:
        block.feed_forward = SwiGlu(model.dim)


def unfused(model):
    """A sublayer with a hooked module runs module by module."""
    for part in model.modules():
        if isinstance(part, nn.Linear):
            part.register_forward_hook(lambda *_: None)


def build(shape, trains, change=None, backend="auto", name="ours"):
    model, inputs = module_and_inputs("stack", SHAPES[shape], backend=backend)
    if change:
        change(model)
    return contender(name, model.to(DEVICE), inputs, trains)


VARIANTS = {
    "LoRA": {"change": with_lora},
    "SwiGLU": {"change": with_swiglu},
    "compiled": {"name": "ours, compiled"},
}


@both_modes
@pytest.mark.parametrize("variant", VARIANTS)
def test_absent_tokens_are_skipped(benchmark, record, variant, trains):
    shapes = {"ours": "soccer, three quarters absent", "ours, dense": "soccer"}
    race(
        benchmark,
        {name: partial(build, shape, trains, **VARIANTS[variant]) for name, shape in shapes.items()},
    )
    record["row"] = titled(f"{shapes['ours']}, {variant}", trains)
    record["gains"] = [Gain(["ours, dense"], 3, table="absent")]


@cpu_only
@both_modes
def test_each_fast_route_pays(benchmark, record, trains):
    routes = {
        "`cpu`": (None, "cpu"),
        "`cpu`, module by module": (unfused, "cpu"),
        "`sdpa`": (None, "sdpa"),
        "`sdpa`, module by module": (unfused, "sdpa"),
    }
    fused, modules, sdpa, sdpa_modules = routes
    race(
        benchmark,
        {name: partial(build, "soccer", trains, *each) for name, each in routes.items()},
        alike=routes,
    )
    record["row"] = titled("soccer, ablation", trains)
    record["gains"] = [
        Gain([rival], 1.1, f"ours is {ours}", ours, "ablations")
        for ours, rival in ((fused, modules), (fused, sdpa), (modules, sdpa_modules))
    ]


def _called(plan, name, projection, x):
    return projection(x)


def _tiny():
    return build("tiny", False)


def _large():
    """Over 32 MB, glibc maps every new tensor afresh. Below that it depends on the process's past."""
    return contender("ours", *module_and_inputs("stack", replace(SHAPES["soccer"], batch=12)), False)


def _live():
    return test_real_time.stream(5)


def _wide_live():
    model, frame = af.AxialTransformer(256, 8, 4, window=af.Window(50, 0)).eval(), torch.randn(1, 1, 23, 256)
    _, state = model.step(frame.expand(-1, 51, -1, -1), None)

    def step():
        nonlocal state
        _, state = model.step(frame, state)

    return step


def _trunk():
    return test_pairs.build(test_pairs.Case(1), "ours", True)


# Each smaller route: what it is, a stack that takes it, and what to replace so that it does not.
SHORT_CUTS = {
    "rows written in place, soccer at batch 12": (
        _large,
        "axialformer.backends.cpu.ops.run",
        lambda call, spent=False, run=ops.run: run(call),
    ),
    "weights read unpacked for few rows, tiny": (_tiny, "axialformer.backends.cpu.layout._FEW_ROWS", 0),
    "weights read unpacked for few rows, step at dim 256": (
        _wide_live,
        "axialformer.backends.cpu.layout._FEW_ROWS",
        0,
    ),
    "a kernel for one query, step": (
        _live,
        "axialformer.backends.cpu.launch._takes_lone_queries",
        lambda job: False,
    ),
    "new keys written by the fused kernel, step": (
        _live,
        "axialformer.stream.cache.Memory.reserve",
        lambda *_: None,
    ),
    "our products for a lone projection, driving trunk, training": (
        _trunk,
        "axialformer.attention.projected",
        _called,
    ),
    "sequences trimmed for `sdpa`, three quarters absent": (
        partial(build, "soccer, three quarters absent", False, backend="sdpa"),
        "axialformer.backends.stock.trim",
        lambda pattern: pattern,
    ),
}


def short_cut(name, taken):
    builder, target, replacement = SHORT_CUTS[name]
    if not taken:
        patch(target, replacement).start()  # for the rest of this worker's life
    return builder()


@cpu_only
@pytest.mark.parametrize("name", SHORT_CUTS)
def test_each_short_cut_pays(benchmark, record, name):
    race(
        benchmark, {"ours": partial(short_cut, name, True), "without it": partial(short_cut, name, False)}, 15
    )
    record.update(row=name, gains=[Gain(["without it"], 1.1, table="ablations")])
