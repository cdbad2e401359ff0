from contextlib import suppress
from importlib import metadata

import pytest
import torch

from benchmarks import report
from benchmarks.racing import Stopwatch
from benchmarks.workloads import SMOKE

_records = []


def pytest_collection_modifyitems(items):
    for item in items:
        if "benchmark" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(group=item.module.__name__, timer=Stopwatch.read))


@pytest.fixture
def record(benchmark):
    """What a benchmark adds to its row. It goes into the summary, and into ``--benchmark-json``."""
    yield benchmark.extra_info
    benchmark.skipped = True  # or a benchmark that only counts would warn that it timed nothing
    _records.append(benchmark.extra_info)


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    machine_info["threads"] = torch.get_num_threads()
    machine_info["capability"] = torch.backends.cpu.get_cpu_capability()
    machine_info["smoke"] = SMOKE
    on_cpu = ("numba", "onnxruntime", "x-transformers", "axial-attention")
    machine_info["versions"] = {}
    for name in ("torch", *(("triton", "xformers") if machine_info["device"] else on_cpu), "torch-geometric"):
        with suppress(metadata.PackageNotFoundError):
            machine_info["versions"][name] = metadata.version(name)


def pytest_terminal_summary(terminalreporter):
    for title, table in report.tables(_records).items():
        terminalreporter.write_sep("-", title)
        terminalreporter.write_line(table)


def pytest_benchmark_update_json(output_json):
    output_json["records"] = _records
