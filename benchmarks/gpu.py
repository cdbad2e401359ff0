"""Run the GPU tests and then the benchmarks' GPU rows, within a time budget, and print the results."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.test_gpu import ROWS

ROOT = Path(__file__).parents[1]
PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
STAGES = ("tests", "sanitizer", "rows")
TESTS_SHARE = 0.35  # of the budget, at most
GRACE = 5  # seconds
ROWS_AT_ONCE = 4  # they compile together, and then take turns at being timed
# Between them: each kernel and dtype, ragged tiles, split loops, odd strides, a bias, dropout and rotation.
SANITIZED = "over_several_tiles or split_the_key or oddly_strided or same_dropout or turned"


def pytest_command(expression):
    """Every test file that chooses a device, so that a new one needs no registering."""
    files = sorted(ROOT.glob("tests/**/test_*.py"), key=lambda path: ("gpu" not in path.parts, path))
    chosen = [path for path in files if re.search(r"\bDEVICE\b|\btorch\.cuda\b", path.read_text("utf-8"))]
    jobs = ["-n", str(min(os.cpu_count(), 16)), "--dist", "worksteal"] * bool(find_spec("xdist"))
    spread = jobs if torch.cuda.is_available() else []
    return [*PYTEST, "-v", *spread, "--continue-on-collection-errors", "-k", expression, *chosen]


def sanitizer_command(tool):
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if program is None or not torch.cuda.is_available():
        return None
    return [
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),  # in torch's pool, a read past the end finds memory
        *(program, "--tool", tool, "--error-exitcode", "1", "--target-processes", "application-only"),
        *("--launch-timeout", "0"),  # importing torch can outlast the default
        *("--report-api-errors", "no"),  # libraries probe the driver with calls that may fail
        *("--kernel-name", "kns=forward_kernel", "--kernel-name", "kns=_grad_kernel"),
        *(*PYTEST, "-q", "-k", SANITIZED, "tests/backends/triton/test_kernels.py"),
    ]


def row_command(row, out):
    test = f"benchmarks/test_gpu.py::test_a_row[{row}]"
    return [*PYTEST, "-q", test, "--benchmark-quiet", "--benchmark-json", file_of(row, out, ".json")]


def file_of(name, out, ending):
    return out / (re.sub(r"\W+", "-", name) + ending)


def _stop(processes):
    """Interrupt them first, so that pytest prints its failures. Then kill them with their workers."""
    for sent in signal.SIGINT, signal.SIGKILL:
        deadline = time.monotonic() + GRACE
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, sent)
        for process in processes:
            _outcome(process, deadline)


def _outcome(process, deadline):
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        return "overran"


def run_together(commands, deadline, out):
    """Yield each one's name, how it ended, and the last line of its log. A command of None is skipped."""
    running = {}
    try:
        for name, command in commands.items():
            if command is None or time.monotonic() > deadline:
                yield name, "not reached" if command else "skipped", ""
                continue
            with file_of(name, out, ".log").open("w") as log:
                running[name] = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, process_group=0)
        outcomes = {name: _outcome(process, deadline) for name, process in running.items()}
    finally:
        _stop(running.values())
    for name, outcome in outcomes.items():
        lines = file_of(name, out, ".log").read_text(errors="replace").strip().splitlines() or [""]
        yield name, outcome, lines[-1].strip("= ").replace("|", "/")


def run(options, rows):
    start, out = time.monotonic(), options.out
    checks = {"tests": pytest_command(options.tests)} if "tests" in options.stages else {}
    if "sanitizer" in options.stages:
        checks |= {tool: sanitizer_command(tool) for tool in ("memcheck", "racecheck")}
    yield from run_together(checks, start + options.seconds * (TESTS_SHARE if rows else 1), out)
    for first in range(0, len(rows), ROWS_AT_ONCE):
        commands = {row: row_command(row, out) for row in rows[first : first + ROWS_AT_ONCE]}
        yield from run_together(commands, start + options.seconds, out)


def summary(outcomes, out):
    files = [file_of(name, out, ".json") for name, status, _ in outcomes if status in ("passed", "failed")]
    results = [json.loads(file.read_text()) for file in files if file.exists() and file.stat().st_size]
    tables = report.tables([record for result in results for record in result["records"]])
    machine = [report.machine(result["machine_info"]) for result in results[:1]]
    return "\n\n".join(
        [*machine, *tables.values(), report.markdown(["stage or row", "outcome", "last line"], outcomes)]
    )


def main():
    titles = "; ".join(map(str, ROWS))
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, epilog=f"The rows: {titles}"
    )
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU, at tiny sizes")
    parser.add_argument("--out", type=Path, default=ROOT / "outputs/gpu", help="folder for results and logs")
    parser.add_argument("--seconds", type=float, help="the budget: by default 460, or 3600 with --cpu")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--tests", default="", metavar="EXPRESSION", help="choose tests, as pytest -k does")
    parser.add_argument("--rows", default="", metavar="REGEX", help="choose rows by their titles")
    options = parser.parse_args()
    options.out, options.seconds = options.out.resolve(), options.seconds or (3600 if options.cpu else 460)
    try:
        rows = [str(row) for row in ROWS if re.search(options.rows, str(row))]
    except re.error as error:
        parser.error(f"--rows must be a regular expression: {error}")
    if not rows:
        parser.error(f"no row matches {options.rows!r}. They are: {titles}")
    if not (options.cpu or torch.cuda.is_available()):
        parser.error("torch sees no GPU. To rehearse without one, pass --cpu")
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1", BENCHMARKS_LOCK=str(options.out / "lock"))
    if options.cpu:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", BENCHMARKS_SMOKE="1")
    for each in signal.SIGTERM, signal.SIGINT:  # stop the stages, and still print
        signal.signal(each, signal.default_int_handler)
    outcomes = []
    try:
        for outcome in run(options, rows if "rows" in options.stages else []):
            outcomes.append(outcome)
            print(*outcome[:2], sep=": ", flush=True)
    except KeyboardInterrupt:
        outcomes.append(("the rest", "interrupted", ""))
    text = summary(outcomes, options.out)
    (options.out / "summary.md").write_text(text + "\n")
    print(f"\nLogs and every timing are in {options.out}\n\n{text}")
    return int(any(status not in ("passed", "skipped") for _, status, _ in outcomes))


if __name__ == "__main__":
    sys.exit(main())
