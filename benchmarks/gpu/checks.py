"""The stages that run tests: all that use a GPU, and a few again under compute-sanitizer."""

import re
import shutil
import sys
from importlib.util import find_spec

from benchmarks.gpu.journal import Journal
from benchmarks.gpu.stages import ROOT, Stage

_PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")

SANITIZED_KERNELS = ("forward_kernel", "_grad_kernel")  # parts of our kernels' names
SANITIZER_TOOLS = ("memcheck", "racecheck")
# Between them: each kernel and dtype, ragged tiles, split loops, odd strides, a bias and dropout.
SANITIZED_TESTS = (
    "tests/backends/triton/test_kernels.py::test_masks_and_windows_over_several_tiles",
    "tests/backends/triton/test_kernels.py::test_many_queries_on_few_keys_split_the_key_gradient",
    "tests/backends/triton/test_kernels.py::test_expanded_and_oddly_strided_inputs",
    "tests/backends/triton/test_kernels.py::test_the_bias_gradient_over_several_tiles",
    "tests/gpu/test_accuracy.py::test_dropout_matches_float64_with_the_same_draws[triton-torch.bfloat16]",
)


def gpu_test_files() -> list[str]:
    """Those that choose a device, so that a new one needs no registering."""
    return [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(r"\bDEVICE\b|\btorch\.cuda\b", path.read_text("utf-8"))
    ]


def tests(journal: Journal, expression: str, jobs: int) -> Stage:
    options = [
        "-p",
        "benchmarks.gpu.outcomes",
        f"--journal={journal.path}",
        "--continue-on-collection-errors",
    ]
    if jobs > 1 and find_spec("xdist"):
        options += ["-n", str(jobs), "--dist", "worksteal"]
    return Stage("tests", [*_PYTEST, *options, "--durations=20", "-k", expression, *gpu_test_files()])


def sanitizer(tool: str, on_gpu: bool) -> Stage:
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not on_gpu or program is None:
        return Stage(tool, [], skip_reason="compute-sanitizer is not installed" if on_gpu else "needs a GPU")
    options = [
        *("--tool", tool, "--error-exitcode", "1", "--target-processes", "application-only"),
        *("--launch-timeout", "0"),  # importing torch can outlast the default
        *("--report-api-errors", "no"),  # libraries probe the driver with calls that may fail
        *(word for part in SANITIZED_KERNELS for word in ("--kernel-name", f"kns={part}")),
    ]
    # In torch's pool, a read past the end of a tensor would land in valid memory.
    return Stage(
        tool, [program, *options, *_PYTEST, *SANITIZED_TESTS], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    )
