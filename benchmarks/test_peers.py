"""Our stack beside the same stack on other libraries."""

import itertools
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from benchmarks import peers
from benchmarks.ceiling import ceiling, rates
from benchmarks.contenders import OPSETS, PEERS, contender, ready, timed_call
from benchmarks.racing import race
from benchmarks.report import FEWEST_TURNS, Gain, medians
from benchmarks.workloads import DEVICE, SHAPES, Shape, inference, module_and_inputs, titled, useful_flops

EAGER, COMPILED = ("stock", "SDPA"), ("stock, compiled", "SDPA, compiled")
LIBRARIES = ("x-transformers", "axial-attention")  # with weights of their own
ONNX = tuple(OPSETS) if DEVICE == "cpu" else ()
BOTH = (False, True)

# Batches are small enough for seven turns of every peer.
CASES = {
    **SHAPES,
    "driving": replace(SHAPES["driving"], batch=2),
    "pedestrians": replace(SHAPES["pedestrians"], batch=16),
    "skeletons": replace(SHAPES["skeletons"], batch=8),
    "wide": Shape(2, 125, 23, 30, dim=384, heads=6),
    "head size 12": Shape(3, 150, 17, 20, dim=96, heads=8),
    "head size 24": Shape(3, 150, 17, 20, dim=72, heads=3),
    "5,000 tokens": Shape(3, 75, 23, 30),
    "one clip": Shape(1, 300, 23, 30),
    "README": Shape(2, 100, 23, 8, 0.1, scattered=True, dim=64, timed=True),
    "README at soccer size": Shape(4, 300, 23, 30, 0.1, scattered=True, timed=True),
}


@dataclass(frozen=True)
class Row:
    """``target`` is the gain wanted over the fastest of ``base``."""

    shape: str
    trains: bool
    target: float | None
    base: tuple[str, ...] = EAGER
    onnx: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    dtype: torch.dtype = torch.float32
    dropout: float = 0.0
    threads: int | None = None
    reshapes: bool = False
    turns: int = FEWEST_TURNS

    def __str__(self):
        extras = {
            "bf16": self.dtype == torch.bfloat16,
            "dropout": self.dropout,
            "one thread": self.threads == 1,
            "two batches, each of a new shape": self.reshapes,
        }
        return titled(", ".join([self.shape, *filter(extras.get, extras)]), self.trains)

    def gains(self):
        compiles = COMPILED[0] in self.base
        gains = [
            Gain(self.base, self.target, "" if compiles else "eager peers only"),
            Gain(self.onnx, 1.5),
            Gain(self.libraries),
        ]
        return [gain for gain in gains if gain.over]


ROWS = [
    Row("soccer", False, 2.5, EAGER + COMPILED, ONNX, LIBRARIES),
    Row("soccer", True, 2.3, EAGER + COMPILED, (), LIBRARIES),
    Row("sensors", False, 2.5, EAGER + COMPILED, ONNX),
    Row("sensors", True, 2.3, EAGER + COMPILED),
    *(Row("soccer, half absent", trains, 4.5, EAGER + COMPILED) for trains in BOTH),
    *(Row("soccer, three quarters absent", trains, 8, EAGER + COMPILED) for trains in BOTH),
    *(
        Row(shape, trains, None, ("SDPA with a window",))
        for shape in ("README", "README at soccer size")
        for trains in BOTH
    ),
    Row("driving", False, 2),
    *(
        Row(shape, trains, 2)
        for shape in ("pedestrians", "skeletons", "wide", "head size 12", "head size 24", "5,000 tokens")
        for trains in BOTH
    ),
    Row("one clip", True, 2, dropout=0.1),
    *(
        Row("one clip", trains, 2, **option)
        for option in ({"dtype": torch.bfloat16}, {"threads": 1}, {"reshapes": True})
        for trains in BOTH
    ),
    *(
        Row(shape, trains, 1, EAGER + ("stock, eval mode",) * (not trains), turns=15)
        for shape in ("tiny", "tiny, masked")
        for trains in BOTH
    ),
]


def reshaping(name, module, inputs, trains):
    """Each call runs a shorter and a longer clip, of lengths not seen before, so that calls cost alike."""
    time, twice = inputs["x"].shape[1], inputs["x"].repeat(1, 2, 1, 1)
    lengths = [time + change for size in range(1, time // 8 + 1) for change in (-size, size)]
    calls = itertools.cycle(
        [timed_call(name, module, inputs | {"x": twice[:, :each]}, trains) for each in lengths]
    )
    return lambda: (next(calls)(), next(calls)())[1]


def build(row, name):
    if row.threads:
        torch.set_num_threads(row.threads)
    module, inputs = module_and_inputs("stack", CASES[row.shape], row.dtype, row.dropout)
    if row.reshapes:
        return reshaping(name, ready(name, module, row.trains), inputs, row.trains)
    return contender(name, module, inputs, row.trains)


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_against_peers(benchmark, record, row):
    gains, shape = row.gains(), CASES[row.shape]
    names = [name for gain in gains for name in gain.over]
    results = race(
        benchmark,
        {name: partial(build, row, name) for name in ("ours", *names)},
        row.turns,
        alike=[name for name in names if name not in LIBRARIES and not row.dropout],
        tolerance=1e-3 if row.dtype == torch.float32 else 0.1,
    )
    grid = f"{shape.batch} x {shape.time} x {shape.agents}"
    sizes = [grid, shape.events, f"{shape.absent:.0%}", shape.dim, shape.heads]
    record.update(row=str(row), gains=gains, shape=[row.shape, *map(str, sizes)])
    if not (shape.timed or row.reshapes):
        setting = row.dtype, row.threads or torch.get_num_threads()
        flops = useful_flops(*module_and_inputs("stack", shape)) * (3 if row.trains else 1)
        record["share"] = flops / medians(results)["ours"] / ceiling(*setting)
        record["ceiling"] = ["{}, threads: {}".format(*setting).removeprefix("torch."), rates(*setting)]


@pytest.mark.parametrize("name", ["stock", "stock, eval mode", "SDPA", "SDPA with a window"])
def test_a_peer_computes_what_we_do(record, name):
    worst, timed = 0, PEERS[name] is peers.Timed
    for absent in (0.1 if timed else 0, 0.6):
        ours, inputs = module_and_inputs(
            "stack of 4", Shape(3, 120 if timed else 40, 35, 7, absent, timed=timed)
        )
        peer = peers.Peer(ours, PEERS[name]).train("eval" not in name)
        difference = (inference(peer, inputs)() - inference(ours, inputs)()).abs().max().item()
        assert difference < 1e-4
        worst = max(worst, difference)
    record["figures"] = [
        [f"Largest difference between our stack of 4 and {name}", f"{worst:.1e}", "under 1e-4"]
    ]
