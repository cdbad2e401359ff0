"""What a call asks of a GPU, traced on any machine: operators, bytes, host waits, and Python for a launch."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from benchmarks.workloads import Shape, both_modes, inference, module_and_inputs, training
from tests.support.pretended_gpu import answering, pretended_gpu

DENSE = Shape(32, 300, 23, 30)
CASES = {
    "dense": DENSE,
    "half absent": replace(DENSE, absent=0.5),
    "the README's model": replace(DENSE, absent=0.1, scattered=True, timed=True),
}
README = "the README's model"


@cache
def counts(shape, backend, trains=False, subject="block", static=False):
    if backend == "triton":
        pytest.importorskip("triton")
    module, inputs = module_and_inputs(subject, shape, torch.bfloat16, backend=backend, device="cpu")
    if shape.timed:  # as in the README
        inputs |= {name: inputs[name].float() for name in ("times", "context_times")}
        del inputs["context_mask"]
    shapes = answering("is_blind", True) if static else nullcontext()
    with pretended_gpu(module, inputs, computes=False) as trace, shapes:
        call = (training if trains else inference)(module, inputs)
        call()  # fills the caches
        trace.steps.clear()
        call()
    return trace.counts()


# The most operators and GB that each may take in inference.
LIMITS = {
    ("dense", "auto"): (23, 3.7),
    ("half absent", "auto"): (75, 2.4),
    (README, "auto"): (160, 6.2),  # the aim is 100 and 5
    ("dense", "triton"): (23, 3.7),
    ("half absent", "triton"): (45, 2.4),
    (README, "triton"): (60, 3.65),
}


@pytest.mark.parametrize(("case", "backend"), LIMITS)
def test_operators_and_bytes_of_a_block(record, case, backend):
    (operators, gigabytes), found = LIMITS[case, backend], counts(CASES[case], backend)
    trained = counts(CASES[case], backend, trains=True)
    cells = [f"{each.operators}, {each.gigabytes:.2f}" for each in (found, trained)]
    limit = f"{operators}, {gigabytes}"
    record["traced"] = [f"{case}, `{backend}`", *cells, str(found.host_operators), str(trained.waits), limit]
    assert found.operators <= operators
    assert found.gigabytes <= gigabytes
    if backend == "triton":
        assert found.gigabytes <= counts(DENSE, backend).gigabytes


@both_modes
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("frames", [300, 1500], ids=["whole", "tiled"])
@pytest.mark.parametrize("case", CASES)
def test_host_waits_do_not_grow_with_depth(record, case, frames, backend, trains):
    shape = replace(CASES[case], batch=2, time=frames, agents=5)
    assert counts(shape, backend, trains, "stack of 4").waits == (shape.absent > 0) + shape.timed
    assert counts(shape, backend, trains, "stack of 4", static=True).waits == 0


def test_python_for_a_triton_launch(record):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.replayed_launches", "--time"]
    root = Path(__file__).parents[1]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=True)
    forward, trained = map(float, done.stdout.split())
    label = "Python for each Triton launch, up to Triton's own launcher: inference, training"
    record["figures"] = [[label, f"{forward:.0f} us, {trained:.0f} us", "under 30 us"]]
