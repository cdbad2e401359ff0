"""Compile the kernels for sm_80 and sm_90 with no GPU, and check their registers, shared memory and loads.

Run ``python -m tests.support.compile_kernels`` without TRITON_INTERPRET. The real operators are called on CPU
tensors with only the final launch replaced, so tiles and argument specialisation are the launcher's own.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from axialformer.backends.triton import attend, attend_pairs, launch
from axialformer.backends.triton.tiles import Tiles
from axialformer.dropout import Dropout
from axialformer.plan.patterns import Links, Pattern, Sequences

# Bytes a block may use. For sm_80 this is the limit of sm_86 and sm_89, which is below the A100's.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "tf32": torch.float32}


class Case(NamedTuple):
    """``features`` holds letters: g for gaps, s for shared keys, w for a window and d for dropout.

    Rotary time is r on the queries, and R on one projection of all three roles.

    A bias is b in the queries' dtype, f in float32 and x in float64.
    """

    dtype: str
    head_dim: int
    queries: int
    keys: int
    features: str = ""

    def __str__(self) -> str:
        return f"{self.dtype} head {self.head_dim:3} {self.queries:4} x {self.keys:<4} {self.features:5}"


class PairCase(NamedTuple):
    """Listed pairs, with no features if ``pair_dim`` is 0. ``features`` may hold d, f and x, as in a case."""

    dtype: str
    head_dim: int
    pair_dim: int
    features: str = ""
    rows: int = 30

    def __str__(self) -> str:
        return f"{self.dtype} head {self.head_dim:3} pairs {self.pair_dim:<5} {self.features:5}"


class Usage(NamedTuple):
    registers: int
    spilled: int
    shared: int
    wide: bool
    pipelined: bool


class AbsentGPU:
    """The part of Triton's driver that compiling asks for."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps a target and a cache for each device.

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def attend_to_pairs(case: PairCase, dropout: Dropout | None) -> torch.Tensor:
    def leaf(*shape: int, dtype: torch.dtype = DTYPES[case.dtype]) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    heads, index = 8, torch.arange(case.rows)
    links = Links(index, index, torch.arange(case.rows + 1), index)
    for letter, kind in (("f", torch.float32), ("x", torch.float64)):
        if letter in case.features:
            links = links._replace(bias=leaf(case.rows, heads, dtype=kind))
    query, weight = leaf(case.rows, heads, case.head_dim), leaf(heads, 2, case.head_dim, case.pair_dim)
    features = leaf(case.rows, case.pair_dim) if case.pair_dim else None
    return attend_pairs(query, query, query, links, features, weight, dropout)


def launches(case: Case | PairCase) -> list[tuple]:
    """Return the arguments of ``launch.run`` for each kernel of a forward and backward pass."""
    dropout = Dropout(0.1, torch.tensor(0)) if "d" in case.features else None
    torch.set_float32_matmul_precision("high" if case.dtype == "tf32" else "highest")
    with mock.patch.object(launch, "run") as run:
        output = (
            attend_to_pairs(case, dropout) if isinstance(case, PairCase) else attend_to_all(case, dropout)
        )
        output.backward(torch.empty_like(output))
    return [call.args for call in run.call_args_list]


def attend_to_all(case: Case, dropout: Dropout | None) -> torch.Tensor:
    dtype, batch, groups, heads = DTYPES[case.dtype], 2, 3, 4

    def side(length: int) -> tuple[torch.Tensor, Sequences]:
        rows = torch.arange(batch * groups * length).view(batch, groups, length)
        matrix = torch.empty(rows.numel(), heads, case.head_dim, dtype=dtype, requires_grad=True)
        return matrix, Sequences(rows, gaps="g" in case.features)

    (query, queries), (key, keys) = side(case.queries), side(case.keys)
    pattern = Pattern(queries, keys._replace(shared="s" in case.features))
    if "w" in case.features:
        first = torch.zeros(batch, 1, case.queries, dtype=torch.int64)
        pattern = pattern._replace(first=first, end=first + case.keys)
    for letter, kind in (("b", dtype), ("f", torch.float32), ("x", torch.float64)):
        if letter in case.features:
            bias = torch.empty(batch, 1, heads, case.queries, case.keys, dtype=kind, requires_grad=True)
            pattern = pattern._replace(bias=bias)
    turns = torch.empty(batch, case.queries, case.head_dim) if "r" in case.features.lower() else None
    if "R" in case.features:
        return attend(torch.stack([query] * 3, 2), None, None, pattern, dropout, turns)
    return attend(query, key, key, pattern, dropout, turns)


def compile_launch(capability: int, kernel: Any, grid: tuple, tiles: Tiles, *arguments: object) -> Any:
    triton.runtime.driver.set_active(AbsentGPU(capability))
    real_run = kernel.run
    with mock.patch.object(kernel, "run", lambda *a, **k: real_run(*a, **k | {"warmup": True})):
        return launch.run(kernel, grid, tiles, *arguments)


def usage(compiled: Any) -> Usage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    wide = re.search(r"ld\.global\.v4\.b32|cp\.async\.cg", compiled.asm["ptx"]) is not None
    pipelined = "async_copy_global_to_local" in compiled.asm["ttgir"]
    return Usage(registers, stack, compiled.metadata.shared, wide, pipelined)


