"""Windows are inclusive and exact, never leak the future, and skip what lies outside."""

import math
import warnings
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import axialformer as af
from axialformer.plan.clocks import Reach, frame_clock, spans
from tests.support.cases import ROTARY, assert_close, cases
from tests.support.streams import streamed


def counting_sdpa():
    return patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)


def frames_read(window, times):
    layer = af.TemporalAttention(2, 1, window=window)
    weights = layer.attention_weights(torch.zeros(1, len(times), 1, 2), times=times)
    return (weights[0, 0, 0] > 0).sum(1).tolist()


@pytest.mark.parametrize(
    ("dtype", "start"),
    [(dtype, start) for dtype in (torch.float32, torch.float64) for start in (0, -10, 1857, 5400, 86_000)]
    + [(torch.float64, 1.7e9)],
)
@pytest.mark.parametrize("recipe", ["rounded", "divided", "multiplied"])
def test_a_fifth_of_a_second_is_six_frames_at_25_hz(dtype, start, recipe):
    steps = torch.arange(600, dtype=dtype)
    times = {
        "rounded": (start + steps.double() / 25).to(dtype),
        "divided": start + steps / 25,
        "multiplied": start + steps * 0.04,
    }[recipe]
    assert frames_read(af.Window(past=0.2, future=0), times) == [1, 2, 3, 4, 5] + [6] * 595
    assert frames_read(af.Window(past=0, future=0.2), times) == [6] * 595 + [5, 4, 3, 2, 1]


def test_a_key_just_outside_is_not_read():
    assert frames_read(af.Window(0.2, 0), torch.tensor([0, 0.2 + 1e-9], dtype=torch.float64)) == [1, 1]
    assert frames_read(af.CAUSAL, torch.tensor([1, math.nextafter(1, 2)], dtype=torch.float64)) == [1, 2]


def test_nanoseconds_stay_exact():
    times = 1_700_000_000 * 10**9 + torch.tensor([0, 1, 200_000_000, 200_000_001, 200_000_002])
    assert frames_read(af.Window(past=2e8, future=0), times) == [1, 2, 3, 3, 3]


def test_integer_clocks_do_not_overflow():
    times = torch.tensor([-(2**63) + 2, 0, 2**63 - 2])
    assert frames_read(af.Window(10, 10), times) == [1, 1, 1]
    assert frames_read(af.CAUSAL, times) == [1, 2, 3]
    assert frames_read(af.Window(100, 100), torch.tensor([0, 100, 250], dtype=torch.uint8)) == [2, 2, 1]


def test_tied_frames_read_each_other():
    assert frames_read(af.CAUSAL, torch.tensor([0.0, 1, 1, 2])) == [1, 3, 3, 4]


def test_an_event_at_a_frames_time_is_read_across_dtypes():
    layer = af.CrossAttention(2, 1, window=af.CAUSAL)
    times = torch.arange(1, 50, dtype=torch.float64) / 25
    weights = layer.attention_weights(
        torch.zeros(1, 49, 1, 2), torch.zeros(1, 49, 2), times=times, context_times=times.float()
    )
    assert (weights[0, 0, 0] > 0).sum(1).tolist() == list(range(1, 50))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (torch.tensor([0.0, 2, 1]), "times is 1.0 at index 2 of clip 0: earlier than a frame before"),
        (torch.tensor([0.0, math.nan, 1]), "times is nan at index 1 .* finite"),
        (torch.tensor([1.7e9, 1.7e9, 1.7e9]), "float32 is too coarse"),
        (torch.tensor([5e5, 5e5 + 0.04, 5e5 + 0.08]), "float32 is too coarse"),
    ],
)
def test_a_clock_that_cannot_give_the_right_window_is_refused(times, message):
    with pytest.raises(ValueError, match=message):
        frames_read(af.Window(0.2, 0), times)


@given(case=cases("stack", causal=True), data=st.data())
def test_the_future_does_not_leak(case, data):
    inputs = case.inputs
    batch, time = inputs["x"].shape[:2]
    now = data.draw(st.integers(0, time - 1))
    changes = {"x": torch.cat((inputs["x"][:, : now + 1], 9 + 5 * inputs["x"][:, now + 1 :].flip(-1)), 1)}
    if "context" in inputs:
        times = inputs.get("times", torch.arange(time)).expand(batch, time).double()
        exist = inputs.get("mask", torch.ones(1, 1, 1, dtype=torch.bool)).any(2)
        later = inputs["context_times"] > times.where(exist, -math.inf)[:, : now + 1].amax(1, keepdim=True)
        changes["context"] = inputs["context"] + 9 * later.view(
            *later.shape, *[1] * (inputs["context"].dim() - 2)
        )
    assert_close(case.run(**changes)[:, : now + 1], case.run()[:, : now + 1], 1e-12)


