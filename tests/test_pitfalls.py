"""Faults that users of other attention layers have reported, each with its right result."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import axialformer as af
from tests.support import oracle
from tests.support.cases import BACKENDS, DEVICE, assert_close, cast, differentiate, on_backend, running

DIM = 16


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    with running(request.param), torch.device(DEVICE):
        yield request.param


def averaging(layer_class, backend, **options):
    """A layer with equal logits that returns the mean of what it reads."""
    stock = nn.MultiheadAttention(DIM, 1, bias=False)
    stock.in_proj_weight.data = torch.cat((torch.zeros(2 * DIM, DIM), torch.eye(DIM)))
    stock.out_proj.weight.data = torch.eye(DIM)
    return layer_class.from_torch(stock, backend=backend, **options)


def filled(values, shape):
    return torch.tensor(values, dtype=torch.float32).view(*shape, 1).repeat(*[1] * len(shape), DIM)


def test_trailing_padding_under_a_causal_window(backend):
    layer = averaging(af.TemporalAttention, backend, window=af.Window(past=1, future=0))
    inputs = {"x": filled([2, 4, 6, 8], (1, 4, 1)), "mask": torch.tensor([1, 1, 0, 0]).view(1, 4, 1).bool()}
    results = differentiate(layer, layer, inputs)
    assert_close(results["output"], filled([2, 3, 0, 0], (1, 4, 1)), 1e-6)
    assert all(value.isfinite().all() for value in results.values())


def test_an_agent_absent_throughout_has_zero_weights(backend):
    mask = torch.tensor([True, False]).view(1, 1, 2)
    weights = averaging(af.TemporalAttention, backend).attention_weights(torch.randn(1, 4, 2, DIM), mask=mask)
    assert weights[0, 0].eq(0.25).all()
    assert weights[0, 1].eq(0).all()


@pytest.mark.parametrize("rubbish", [math.nan, math.inf])
def test_rubbish_under_a_mask_equals_zeros_there(backend, rubbish):
    model = af.AxialTransformer(DIM, 1, 1, context_dim=4, backend=backend)
    x, context = torch.randn(1, 2, 2, DIM), torch.randn(1, 2, 4)
    masks = {
        "mask": torch.tensor([[[True, False], [True, True]]]),
        "context_mask": torch.tensor([[False, True]]),
    }

    def results(fill):
        x[0, 0, 1] = context[0, 0] = fill
        return differentiate(model, model, {"x": x, "context": context, **masks})

    assert_close(results(rubbish), results(0), 0)


def test_a_masked_value_is_not_averaged_in(backend):
    key_mask = torch.tensor([[[True, False]]])
    actual = averaging(af.SpatialAttention, backend)(filled([1, 9], (1, 1, 2)), key_mask=key_mask)
    assert_close(actual, filled([1, 1], (1, 1, 2)), 1e-6)


def test_a_float_mask_is_refused(backend):
    with pytest.raises(TypeError, match=r"mask must have dtype torch\.bool.*got torch\.float32"):
        averaging(af.SpatialAttention, backend)(torch.ones(1, 1, 2, DIM), mask=torch.ones(1, 1, 2))


@pytest.mark.parametrize("training", [True, False])
def test_pair_bias_is_added_to_the_logits(backend, training):
    layer = averaging(af.SpatialAttention, backend).train(training)
    x, bias = filled([0, 1], (1, 1, 2)), torch.tensor([0, math.log(3)]).view(1, 1, 1, 1, 2)
    with torch.set_grad_enabled(training):
        assert_close(
            layer.attention_weights(x, pair_bias=bias)[0, 0, 0], torch.tensor([[0.25, 0.75]] * 2), 1e-6
        )
        assert_close(layer(x, pair_bias=bias), torch.full_like(x, 0.75), 1e-6)


def test_pair_bias_learns_beside_frozen_weights(backend):
    layer = averaging(af.SpatialAttention, backend).requires_grad_(False)
    bias = torch.zeros(1, 1, 1, 1, 2, requires_grad=True)
    layer(filled([0, 1], (1, 1, 2)), pair_bias=bias).mean().backward()
    assert_close(bias.grad.flatten(), torch.tensor([-0.25, 0.25]), 1e-6)


def check_against_oracle(layer, backend, shape):
    with torch.device("cpu"):
        layer = layer.to("cpu", torch.float64)
        inputs = {"x": torch.randn(*shape, DIM, dtype=torch.float64), "key_mask": torch.rand(shape) < 0.9}
        expected = differentiate(partial(oracle.forward, layer), layer, inputs)
        layer = on_backend(layer, backend).to(DEVICE, torch.float32)
        for name, value in differentiate(layer, layer, cast(inputs, torch.float32)).items():
            assert (value.cpu() - expected[name]).norm() < 1e-4 * expected[name].norm(), name


def test_a_folded_batch_above_65535(backend):
    if backend == "triton" and DEVICE == "cpu":
        pytest.skip("needs a GPU: too many programs for Triton's interpreter")
    check_against_oracle(af.SpatialAttention(DIM, 1), backend, (256, 257, 2))


def test_23_agents_and_43_frames_need_no_padding(backend):
    block = af.AxialBlock(DIM, temporal=af.TemporalAttention(DIM, 1), spatial=af.SpatialAttention(DIM, 1))
    check_against_oracle(block, backend, (1, 43, 23))


def test_one_new_query_reads_the_whole_cache(backend):
    block = af.AxialBlock(DIM, temporal=averaging(af.TemporalAttention, backend, window=af.CAUSAL)).eval()
    block.temporal_norm = nn.Identity()
    _, state = block.step(filled([1, 2], (1, 2, 1)), None)
    x = filled([3], (1, 1, 1))
    assert_close(block.step(x, state)[0] - x, torch.full_like(x, 2), 1e-6)


def test_chunks_of_1_3_and_2_frames(backend):
    model = af.AxialTransformer(DIM, 1, 1, window=af.CAUSAL, backend=backend).eval()
    x, state = torch.randn(1, 6, 2, DIM), None
    for chunk, expected in zip(x.split([1, 3, 2], 1), model(x).split([1, 3, 2], 1), strict=True):
        y, state = model.step(chunk, state)
        assert_close(y, expected, 1e-5)


@pytest.mark.parametrize("length", [0, 2])
def test_no_events_give_nothing_but_every_gradient(backend, length):
    layer = af.CrossAttention(DIM, 1, backend=backend)
    inputs = {"x": torch.randn(1, 2, 2, DIM), "context": torch.randn(1, length, DIM)}
    results = differentiate(
        layer, layer, {**inputs, "context_mask": torch.zeros(1, length, dtype=torch.bool)}
    )
    assert len(results) == 9
    assert not any(value.any() for value in results.values())


def test_no_window_spans_two_periods(backend):
    layer = averaging(af.TemporalAttention, backend, window=af.Window(5, 5))
    x, times = filled([1, 3, 10, 30], (1, 4, 1)), torch.tensor([-0.5, 1.0, -0.2, 0.5])
    with pytest.raises(ValueError, match="If the clock restarts"):
        layer(x, times=times)
    period = torch.tensor([0, 0, 1, 1])
    assert_close(layer(x, times=times + 10_000 * period), filled([2, 2, 20, 20], (1, 4, 1)), 1e-6)


def test_an_event_between_frames_is_read_by_the_later_one(backend):
    layer = averaging(af.CrossAttention, backend, window=af.CAUSAL)
    clocks = {"times": torch.tensor([0, 0.2]), "context_times": torch.tensor([[0.13]])}
    assert_close(
        layer(torch.ones(1, 2, 1, DIM), filled([5], (1, 1)), **clocks), filled([0, 5], (1, 2, 1)), 1e-6
    )


def test_a_block_put_together_by_hand_does_not_read_later_events(backend):
    cross = averaging(af.CrossAttention, backend)
    block = af.AxialBlock(DIM, temporal=af.TemporalAttention(DIM, 1, window=af.CAUSAL), cross=cross).eval()
    x, events = torch.randn(1, 3, 2, DIM), torch.randn(1, 2, DIM)
    changed, stamps = events * torch.tensor([[1.0], [-1]]), torch.tensor([0, 2])

    def first_frames(events):
        return block(x, events, context_times=stamps)[:, :2]

    expected = first_frames(events)
    assert_close(first_frames(changed), expected, 0)
    assert_close(block.step(x, None, changed, context_times=stamps)[0][:, :2], expected, 1e-5)
    cross.register_forward_hook(lambda *_: None)
    assert_close(first_frames(changed), expected, 1e-5)
    assert_close(cross(x, events)[0, 0, 0], events[0].mean(0), 1e-5)  # on its own, it is as it was
    cross.window = af.Window()
    assert not torch.allclose(first_frames(changed), first_frames(events))


def test_a_wrapped_cross_layer_in_a_causal_block_must_have_a_window():
    class Wrapped(nn.ModuleList):
        def forward(self, *arguments, **keywords):
            return self[0](*arguments, **keywords)

    temporal = Wrapped([af.TemporalAttention(DIM, 1, window=af.CAUSAL)])
    block = af.AxialBlock(DIM, temporal=temporal, cross=Wrapped([af.CrossAttention(DIM, 1)]))
    with pytest.raises(ValueError, match=r"Give it window=Window\(future=0\)"):
        block(torch.randn(1, 3, 2, DIM), torch.randn(1, 2, DIM), context_times=torch.arange(2))


@pytest.mark.parametrize("constant", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_bias_that_is_all_very_low_changes_nothing(backend, constant):
    layer, x = af.SpatialAttention(DIM, 1, backend=backend), torch.randn(1, 2, 23, DIM)
    bias = torch.zeros(1, 1, 1, 23, 23)
    expected = differentiate(layer, layer, {"x": x, "pair_bias": bias})
    bias[..., 3, :] = constant
    assert_close(differentiate(layer, layer, {"x": x, "pair_bias": bias}), expected, 1e-4)


def test_nan_in_the_last_frame_or_a_later_event_leaves_earlier_frames_alone(backend):
    model = af.AxialTransformer(DIM, 1, 1, context_dim=4, window=af.CAUSAL, backend=backend)
    x, events, stamps = torch.randn(1, 4, 2, DIM), torch.randn(1, 2, 4), torch.tensor([0, 2])
    expected = model(x, events, context_times=stamps)
    x[:, 3] = events[:, 1] = math.nan
    actual = model(x, events, context_times=stamps)
    assert_close(actual[:, :2], expected[:, :2], 1e-5)
    assert actual[:, 2:].isnan().all()


@pytest.mark.parametrize("streaming", [False, True])
def test_nan_in_an_absent_agents_own_context_changes_no_gradient(backend, streaming):
    block = af.AxialBlock(DIM, cross=af.CrossAttention(DIM, 1, context_dim=4, backend=backend))
    inputs = {"x": torch.randn(1, 2, 2, DIM), "context": torch.randn(1, 3, 2, 4)}
    inputs["mask"] = torch.tensor([[[True, False]]])
    function = (lambda **inputs: block.step(state=None, **inputs)[0]) if streaming else block
    expected = differentiate(function, block, inputs)
    inputs["context"][:, :, 1] = math.nan
    assert_close(differentiate(function, block, inputs), expected, 1e-6)


def test_nan_in_a_shared_item_reaches_only_the_agents_that_may_read_it(backend):
    layer, events = averaging(af.CrossAttention, backend), filled([2, math.nan], (1, 2))
    y = layer(torch.ones(1, 1, 2, DIM), events, context_mask=torch.tensor([[[True, True], [False, True]]]))
    assert_close(y[0, 0, 0], torch.full((DIM,), 2.0), 1e-6)
    assert y[0, 0, 1].isnan().all()


def test_nan_in_an_event_that_no_window_reaches_changes_no_gradient(backend):
    layer = af.CrossAttention(DIM, 1, window=af.Window(1, 0), backend=backend)
    inputs = {
        "x": torch.randn(1, 3, 2, DIM),
        "context": torch.randn(1, 3, DIM),
        "times": torch.tensor([1, 2, 8]),
    }
    inputs["context_times"] = torch.tensor([1, 5, 8])
    expected = differentiate(layer, layer, inputs)
    inputs["context"][:, 1] = math.nan
    assert_close(differentiate(layer, layer, inputs), expected, 1e-6)
