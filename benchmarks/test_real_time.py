"""Windows over a whole match, and live streams."""

import itertools
import resource
import sys
from contextlib import closing
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import axialformer as af
from benchmarks import peers
from benchmarks.contenders import timed_call
from benchmarks.racing import Worker, race, seconds_per_call
from benchmarks.report import Gain, medians
from benchmarks.workloads import DEVICE, SMOKE, inference, sized

AGENTS, DIM, HEADS = 23, 128, 4
MINUTE = af.Window(30, 30)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def seconds(start, frames, rate):
    return torch.arange(start, start + frames, dtype=torch.float64, device=DEVICE) / rate


def match(frames, dim):
    model = af.AxialTransformer(dim, HEADS, 1, context_dim=dim, window=MINUTE, context_window=MINUTE)
    frames = sized(frames)
    events = frames * 2000 // 27_000
    inputs = {
        "x": randn(1, frames, AGENTS, dim),
        "times": seconds(0, frames, 5),
        "context": randn(1, events, dim),
        "context_times": torch.rand(1, events, dtype=torch.float64, device=DEVICE) * frames / 5,
    }
    return inference(model.blocks[0].to(DEVICE).eval(), inputs)


def _process_peak(function):
    function()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@pytest.mark.parametrize("dim", [DIM, 32])
def test_a_whole_match_in_one_call(benchmark, record, dim):
    builders = {f"{frames:,} frames": partial(match, frames, dim) for frames in (27_000, 2_700)}
    results = race(benchmark, builders)
    with closing(Worker(builders["27,000 frames"])) as worker:
        resident = worker.ask(_process_peak)
    whole, tenth = medians(results).values()
    most, least = (result["peak_bytes"] for result in results.values())
    record["row"] = f"a match, dim {dim}"
    label = f"One block of dim {dim} on 27,000 frames, 23 agents and 2,000 events, `Window(30, 30)`"
    record["figures"] = [
        [label, f"{whole:.2f} s", ""],
        ["Its time over that of 2,700 frames", f"{whole / tenth:.1f}x", "at most 12x"],
        ["Its peak tensor memory over that of 2,700 frames", f"{most / least:.1f}x", "at most 12x"],
        ["Its process's peak memory, with torch and the input", f"{resident / 1e9:.2f} GB", "under 4 GB"],
    ]
    assert SMOKE or most / least <= 12
    assert resident < 4e9


class DenseWindow(peers.Sdpa):
    def core(self, query, key, value, keep):
        return F.scaled_dot_product_attention(query, key, value, self.mask)


class FlexWindow(peers.Sdpa):
    def core(self, query, key, value, keep):
        from torch.nn.attention.flex_attention import flex_attention

        return flex_attention(query.contiguous(), key.contiguous(), value.contiguous(), block_mask=self.mask)


def windowed(name, frames):
    """The peers' masks are built beforehand, and ours within the call."""
    torch.manual_seed(0)
    layer, x = af.TemporalAttention(DIM, HEADS, window=MINUTE).to(DEVICE), randn(1, frames, 4, DIM)
    if name == "ours":
        return inference(layer, {"x": x, "times": seconds(0, frames, 5)})
    if name == "SDPA":
        peer, index = DenseWindow(layer), torch.arange(frames, device=DEVICE)
        peer.mask = ((index[:, None] - index).abs() <= 150).float().log()
        return inference(peer, {"x": x})
    from torch.nn.attention.flex_attention import create_block_mask

    peer = FlexWindow(layer)
    peer.mask = create_block_mask(lambda b, h, q, k: (q - k).abs() <= 150, None, None, frames, frames, DEVICE)
    return timed_call(name, peer, {"x": x}, False)


def test_a_window_against_a_dense_mask(benchmark, record):
    names = dense, flex = "SDPA", "FlexAttention, compiled"
    race(benchmark, {name: partial(windowed, name, sized(6000)) for name in ("ours", *names)}, alike=names)
    record["row"] = "temporal layer, 6,000 frames, 4 agents, window"
    record["gains"] = [Gain([dense], 5, "dense mask"), Gain([flex], note="block mask")]


def live_model(backend="auto"):
    torch.manual_seed(0)
    window = af.Window(past=60, future=0)
    return (
        af.AxialTransformer(
            DIM, HEADS, 4, context_dim=DIM, window=window, context_window=window, backend=backend
        )
        .to(DEVICE)
        .eval()
    )