def test_a_causal_stack_asks_for_event_times_unless_the_context_is_timeless():
    x, road_map = torch.randn(1, 4, 2, 8), torch.randn(1, 3, 8)
    with pytest.raises(ValueError, match=r"context_times is needed.*context_window=Window\(\)"):
        af.AxialTransformer(8, 2, 1, context_dim=8, window=af.CAUSAL)(x, road_map)
    model = af.AxialTransformer(
        8, 2, 1, context_dim=8, window=af.CAUSAL, context_window=af.Window(), rotary=ROTARY
    )
    assert not torch.allclose(model(x, road_map)[:, 0], model(x, -road_map)[:, 0])


@pytest.mark.parametrize("absent", [0, 0.3])
def test_work_outside_the_window_is_skipped(absent):
    def logits(time):
        window = af.Window(10, 10)
        model = af.AxialTransformer(
            8, 1, 1, context_dim=8, window=window, context_window=window, backend="sdpa"
        )
        x, events = torch.randn(1, time, 2, 8), torch.randn(1, time // 4, 8)
        with torch.no_grad(), counting_sdpa() as kernel:
            model(x, events, mask=torch.rand(1, time, 2) >= absent, context_times=4 * torch.arange(time // 4))
        return [call.args[0].shape[:3].numel() * call.args[1].shape[2] for call in kernel.call_args_list]

    short, long = logits(3000), logits(12000)
    assert max(long) < 12000**2 / 100
    assert sum(long) < 4.8 * sum(short)


@pytest.mark.parametrize(
    ("frame", "event"),
    [
        (torch.tensor([6_000_000]), torch.tensor([6_000_001.0])),
        (torch.tensor([80_000.0]), torch.tensor([80_000.014], dtype=torch.float64)),
        (torch.tensor([80_000.0], dtype=torch.float64), torch.tensor([80_000.008])),
    ],
)
def test_clocks_of_different_dtypes_do_not_leak_the_future(frame, event):
    layer = af.CrossAttention(2, 1, window=af.CAUSAL)
    assert not layer(torch.ones(1, 1, 1, 2), torch.ones(1, 1, 2), times=frame, context_times=event).any()


def test_float32_never_adds_a_frame_to_a_window():
    reach = Reach(1800, 0)
    times = frame_clock(torch.arange(50_000)[None] / 25, None, reach.limits())
    first, end = spans(times, times, reach)
    assert (end - first)[0, 45_000:].eq(45_001).all()
    with pytest.raises(ValueError, match="float32 is too coarse"):
        frames_read(af.Window(1, 0.5), 80_000 + torch.arange(300) / 100)


def test_clips_with_events_at_different_rates_stay_linear():
    def logits(time):
        layer = af.CrossAttention(8, 2, window=af.Window(10, 10), backend="sdpa")
        readable = torch.arange(time) % torch.tensor([[1], [2]]) == 0
        x, events = torch.randn(2, time, 4, 8), torch.randn(2, time, 8)
        with torch.no_grad(), counting_sdpa() as kernel:
            y = layer(x, events, context_mask=readable, context_times=torch.arange(time))
        for clip in (slice(0, 1), slice(1, 2)):
            alone = layer(
                x[clip], events[clip], context_mask=readable[clip], context_times=torch.arange(time)
            )
            assert_close(y[clip], alone, 1e-5)
        return sum(call.args[0].shape[:3].numel() * call.args[1].shape[2] for call in kernel.call_args_list)

    assert 0 < logits(6000) < 4.8 * logits(1500)


def test_a_window_in_seconds_without_times_is_warned_of():
    layer, x = af.TemporalAttention(8, 2, window=af.Window(0.5, 0)), torch.ones(1, 3, 2, 8)
    for run in (layer, partial(layer.step, state=None)):
        with pytest.warns(UserWarning, match="counts frames, because times is None"):
            run(x)


def every_way(model):
    """Eagerly, as a stream, and compiled."""
    torch.compiler.reset()
    yield model
    yield lambda x, *context, **inputs: model.step(x, None, *context, **inputs)[0]
    yield torch.compile(model, fullgraph=True, backend="aot_eager")


def test_a_compiled_model_reads_an_event_at_a_frames_time_across_dtypes():
    layer = af.CrossAttention(2, 1, window=af.CAUSAL)
    inputs = torch.ones(1, 2, 1, 2), torch.ones(1, 1, 2)
    clocks = {"times": torch.tensor([0, 0.1], dtype=torch.float64), "context_times": torch.tensor([0.1])}
    with torch.no_grad():
        actual = torch.compile(layer, fullgraph=True)(*inputs, **clocks)
    assert actual.flatten(1).ne(0).tolist() == [[False, False, True, True]]


@pytest.mark.parametrize("timed", [{"window": af.CAUSAL}, {"window": af.CAUSAL, "rotary": ROTARY}])
def test_event_times_in_seconds_need_the_frames_times(timed):
    model = af.AxialTransformer(8, 2, 1, context_dim=8, **timed)
    for run in every_way(model):
        with pytest.raises(Exception, match=r"times is needed beside context_times in torch\.float32"):
            run(torch.ones(1, 3, 2, 8), torch.ones(1, 1, 8), context_times=torch.tensor([0.5]))


@pytest.mark.parametrize(
    ("start", "stamps", "ranges"),
    [(0, [5000, 12000], "5000 to 12000.* 0 to 9"), (1.7e9, [1, 4], "1 to 4.* 1700000000 to 1700000009")],
)
def test_events_on_another_clock_are_warned_of(start, stamps, ranges):
    model = af.AxialTransformer(8, 2, 1, context_dim=8, window=af.CAUSAL)
    times, stamps = start + torch.arange(10, dtype=torch.float64), torch.tensor(stamps, dtype=torch.float64)
    for run in every_way(model):
        with pytest.warns(UserWarning, match=ranges):
            run(torch.ones(1, 10, 2, 8), torch.ones(1, 2, 8), times=times, context_times=stamps)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "context_times")
            run(torch.ones(1, 10, 2, 8), torch.ones(1, 2, 8), times=times, context_times=times[:2] - 5)


def test_float32_unix_times_are_refused_by_rotary_time_and_the_encodings():
    x, times = torch.ones(1, 3, 2, 8), torch.full((3,), 1.7e9)
    layer, encoding = af.TemporalAttention(8, 2, rotary=ROTARY), af.TimestampEncoding(8)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for run in (partial(layer, x), partial(compiled, x), encoding, partial(ROTARY, x[0, :, 0])):
        with pytest.raises(ValueError, match="float32 is too coarse"):
            run(times=times)


@pytest.mark.parametrize("timed", [{"window": af.Window(1, 0)}, {"rotary": ROTARY}])
@pytest.mark.parametrize("start", [200_000, 1.7e9, math.nan])
def test_an_exported_graph_gives_nan_for_a_clock_that_would_be_refused(timed, start):
    layer, x, times = af.TemporalAttention(8, 2, **timed), torch.randn(1, 60, 2, 8), torch.arange(60) / 25
    exported = torch.export.export(layer, (x,), {"times": times}).module()
    assert_close(exported(x, times=times), layer(x, times=times), 1e-5)
    assert exported(x, times=times + start).isnan().all()
    with pytest.raises(ValueError, match=r"coarse|finite"):
        layer(x, times=times + start)


@pytest.mark.parametrize(
    ("window", "start", "frames", "refused"),
    [
        (af.CAUSAL, 1e6, 20, True),
        (af.Window(2, 0), 200_000, 10, True),
        (af.Window(2, 0), 86_000, 80, False),
        (af.Window(10_000, 0), 0, 40, False),
    ],
)
def test_one_pass_and_a_stream_refuse_the_same_clocks(window, start, frames, refused):
    layer, x = af.TemporalAttention(8, 2, window=window).eval(), torch.randn(1, frames, 2, 8)
    times = start + torch.arange(frames, dtype=torch.float64) / 25
    for run in (layer, partial(streamed, layer, [4] * math.ceil(frames / 4), False)):
        with pytest.raises(ValueError, match="too coarse") if refused else nullcontext():
            assert_close(run(x, times=times.float()), layer(x, times=times), 1e-5)
