"""Windows over a whole match, and live streams."""

import itertools
import resource
import sys
from contextlib import closing
from functools import partial
from statistics import median

import pytest
import torch
import torch.nn.functional as F

import axialformer as af
from benchmarks import peers
from benchmarks.racing import Worker, race, seconds_per_call
from benchmarks.workloads import DEVICE, inference

AGENTS, DIM, HEADS = 23, 128, 4
MINUTE = af.Window(30, 30)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def seconds(start, frames, rate):
    return torch.arange(start, start + frames, dtype=torch.float64, device=DEVICE) / rate


def match(frames):
    model = af.AxialTransformer(DIM, HEADS, 1, context_dim=DIM, window=MINUTE, context_window=MINUTE)
    events = frames * 2000 // 27_000
    inputs = {
        "x": randn(1, frames, AGENTS, DIM),
        "times": seconds(0, frames, 5),
        "context": randn(1, events, DIM),
        "context_times": torch.rand(1, events, dtype=torch.float64, device=DEVICE) * frames / 5,
    }
    return inference(model.blocks[0].to(DEVICE).eval(), inputs)


def _process_peak(function):
    function()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def test_a_whole_match_in_one_call(benchmark, record):
    whole, tenth = race(benchmark, {"whole": partial(match, 27_000), "tenth": partial(match, 2_700)}).values()
    with closing(Worker(partial(match, 27_000))) as worker:
        resident = worker.ask(_process_peak)
    taken, memory = median(whole["seconds"]), whole["peak_bytes"] / tenth["peak_bytes"]
    record["figures"] = [
        ["One block on 27,000 frames, 23 agents and 2,000 events, `Window(30, 30)`", f"{taken:.1f} s", ""],
        ["Its time over that of 2,700 frames", f"{taken / median(tenth['seconds']):.1f}x", "at most 12x"],
        ["Its peak tensor memory over that of 2,700 frames", f"{memory:.1f}x", "at most 12x"],
        ["Its process's peak memory, with torch and the input", f"{resident / 1e9:.2f} GB", "under 4 GB"],
    ]
    assert memory <= 12
    assert resident < 4e9


class DenseWindow(peers.Sdpa):
    def core(self, query, key, value, keep):
        return F.scaled_dot_product_attention(query, key, value, self.mask)


class FlexWindow(peers.Sdpa):
    def core(self, query, key, value, keep):
        from torch.nn.attention.flex_attention import flex_attention

        return flex_attention(query.contiguous(), key.contiguous(), value.contiguous(), block_mask=self.mask)


def windowed(name, frames=6000):
    """The peers' masks are built beforehand, and ours within the call."""
    torch.manual_seed(0)
    layer, x = af.TemporalAttention(DIM, HEADS, window=MINUTE).to(DEVICE), randn(1, frames, AGENTS, DIM)
    if name == "ours":
        return inference(layer, {"x": x, "times": seconds(0, frames, 5)})
    if name == "SDPA":
        peer, index = DenseWindow(layer), torch.arange(frames, device=DEVICE)
        peer.mask = ((index[:, None] - index).abs() <= 150).float().log()
        return inference(peer, {"x": x})
    from torch.nn.attention.flex_attention import create_block_mask

    peer = FlexWindow(layer)
    peer.mask = create_block_mask(lambda b, h, q, k: (q - k).abs() <= 150, None, None, frames, frames, DEVICE)
    function = inference(torch.compile(peer), {"x": x})
    function()
    return function


def test_a_window_against_a_dense_mask(benchmark, record):
    torch.testing.assert_close(windowed("ours", 400)(), windowed("SDPA", 400)())
    results = race(benchmark, {name: partial(windowed, name) for name in ("ours", "SDPA", "FlexAttention")})
    ours, dense, flex = (median(result["seconds"]) for result in results.values())
    record["figures"] = [
        ["Temporal layer on 6,000 frames, `Window(30, 30)`", f"{ours:.2f} s", ""],
        ["SDPA with the dense mask, over ours", f"{dense / ours:.1f}x", "at least 5x"],
        ["Compiled FlexAttention with its block mask, over ours", f"{flex / ours:.1f}x", ""],
    ]


