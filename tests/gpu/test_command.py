"""``python -m benchmarks.gpu``: its rehearsal on a CPU, and what it reports when things go wrong."""

import os
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from benchmarks import report

with patch.dict(os.environ):  # the import sets the compiler's options
    from benchmarks import gpu, racing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Triton and process groups")


def test_the_rehearsal_runs_tests_and_a_row_and_claims_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which turns benchmarks off
    pytest.importorskip("pytest_benchmark")
    options = ["--cpu", "--out", tmp_path, "--tests", "test_tiles_fit", "--rows", "half absent, training"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *options], cwd=gpu.ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "summary.md").read_text()
    assert "the figures mean nothing" in text
    assert "| tests | passed | 1 passed" in text
    assert "| memcheck | skipped |" in text
    assert "| half absent, training | ours, triton |" in text
    assert ", met" not in text


def test_each_command_ends_in_its_own_way_and_leaves_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "GRACE", 0.1)
    hangs = f"(sleep 2.5; touch {tmp_path}/late) & echo begun; wait"
    commands = {"a": ["sh", "-c", hangs], "b": ["sh", "-c", "echo no; exit 1"], "c": ["true"], "d": None}
    outcomes = sorted(gpu.run_together(commands, time.monotonic() + 0.7, tmp_path))
    assert outcomes == [
        ("a", "overran", "begun"),
        ("b", "failed", "no"),
        ("c", "passed", ""),
        ("d", "skipped", ""),
    ]
    assert list(gpu.run_together({"e": ["true"]}, 0, tmp_path)) == [("e", "not reached", "")]
    time.sleep(2.2)
    assert not (tmp_path / "late").exists()


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [
        ({"ours": 1, "one": 3, "other": 2.5}, "2x, met"),
        ({"ours": 1, "one": 3, "other": 1.5}, "2x, missed"),
        ({"ours": 1, "one": 3}, "2x, unproven: no other"),
        ({"ours": 1, "one": 1.5}, "2x, missed"),
        ({"ours": 1}, "2x, unproven: no one; no other"),
        ({"one": 3, "other": 3}, "2x, unproven: no ours"),
    ],
)
def test_a_target_is_not_met_without_its_peers(seconds, verdict):
    contenders = {name: {"seconds": [each] * report.FEWEST_TURNS} for name, each in seconds.items()}
    record = {"row": "", "contenders": contenders, "gains": [report.Gain(["one", "other"], 2, table="gpu")]}
    assert [row[-1] for row in report.gpu_rows(record)] == [verdict]


def test_a_contender_that_fails_or_is_wrong_takes_no_other_with_it():
    def pedantic(target, setup, rounds):
        setup()
        target()

    returning = partial(partial, torch.full, (9,))
    builders = {
        "right": partial(returning, 1.0),
        "wrong": partial(returning, 2.0),
        "dead": partial(os._exit, 1),
    }
    failures, benchmark = {}, SimpleNamespace(pedantic=pedantic, extra_info={})
    assert list(racing.race(benchmark, builders, alike=builders, failures=failures)) == ["right"]
    assert sorted(failures) == ["dead", "wrong"]
