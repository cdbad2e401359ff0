"""One block, kernel by kernel in launch order. Without a GPU, operator by operator."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.contenders import contender
from benchmarks.gpu.journal import Journal, gist
from benchmarks.gpu.rows import DTYPE, MAIN_SHAPE, sized
from benchmarks.racing import seconds_per_call
from benchmarks.workloads import DEVICE, module_and_inputs, titled

# Triton comes last, since a bad access would fail whatever follows.
CONTENDERS = {"stock": "auto", "sdpa": "sdpa", "triton": "triton"}
_WARM_CALLS = 10 if DEVICE == "cuda" else 1


def kernels(call: Callable[[], Any]) -> list[tuple[str, float]]:
    """Return each one's name and microseconds."""
    activity, device = (
        (ProfilerActivity.CUDA, DeviceType.CUDA)
        if DEVICE == "cuda"
        else (ProfilerActivity.CPU, DeviceType.CPU)
    )
    with profile(activities=list({ProfilerActivity.CPU, activity})) as profiled:
        seconds_per_call(call, 1)
    events = [
        event for event in profiled.events() if event.device_type == device and event.cpu_parent is None
    ]
    if not events:
        raise RuntimeError("the profiler saw no kernels")
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us()) for event in events]


def main(journal: Journal) -> None:
    for name, backend in CONTENDERS.items():
        for trains in (False, True):
            title = titled(name, trains)
            try:
                block, inputs = module_and_inputs("block", sized(MAIN_SHAPE), DTYPE, backend=backend)
                call = contender(name, block, inputs, trains)
                seconds_per_call(call, _WARM_CALLS)
                found = kernels(call)
            except Exception as error:
                traceback.print_exc()
                journal.write("profiles", title, status="failed", note=gist(error))
                continue
            journal.write("profiles", title, status="measured", kernels=found)
            print(f"\n{title}", *(f"{taken:9.1f} us  {kernel[:200]}" for kernel, taken in found), sep="\n")


if __name__ == "__main__":
    main(Journal(sys.argv[1]))
