"""``python -m benchmarks.gpu``: its rehearsal on a CPU, and what it reports when things go wrong."""

import importlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest

from benchmarks.gpu import checks
from benchmarks.gpu.journal import Journal, Record
from benchmarks.gpu.stages import ROOT, Stage, run_together
from benchmarks.gpu.table import race_line, summary

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Triton and process groups")


@pytest.fixture
def journal(tmp_path: Path) -> Journal:
    return Journal(tmp_path / "journal.jsonl")


@pytest.fixture
def races() -> Iterator[ModuleType]:
    with patch.dict(os.environ):  # the import sets the compiler's options
        yield importlib.import_module("benchmarks.gpu.races")


def table_lines(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line[:1] == "|"]


def test_the_rehearsal_runs_every_stage_and_claims_nothing(journal: Journal) -> None:
    command = [
        *(sys.executable, "-m", "benchmarks.gpu", "--cpu", "--jobs", "1", "--out", str(journal.path.parent)),
        *("--tests", "test_waiting and sdpa and (dense or clock)"),
        *("--rows", "^stack, training|temporal core, inference"),
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = {line[0]: line[-1] for line in table_lines(done.stdout)}
    assert {"passed", "met"}.isdisjoint(line[-1] for line in table_lines(done.stdout))
    assert verdicts["stage: memcheck"] == verdicts["xformers"] == "skipped"
    assert verdicts["block on triton, training"] == verdicts["stack, training, peak memory"] == "rehearsed"
    assert {test["status"] for test in journal.read("tests").values()} - {"known gap"} == {
        "passed",
        "skipped",
    }
    stack, core = (
        {name for name, result in race["contenders"].items() if result["status"] == "measured"}
        for race in journal.read("races").values()
    )
    assert stack >= {"ours, sdpa", "ours, triton", "ours, triton, compiled", "stock", "stock, compiled"}
    assert core >= {"ours, sdpa", "ours, triton", "SDPA", "FlexAttention, compiled"}


def python(name: str, code: str) -> Stage:
    return Stage(name, [sys.executable, "-c", code])


def test_a_stage_that_fails_or_overruns_loses_no_results(journal: Journal) -> None:
    slow = f"""
import time
from benchmarks.gpu.journal import Journal
journal = Journal({str(journal.path)!r})
journal.write("collection", "tests", count=3)
journal.write("tests", "file::quick", status="passed", note="")
time.sleep(60)
"""
    stages = [
        python("slow", slow),
        python("broken", "1 / 0"),
        Stage("absent", [str(ROOT / "no such program")]),
        python("sound", "pass"),
    ]
    start = time.monotonic()
    run_together(stages, 3, journal)
    assert time.monotonic() - start < 30
    text, troubled = summary(journal, on_gpu=True)
    lines = {line[0]: line for line in table_lines(text)}
    assert [lines[f"stage: {stage.name}"][-1] for stage in stages] == [
        "overran",
        "failed",
        "failed",
        "passed",
    ]
    assert "ZeroDivisionError" in lines["stage: broken"][1]
    assert lines["tests"][1:] == ["1 passed, 2 not reached", "all pass", "not reached"]
    assert troubled


def result(outcome: float | str) -> Record:
    return {"status": outcome} if isinstance(outcome, str) else {"status": "measured", "seconds": [outcome]}


@pytest.mark.parametrize(
    ("triton", "flex", "cell", "verdict"),
    [
        (1.0, 3.0, "3.00x", "met"),
        (1.0, 1.5, "1.50x", "missed"),
        (1.0, "skipped", "4.00x", "met"),
        (1.0, "overran", "4.00x", "incomplete"),
        (4.0, "failed", "1.00x", "missed"),
        ("failed", 3.0, "failed", "incomplete"),
    ],
)
def test_a_target_is_met_only_against_every_peer(
    triton: float | str, flex: float | str, cell: str, verdict: str
) -> None:
    target = {"ratio": 2, "measure": "seconds", "suffix": ""}
    target |= {"ours": ["ours, sdpa", "ours, triton"], "peers": ["stock", "flex"]}
    outcomes = {"ours, sdpa": 4.0, "ours, triton": triton, "stock": 4.0, "flex": flex}
    line = race_line("row", target, {name: result(outcome) for name, outcome in outcomes.items()})
    assert (line[3], line[-1]) == (cell, verdict)


def test_a_wrong_result_fails_its_race(races: ModuleType) -> None:
    samples = {"SDPA": [3.0, 4.0], "close": [3.0, 4.1], "far": [4.0, 3.0], "NaN": [3.0, math.nan]}
    results = races.cross_checked({name: result(1.0) | {"sample": each} for name, each in samples.items()})
    assert [each["status"] for each in results.values()] == ["measured", "measured", "failed", "failed"]


def test_a_lost_worker_is_reported_and_not_waited_for_again(races: ModuleType) -> None:
    with patch.object(races, "Worker") as worker, closing(races.Crew("stock", [])) as crew:
        worker.return_value.receive.side_effect = TimeoutError("no answer")
        assert [crew.ask(1, len)["status"] for _ in range(2)] == ["overran", "overran"]
        worker.return_value.receive.assert_called_once()
        worker.return_value.close.assert_called_once()


def test_the_gpu_tests_are_found_and_do_not_include_these() -> None:
    names = {Path(file).name for file in checks.gpu_test_files()}
    assert names >= {"test_agreement.py", "test_accuracy.py", "test_waiting.py", "test_kernels.py"}
    assert Path(__file__).name not in names


def test_the_sanitizer_names_real_tests_and_every_kernel() -> None:
    launch = pytest.importorskip("axialformer.backends.triton.launch")
    for test in checks.SANITIZED_TESTS:
        file, name = test.split("[")[0].split("::")
        assert f"def {name}(" in (ROOT / file).read_text("utf-8")
    kernels = [name for name in vars(launch) if name.endswith("_kernel")]
    assert kernels
    assert all(any(part in kernel for part in checks.SANITIZED_KERNELS) for kernel in kernels)
