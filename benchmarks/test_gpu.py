"""Our back ends on a GPU, beside compiled PyTorch, FlexAttention and xformers."""

from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from benchmarks import test_pairs, test_real_time
from benchmarks.contenders import contender
from benchmarks.racing import race
from benchmarks.report import Gain
from benchmarks.workloads import DEVICE, SHAPES, SMOKE, Shape, module_and_inputs, titled

OURS = ("ours, auto", "ours, triton")
PEERS = ("SDPA", "SDPA, compiled", "stock, compiled", "FlexAttention, compiled", "xformers")
WINDOWED = tuple(
    name.format(" with a window")
    for name in ("SDPA{}", "SDPA{}, compiled", "FlexAttention{}, compiled", "xformers{}")
)
PACKAGES = {"triton": "triton", "xformers": "xformers", "Geometric": "torch_geometric"}
MAIN = replace(SHAPES["soccer"], batch=32)


@dataclass(frozen=True)
class Row:
    """``target`` is the gain wanted over the fastest of ``peers``. The first of them checks the results."""

    title: str
    target: float | None
    shape: Shape = MAIN
    peers: tuple[str, ...] = PEERS
    ours: tuple[str, ...] = OURS
    trains: bool = False

    def __str__(self):
        return titled(self.title, self.trains)

    def absence(self, name):
        for word, package in PACKAGES.items():
            if word in name and not find_spec(package):
                return f"{package} is not installed"
        if DEVICE == "cpu" and ("xformers" in name or ("Flex" in name and self.trains)):
            return "needs a GPU"
        return None


def both(row):
    return row, replace(row, trains=True)


ROWS = [  # the most telling first
    *both(Row("dense", 2, ours=(*OURS, "ours, triton, compiled"))),
    *both(Row("half absent", 3, replace(MAIN, absent=0.5))),
    *both(Row("window and rotary time", 3, replace(MAIN, absent=0.1, scattered=True, timed=True), WINDOWED)),
    *both(Row("pairs", 3, peers=tuple(test_pairs.RIVALS))),
    Row("autocast", None, trains=True),
    Row("step", None, peers=tuple(test_real_time.CACHES)),
    *both(Row("batch 1", 1, replace(MAIN, batch=1))),
    *both(Row("dim 256", 1, replace(MAIN, dim=256))),
    *both(Row("dim 512", 1, replace(MAIN, dim=512))),
]


def build(row, name):
    backend, autocast = "triton" if "triton" in name else "auto", torch.autocast(DEVICE, torch.bfloat16)
    if row.title == "step":
        kind = test_real_time.CACHES.get(name)
        return test_real_time.cached_stream(kind, 5) if kind else test_real_time.stream(5, backend=backend)
    if row.title == "pairs":
        with autocast:
            return autocast(test_pairs.build(test_pairs.Case(16), name, row.trains, backend))
    # Triton's interpreter is slow.
    shape = row.shape if DEVICE == "cuda" else replace(row.shape, batch=1, time=3, agents=2, dim=16, heads=1)
    if row.title == "autocast":
        with autocast:
            return autocast(contender(name, *module_and_inputs("stack", shape, backend=backend), row.trains))
    return contender(name, *module_and_inputs("stack", shape, torch.bfloat16, backend=backend), row.trains)


@pytest.mark.skipif(DEVICE != "cuda" and not SMOKE, reason="needs a GPU")
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_a_row(benchmark, record, row):
    names = (*row.peers, *row.ours)
    absent = {name: reason for name in names if (reason := row.absence(name))}
    if DEVICE == "cpu" and row.title in ("step", "pairs"):
        absent["ours, triton"] = "too slow to interpret"
    builders = {name: partial(build, row, name) for name in names if name not in absent}
    alike, failures = () if row.title == "step" else list(builders), {}  # the caches ignore the clock
    race(benchmark, builders, alike=alike, tolerance=0.1, failures=failures)
    record.update(row=str(row), absent=absent | dict.fromkeys(failures, "failed"))
    record["gains"] = [Gain(row.peers, row.target, ours=name, table="gpu") for name in row.ours]
    if row.trains and row.title == "dense":
        record["memory_target"] = 2
    assert not failures, "\n".join(f"{name}: {reason}" for name, reason in failures.items())