def last_minute(rate, start=0):
    frames = sized(60 * rate + 1)
    return {
        "x": randn(1, frames, AGENTS, DIM),
        "times": seconds(start, frames, rate),
        "context": randn(1, 30, DIM),
        "context_times": start / rate + seconds(0, 30, 0.5)[None],
    }


def stream(rate, start=0, backend="auto"):
    """Each call takes one more frame, with an event every two seconds."""
    model, frame, event = live_model(backend), randn(1, 1, AGENTS, DIM), randn(1, 1, DIM)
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


class Ring(peers.Sdpa):
    """A tuned cache: write over the oldest frame, and project the context once. It ignores the clock too."""

    cache, oldest = None, 0

    def project(self, x, context=None, mask=None, context_mask=None):
        if self.kind == "cross" and self.cache is not None:
            return self.q_proj(x).view(1, AGENTS, HEADS, -1).transpose(1, 2), *self.cache, None
        query, *new, _ = super().project(x, context)
        if self.kind == "spatial":
            return query, *new, None
        if self.cache is None:
            self.cache = [each.contiguous() for each in new]
        else:
            for old, each in zip(self.cache, new, strict=True):
                old[:, :, self.oldest] = each[:, :, 0]
            self.oldest = (self.oldest + 1) % old.shape[2]
        return query, *self.cache, None


CACHES = {"SDPA, appending cache": Cached, "SDPA, ring cache": Ring}


def cached_stream(kind, rate):
    peer, inputs = peers.Peer(live_model(), kind), last_minute(rate)
    inference(peer, {"x": inputs["x"], "context": inputs["context"]})()
    return inference(peer, {"x": randn(1, 1, AGENTS, DIM), "context": inputs["context"]})


def recomputing(rate):
    return inference(live_model(), last_minute(rate))


@pytest.mark.parametrize("name", CACHES)
def test_a_cache_computes_what_we_do(record, name):
    torch.manual_seed(0)
    model = af.AxialTransformer(
        DIM, HEADS, 1, context_dim=DIM, window=af.Window(9, 0), context_window=af.Window()
    )
    peer = peers.Peer(model.to(DEVICE).eval(), CACHES[name])
    x, context = randn(1, 13, AGENTS, DIM), randn(1, 3, DIM)
    with torch.no_grad():
        peer(x[:, :10], context)
        found = torch.cat([peer(frame, context) for frame in x[:, 10:].split(1, 1)], 1)
        torch.testing.assert_close(found, model(x, context)[:, 10:], atol=1e-4, rtol=0)


def _latencies(function, calls):
    return [seconds_per_call(function, 1) for _ in range(calls)]


@pytest.mark.parametrize("rate", [5, 25])
def test_one_live_frame(benchmark, record, rate):
    caches = {name: partial(cached_stream, kind) for name, kind in CACHES.items()}
    builders = {"ours": stream, **caches, "ours, recomputing the window": recomputing}
    results = race(benchmark, {name: partial(build, rate) for name, build in builders.items()})
    step, *_, window = medians(results).values()
    with closing(Worker(partial(stream, rate))) as worker:
        worker.ask(_latencies, 1)
        latencies = sorted(worker.ask(_latencies, sized(500)))
    quantiles = [latencies[round(share * (len(latencies) - 1))] for share in (0.5, 0.99, 1)]
    record["row"] = f"step, depth 4, 60 s at {rate} Hz"
    record["gains"] = [Gain([name], 2 if rate == 5 else None) for name in CACHES]
    record["figures"] = [
        [
            f"One frame with 60 s of history at {rate} Hz: median, 99th percentile, slowest of 500",
            ", ".join(f"{1e3 * each:.1f}" for each in quantiles) + " ms",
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
    for start in range(0, sized(frames), 100):
        times = seconds(start, 100, 5)
        _, state = model.step(x, state, events, times=times, context_times=times[None, ::10])
    numbers = itertools.count(start + 100)

    def step():
        nonlocal state
        _, state = model.step(x[:, :1], state, times=seconds(next(numbers), 1, 5))

    return step


def test_a_stream_does_not_age(benchmark, record):
    builders = {f"frame {frames}": partial(aged_stream, frames) for frames in (100_000, 1000)}
    old, young = medians(race(benchmark, builders, 15)).values()
    record["figures"] = [
        ["Frame 100,000 of a stream over frame 1,000, at dim 16", f"{old / young:.2f}x", "1x"]
    ]
