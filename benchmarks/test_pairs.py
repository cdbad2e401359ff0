"""A driving trunk with pair features, beside the same trunk on PyTorch Geometric.

The real scene runs if ``ARGOVERSE`` names a folder with an Argoverse 2 ``scenario.parquet`` and ``map.json``.
"""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import axialformer as af
from benchmarks import scenes
from benchmarks.contenders import COMPILER
from benchmarks.racing import race
from benchmarks.report import Gain, medians, milliseconds
from benchmarks.workloads import DEVICE, SMOKE, both_modes, sized, titled

DIM, HEADS = 128, 8
ARGOVERSE = os.environ.get("ARGOVERSE")
RIVALS = ["PyTorch Geometric", "PyTorch Geometric, compiled"]


@dataclass(frozen=True)
class Case:
    batch: int
    real: bool = False
    qcnet: bool = False

    def __str__(self):
        name = "Argoverse scene" if self.real else "simulated scene"
        return name + f", batch of {self.batch}" * (self.batch > 1) + ", gate and pair norm" * self.qcnet

    def scenes(self):
        batch = min(self.batch, 2) if SMOKE else self.batch
        made = scenes.argoverse(Path(ARGOVERSE), batch) if self.real else scenes.simulated(batch)
        return made._make(each.to(DEVICE) for each in made)


CASES = [Case(1), Case(4), Case(1, qcnet=True), Case(1, real=True), Case(16, real=True)]


class Gate(nn.Module):
    """QCNet's step between the heads and the output projection."""

    def __init__(self):
        super().__init__()
        self.to_gate, self.to_self = nn.Linear(2 * DIM, DIM), nn.Linear(DIM, DIM)

    def forward(self, mixed, x):
        return mixed + self.to_gate(torch.cat((mixed, x), 1)).sigmoid() * (self.to_self(x) - mixed)


def trunk(qcnet, backend):
    def block(name, kind):
        options = {"pair_norm": nn.LayerNorm(DIM), "gate": Gate()} if qcnet else {}
        layer = kind(DIM, HEADS, pair_dim=DIM, backend=backend, **options)
        feed_forward = nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.ReLU(), nn.Linear(4 * DIM, DIM))
        return af.AxialBlock(DIM, **{name: layer}, feed_forward=feed_forward)

    kinds = {"temporal": af.TemporalAttention, "cross": af.CrossAttention, "spatial": af.SpatialAttention}
    return af.AxialStack(block(name, kind) for name, kind in kinds.items())


def build(case, name, trains, backend="auto"):
    """Inference gives the present tokens' outputs. Training gives every gradient, the pair features' last."""
    made = case.scenes()
    mask, pairs, items = made.mask, made.pairs(), made.map_positions.shape[1]
    torch.manual_seed(1)
    module = trunk(case.qcnet, backend)
    x, gradient = torch.randn(2, *mask.shape, DIM, device=DEVICE)
    context = torch.randn(len(mask), items, DIM, device=DEVICE)
    features = [torch.randn(len(each.time), DIM, device=DEVICE) for each in pairs.values()]
    if name not in RIVALS:
        listed = zip(pairs, features, strict=True)
        given = {f"{kind}_pairs": pairs[kind].with_features(rows) for kind, rows in listed}
        forward = partial(module, x, context=context, mask=mask, **given)
    else:
        from benchmarks.edge_lists import Trunk

        module = Trunk(module, mask, items, pairs)
        x, gradient, context = x[mask], gradient[mask], context.flatten(0, 1)
        call = torch.compile(module, fullgraph=True, backend=COMPILER) if "compiled" in name else module
        forward = partial(call, x, context, features)
    module.to(DEVICE).train(trains)
    # The first layer's pair features come last: their gradient has been through the whole trunk.
    inputs = [each.requires_grad_(trains) for each in (x, context, *reversed(features))]
    sources, present = [*module.parameters(), *inputs], mask.flatten().nonzero()[:, 0]

    @torch.set_grad_enabled(trains)
    def function():
        if trains:
            return torch.autograd.grad(forward(), sources, gradient)
        return forward().flatten(0, 2).index_select(0, present) if name not in RIVALS else forward()

    if "compiled" in name:
        function()
    return function


@both_modes
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_trunk_against_edge_lists(benchmark, record, case, trains):
    if case.real and not ARGOVERSE:
        pytest.skip("ARGOVERSE names no folder with a real scene")
    results = race(
        benchmark, {name: partial(build, case, name, trains) for name in ("ours", *RIVALS)}, alike=RIVALS
    )
    record.update(row=titled(str(case), trains), gains=[Gain(RIVALS, 3, table="pairs")])
    if trains:
        record["memory"] = [min(RIVALS, key=lambda name: results[name]["peak_bytes"]), 1 / 3]
    elif not case.qcnet:
        made = case.scenes()
        counts = [int(made.mask.sum()), *(len(each.time) for each in made.pairs().values())]
        record["scene"] = [str(case), *map("{:,}".format, counts), scenes.CREDIT if case.real else ""]


def test_an_edge_list_computes_what_we_do(record):
    worst = 0
    for case in Case(2), Case(1, qcnet=True):
        mask, names = case.scenes().mask, ("ours", RIVALS[0])
        ours, theirs = ([build(case, name, False)(), *build(case, name, True)()[-5:]] for name in names)
        ours[1:3] = ours[1][mask], ours[2].flatten(0, 1)
        for found, expected in zip(ours, theirs, strict=True):
            worst = max(worst, ((found - expected).norm() / expected.norm()).item())
    assert worst < 1e-3  # a ReLU's gradient jumps where rounding takes its input across 0
    label = "Largest relative difference from PyTorch Geometric, in a trunk's output and inputs' gradients"
    record["figures"] = [[label, f"{worst:.1e}", "under 1e-3"]]


def searching(agents, items):
    """One frame, with everything spread evenly over a square kilometre."""
    torch.manual_seed(0)
    positions = 1000 * torch.rand(1, 1, sized(agents), 2, device=DEVICE)
    others = 1000 * torch.rand(1, sized(items), 2, device=DEVICE) if items else None
    return lambda: af.Pairs.near(positions, others, radius=scenes.RADIUS).other


def test_finding_pairs(benchmark, record):
    sizes = {"5,000 agents": (5000, 0), "5,000 agents and 20,000 map items": (5000, 20_000)}
    results = race(benchmark, {name: partial(searching, *each) for name, each in sizes.items()})
    record["row"] = "`Pairs.near`"
    record["figures"] = [
        [
            f"`Pairs.near` within {scenes.RADIUS} m, for {name} in a square kilometre",
            f"{milliseconds(seconds)} ms and {results[name]['peak_bytes'] / 1e6:.0f} MB "
            f"for {len(searching(*sizes[name])()):,} pairs",
            "",
        ]
        for name, seconds in medians(results).items()
    ]
