"""The CPU kernels as another machine meets them: with AVX2 alone, and with nothing compiled yet."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import pytest
import torch

from benchmarks.contenders import PEERS, timed_call
from benchmarks.cores import Core, Seam
from benchmarks.racing import race
from benchmarks.report import Gain
from benchmarks.workloads import SHAPES, both_modes, cpu_only, module_and_inputs, titled

pytestmark = cpu_only

AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+64bit,+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+popcnt,+sse4.1,+sse4.2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def avx2_core(name, layer, trains):
    assert torch.backends.cpu.get_cpu_capability() == "AVX2"
    ours, inputs = module_and_inputs(layer, SHAPES["soccer"], backend="cpu")
    core = Core(PEERS.get(name, Seam)(ours), inputs).requires_grad_(trains)
    return timed_call(name, core, {"x": core.query}, trains)


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs x86's AVX2")
@both_modes
@pytest.mark.parametrize("layer", ["temporal", "spatial"])
def test_the_core_with_avx2(benchmark, record, layer, trains):
    builders = {name: partial(avx2_core, name, layer, trains) for name in ("ours", "SDPA")}
    race(benchmark, builders, alike=["SDPA"], environment=AVX2)
    record.update(row=titled(f"{layer} core, soccer, AVX2", trains), gains=[Gain(["SDPA"], 1, "eager")])


_FIRST_STEP = """
import time, torch
start = time.time()
import axialformer
model = axialformer.AxialTransformer(128, 4, 1, context_dim=128)
model(torch.randn(3, 75, 23, 128), torch.randn(3, 30, 128)).square().mean().backward()
print(start, time.time())
"""


def first_step(cache):
    """Seconds from launching Python to a first step's end, and those of them that follow ``import torch``."""
    environment, launch = os.environ | {"NUMBA_CACHE_DIR": str(cache)}, time.time()
    printed = subprocess.check_output(
        [sys.executable, "-c", _FIRST_STEP], env=environment, cwd=Path(__file__).parents[1]
    )
    start, end = map(float, printed.split())
    return end - launch, end - start


def test_start_up(record, tmp_path):
    cold = first_step(tmp_path)
    assert any(tmp_path.iterdir()), "the kernels were not compiled into the empty cache"
    warm = map(median, zip(*(first_step(tmp_path) for _ in range(3)), strict=True))
    record["figures"] = [
        [
            f"From launching Python to the end of a first training step, {cache}",
            "{:.1f} s ({:.1f} s after `import torch`)".format(*seconds),
            f"under {limit} s",
        ]
        for cache, seconds, limit in (("empty cache", cold, 15), ("warm cache, median of 3", warm, 3))
    ]
