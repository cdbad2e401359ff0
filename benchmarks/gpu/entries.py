"""What a worker does: build contenders for some rows, and measure one on request."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.contenders import PEERS, contender, timed_call
from benchmarks.cores import Core, Seam
from benchmarks.gpu.journal import Record, gist
from benchmarks.gpu.rows import DTYPE, Row
from benchmarks.racing import peak_bytes, sample, seconds_per_call
from benchmarks.workloads import DEVICE, module_and_inputs

TURNS = 7 if DEVICE == "cuda" else 1
TURN_SECONDS = 0.02
_COMPILER = "inductor" if DEVICE == "cuda" else "eager"  # a rehearsal only traces
_QUEUED_CALLS = 5
_SPIN_CYCLES = 40_000_000  # about 20 ms, in which the host queues those calls


class Entry(NamedTuple):
    call: Callable[[], Any]
    present: Tensor | None = None  # where a core's results count


def build(row: Row, name: str) -> Entry:
    backend = "auto" if name in PEERS else name.split(", ")[1]
    ours, inputs = module_and_inputs(row.subject, row.shape, DTYPE, backend=backend)
    if row.subject == "stack":
        return Entry(contender(name, ours, inputs, row.trains, _COMPILER))
    core = Core(PEERS.get(name, Seam)(ours), inputs).requires_grad_(row.trains)
    return Entry(timed_call(name, core, {"x": core.query}, row.trains, _COMPILER), core.keep)


def _failure(row: Row, name: str, error: Exception) -> Record:
    print(f"{row}: {name}\n{traceback.format_exc()}", flush=True)
    return {"status": "failed", "note": gist(error)}


def _release_memory() -> None:
    """The workers share the card."""
    with suppress(RuntimeError):  # after a bad access, which the caller has reported
        torch.cuda.empty_cache()


def build_all(rows: Sequence[Row], name: str) -> dict[Row, Entry | Record]:
    entries: dict[Row, Entry | Record] = {}
    for row in rows:
        try:
            with suppress(torch.OutOfMemoryError):  # others are warming up too, and measuring tries again
                entries[row] = entry = build(row, name)
                entry.call()
        except Exception as error:
            entries[row] = _failure(row, name, error)
        _release_memory()
    return entries


def device_seconds(call: Callable[[], Any]) -> float:
    """Time the kernels alone: a core takes less than Python needs to launch it."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_SPIN_CYCLES)
    start.record()
    for _ in range(_QUEUED_CALLS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _QUEUED_CALLS


def _turns(row: Row, call: Callable[[], Any]) -> list[float]:
    if row.subject != "stack" and DEVICE == "cuda":
        return [device_seconds(call) for _ in range(TURNS)]
    repeats = max(1, round(TURN_SECONDS / seconds_per_call(call, 1)))
    return [seconds_per_call(call, repeats) for _ in range(TURNS)]


def measure(entries: dict[Row, Entry | Record], row: Row, name: str) -> Record:
    try:
        entry = entries.pop(row, None) or build(row, name)
        if not isinstance(entry, Entry):
            return entry
        values, seconds = sample(entry.call(), entry.present), _turns(row, entry.call)
        return {
            "status": "measured",
            "seconds": seconds,
            "peak_bytes": peak_bytes(entry.call),
            "sample": values,
        }
    except Exception as error:
        return _failure(row, name, error)
    finally:
        _release_memory()