def sweep() -> Iterator[Case]:
    """Reach every tile shape of every head width: bare, with gaps, and with everything at once."""
    lengths = [(9, 9), (1, 1500), (23, 23), (6900, 30), (300, 300)]
    rounds = [
        ("fp16", "", (16, 32, 64, 128)),
        ("bf16", "gw", (16, 32, 64, 128)),
        ("bf16", "gwf", (16, 32)),
        ("bf16", "gwdf", (16, 24, 56, 120)),
        ("fp16", "gswd", (32, 128)),
        ("fp16", "gw", (17, 63, 127)),
        ("bf16", "gwdb", (31, 33, 127)),
    ]
    for dtype, features, head_dims in rounds:
        for head_dim, (queries, keys) in itertools.product(head_dims, lengths):
            yield Case(dtype, head_dim, queries, keys, features)
    for head_dim in (32, 64, 128):
        for features in ("w", "d", "f", "wdx", "g", "R", "gwR", "gwdR"):
            yield Case("bf16", head_dim, 300, 300, features)
        yield Case("bf16", head_dim, 6900, 30, "gwr")
    yield Case("bf16", 32, 23, 23, "gf")
    yield Case("bf16", 32, 23, 23, "gdf")
    yield Case("fp16", 16, 23, 23, "gR")
    yield Case("fp16", 18, 300, 300, "gwR")
    # Float32 may spill, so it needs only its largest tiles, for their shared memory.
    for head_dim in (32, 64, 128):
        yield Case("tf32", head_dim, 300, 300)
        yield Case("fp32", head_dim, 300, 300, "gwdb")


PAIR_CASES = [
    PairCase("bf16", 16, 128),
    PairCase("fp16", 32, 0, "d"),
    PairCase("bf16", 64, 3, "f"),
    PairCase("bf16", 128, 256, "df"),
    PairCase("bf16", 128, 512, "df"),
    PairCase("fp16", 127, 511, "dx"),
    PairCase("fp32", 32, 32, "df"),
]

QUICK = [
    (90, Case("bf16", 32, 300, 300, "gs")),
    (80, Case("fp16", 24, 23, 23, "gwdf")),
    (90, Case("bf16", 32, 300, 300, "gwR")),
    (80, Case("fp16", 128, 6900, 30, "wr")),
    (90, Case("tf32", 17, 1, 1500, "wb")),
    (90, PAIR_CASES[0]),
]


def faults(case: Case | PairCase, capability: int, name: str, tiles: Tiles, used: Usage) -> list[str]:
    found = []
    if used.spilled and DTYPES[case.dtype] != torch.float32:
        found.append("SPILLS")
    if used.shared > SHARED_MEMORY[capability]:
        found.append("TOO MUCH SHARED MEMORY")
    width = case.pair_dim if name == "pair_feature_grad_kernel" else case.head_dim
    elements_a_thread = tiles.walked * width / (32 * tiles.warps)
    if width % 8 == 0 and elements_a_thread >= 8 and not used.wide:
        found.append("NO WIDE LOADS")
    walks = isinstance(case, Case) and name not in ("bias_grad_kernel", "shared_grad_kernel")
    crowded = re.search("g.*([bfx]|d[rR])", case.features)
    if walks and case.head_dim % 8 == 0 and not crowded and not used.pipelined:
        found.append("NOT PIPELINED")
    return found


def check(jobs: list[tuple[int, Case | PairCase]]) -> int:
    """Print a row for each distinct kernel, and return how many have a fault."""
    seen, failures = set(), 0
    print("target case kernel own x walked x warps, registers, bytes spilled, bytes shared")
    for capability, case in jobs:
        for kernel, grid, tiles, *arguments in launches(case):
            compiled = compile_launch(capability, kernel, grid, tiles, *arguments)
            if compiled.hash in seen:
                continue
            seen.add(compiled.hash)
            used = usage(compiled)
            found = faults(case, capability, kernel.__name__, tiles, used)
            failures += bool(found)
            figures = "{}x{}x{} {:4} {:4} {:6}".format(*tiles[:3], *used[:3])
            print(f"sm_{capability} {case} {kernel.__name__:21} {figures}", *found, flush=True)
    print(f"triton {triton.__version__}: {len(seen)} kernels compiled, {failures} with faults")
    return failures


def recompilations(cases: list[Case] | list[PairCase]) -> int:
    """Count the kernels compiled for new lengths that keep the same tiles."""
    first, *others = [{compile_launch(90, *call).hash for call in launches(case)} for case in cases]
    count = len(set().union(*others) - first)
    print(f"{count} more kernels for new lengths")
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few cases that touch every feature")
    parser.add_argument("--pairs", action="store_true", help="only the kernels for listed pairs")
    options = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: it replaces the compiler")
    cases = PAIR_CASES if options.pairs else [*sweep(), *PAIR_CASES]
    failures = check(QUICK if options.quick else list(itertools.product(SHARED_MEMORY, cases)))
    failures += recompilations([PAIR_CASES[0]._replace(rows=n) for n in (30, 1, 16, 257)])
    if not options.pairs:
        failures += recompilations([QUICK[0][1]._replace(queries=n, keys=n) for n in (300, 65, 128, 257)])
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
