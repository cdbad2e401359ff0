"""Time contenders in turns, each in a process of its own.

In one process, a contender's large allocations would land in memory that another had already mapped, and the
timings would follow the order of the rows. A user's program holds one implementation, and so does a worker.
"""

import math
import multiprocessing
import os
import time
import traceback
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import accumulate
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.report import FEWEST_TURNS
from benchmarks.workloads import SMOKE

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the profiler quiet
os.environ.setdefault(
    "TORCHINDUCTOR_COMPILE_THREADS", "1"
)  # workers are killed, so they must have no children
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each worker tests the compiler for seconds

SHORTEST_TURN = 0.001 if SMOKE else 0.05  # seconds; a quicker call is repeated within its turn
_PATIENCE = 300
_BUILDING = 130  # seconds for all the contenders, if the race may go on without some
_PAUSE = 0.015  # longer than a tick of the process's clock

# A fork cannot use CUDA if any of the preloaded imports has touched it.
_processes = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
# Not axialformer: after a fork, its kernels would leave torch's threads, as they do not in a user's program.
_processes.set_forkserver_preload(["torch", "torch._dynamo", "torch._inductor.compile_fx", "pytest"])


def peak_bytes(function):
    """The most memory that the call's own tensors hold at once."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        function()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), default=0
    )


def seconds_per_call(function, repeats):
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    wait()
    return (time.perf_counter() - start) / repeats


def settle():
    """Wait until this process's threads have stopped spinning, so that they take no core from the next."""
    torch.cuda.empty_cache()  # and no memory on a GPU
    for _ in range(200):
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 10:
            return
    raise RuntimeError("a contender's threads keep running between its turns")


def sample(result, present=None):
    """Values from all over an output, or over the last input's gradient, to compare with a peer's."""
    result = result[-1] if isinstance(result, tuple) else result
    values = (result if present is None else result.where(present[..., None], 0)).flatten()
    chosen = torch.randint(len(values), (512,), generator=torch.Generator().manual_seed(0))
    return values[chosen.to(values.device)].tolist()


def agree(found, expected, tolerance):
    return math.dist(found, expected) <= tolerance * math.hypot(*expected)


def _first_call(function):
    results = []
    peak = peak_bytes(lambda: results.append(function()))
    values = None if results[0] is None else sample(results[0])
    settle()
    return peak, values


def _turn(function):
    calls = taken = 0
    if torch.cuda.is_available():
        function()  # takes its memory back
    while taken < SHORTEST_TURN:
        repeats = calls // 2 + 1
        taken += repeats * seconds_per_call(function, repeats)
        calls += repeats
    settle()
    return taken / calls


def _serve(build, pipe):
    try:
        function = build()
        while request := pipe.recv():
            action, *arguments = request
            pipe.send(action(function, *arguments))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Worker:
    """Calls ``build()`` in a new process, and runs the function that it returns on request.

    With ``environment``, the process imports everything afresh under those variables.
    """

    def __init__(self, build, environment=None):
        processes = multiprocessing.get_context("spawn") if environment else _processes
        self._pipe, far_end = processes.Pipe()
        self._process = processes.Process(target=_serve, args=(build, far_end))
        with patch.dict(os.environ, environment or {}):
            self._process.start()
        far_end.close()

    def send(self, action, *arguments):
        self._pipe.send((action, *arguments))

    def receive(self, patience=_PATIENCE):
        if not self._pipe.poll(patience):
            raise TimeoutError(f"a contender gave no answer in {patience:.0f} s")
        answer = self._pipe.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def ask(self, action, *arguments):
        self.send(action, *arguments)
        return self.receive()

    def close(self):
        self._process.kill()
        self._process.join()


class Stopwatch:
    """pytest-benchmark's timer. It moves only by what workers measure, so messages cost nothing."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


@contextmanager
def _holding(exclusive):
    """Races in several processes may build together, but each is timed alone."""
    if "BENCHMARKS_LOCK" not in os.environ:
        yield
        return
    import fcntl

    with open(os.environ["BENCHMARKS_LOCK"], "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def _warm_up(function):
    """On a GPU a first call compiles kernels and plans, which others need not wait for."""
    if torch.cuda.is_available():
        function()
        torch.cuda.empty_cache()  # the workers share its memory


def race(
    benchmark, builders, turns=FEWEST_TURNS, *, alike=(), tolerance=1e-3, environment=None, failures=None
):
    """Time the contenders in turns. Those named in ``alike`` must give the first one's result.

    A first call, which is not a turn, gives the result and the peak memory. pytest-benchmark records the
    first contender. With a dictionary of ``failures``, one that fails is noted there and the rest go on.
    """
    workers, results = {}, {name: {"seconds": []} for name in builders}

    def receive(name, patience=_PATIENCE, action=None):
        try:
            if action is not None:
                workers[name].send(action)
            return workers[name].receive(patience)
        except (OSError, EOFError, RuntimeError) as error:
            if failures is None:
                raise
            failures[name] = f"{type(error).__name__}: {error}"
            workers[name].close()
            del results[name]

    def ask(name, action):
        return receive(name, action=action) if name in results else None

    def take_turns(names):
        for name in names:
            if (seconds := ask(name, _turn)) is not None:
                results[name]["seconds"].append(seconds)
                Stopwatch.now += seconds

    with ExitStack() as stack:
        with _holding(exclusive=False):
            for name, build in builders.items():  # they build, and perhaps compile, all at once
                workers[name] = stack.enter_context(closing(Worker(build, environment)))
                with suppress(BrokenPipeError):  # which shows again in its answer
                    workers[name].send(_warm_up)
            deadline = time.monotonic() + _BUILDING
            for name in builders:
                receive(name, _PATIENCE if failures is None else max(deadline - time.monotonic(), 0))
        stack.enter_context(_holding(exclusive=True))
        samples = {}
        for name in builders:
            if answer := ask(name, _first_call):
                results[name]["peak_bytes"], samples[name] = answer
        first, *others = list(results)
        for name in samples.keys() & set(alike) - {first}:
            if not agree(samples[name], samples[first], tolerance):
                assert failures is not None, f"{name} differs from {first}"
                failures[name] = f"its result differs from that of {first}"
                del results[name]
        benchmark.pedantic(lambda: take_turns([first]), setup=lambda: take_turns(others), rounds=turns)
    benchmark.extra_info["contenders"] = results
    return results