def live_model():
    torch.manual_seed(0)
    window = af.Window(past=60, future=0)
    return (
        af.AxialTransformer(DIM, HEADS, 4, context_dim=DIM, window=window, context_window=window)
        .to(DEVICE)
        .eval()
    )


def last_minute(rate, start=0):
    frames = 60 * rate + 1
    return {
        "x": randn(1, frames, AGENTS, DIM),
        "times": seconds(start, frames, rate),
        "context": randn(1, 30, DIM),
        "context_times": start / rate + seconds(0, 30, 0.5)[None],
    }


def stream(rate, start=0):
    """Each call takes one more frame, with an event every two seconds."""
    model, frame, event = live_model(), randn(1, 1, AGENTS, DIM), randn(1, 1, DIM)
    _, state = model.step(state=None, **last_minute(rate, start))
    numbers = itertools.count(start + 60 * rate + 1)

    def step():
        nonlocal state
        number = next(numbers)
        times = seconds(number, 1, rate)
        events = {} if number % (2 * rate) else {"context": event, "context_times": times[None]}
        _, state = model.step(frame, state, times=times, **events)

    return step


class Cached(peers.Sdpa):
    """The usual cache: append the new frame's keys and values, and drop the oldest. It ignores the clock."""

    cache = None

    def core(self, query, key, value, keep):
        if self.kind == "temporal":
            if self.cache is not None:
                key, value = (
                    torch.cat((old[:, :, 1:], new), 2)
                    for old, new in zip(self.cache, (key, value), strict=True)
                )
            self.cache = key, value
        return super().core(query, key, value, keep)


def cached_stream(rate):
    peer, inputs = peers.Peer(live_model(), Cached), last_minute(rate)
    inference(peer, {"x": inputs["x"], "context": inputs["context"]})()
    return inference(peer, {"x": randn(1, 1, AGENTS, DIM), "context": inputs["context"]})


def recomputing(rate):
    return inference(live_model(), last_minute(rate))


def _latencies(function, calls):
    return [seconds_per_call(function, 1) for _ in range(calls)]


@pytest.mark.parametrize("rate", [5, 25])
def test_one_live_frame(benchmark, record, rate):
    builders = {"ours": stream, "SDPA": cached_stream, "recomputing": recomputing}
    results = race(benchmark, {name: partial(build, rate) for name, build in builders.items()}, 4)
    window = median(results.pop("recomputing")["seconds"])
    with closing(Worker(partial(stream, rate))) as worker:
        latencies = sorted(worker.ask(_latencies, 500))
    step = median(results["ours"]["seconds"])
    record["row"] = f"step, depth 4, 60 s at {rate} Hz"
    record["figures"] = [
        [
            f"One frame with 60 s of history at {rate} Hz: median, 99th percentile, slowest of 500",
            ", ".join(f"{1e3 * latencies[index]:.1f}" for index in (250, 494, 499)) + " ms",
            "under 40 ms",
        ],
        [f"Recomputing that window at {rate} Hz, over one frame", f"{window / step:.0f}x", "at least 30x"],
    ]


def aged_stream(frames):
    """A narrow model, so that really streaming 100,000 frames is quick."""
    window = af.Window(past=60, future=0)
    model = (
        af.AxialTransformer(16, 1, 1, context_dim=16, window=window, context_window=window).to(DEVICE).eval()
    )
    state, x, events = None, randn(1, 100, AGENTS, 16), randn(1, 10, 16)
    for start in range(0, frames, 100):
        times = seconds(start, 100, 5)
        _, state = model.step(x, state, events, times=times, context_times=times[None, ::10])
    numbers = itertools.count(frames)

    def step():
        nonlocal state
        _, state = model.step(x[:, :1], state, times=seconds(next(numbers), 1, 5))

    return step


def test_a_stream_does_not_age(benchmark, record):
    old, young = race(
        benchmark, {f"frame {frames}": partial(aged_stream, frames) for frames in (100_000, 1000)}
    ).values()
    ratio = median(old["seconds"]) / median(young["seconds"])
    record["figures"] = [["Frame 100,000 of a stream over frame 1,000, at dim 16", f"{ratio:.2f}x", "1x"]]
