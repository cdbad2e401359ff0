"""Edges of the layers' behaviour, on each back end."""

import pytest
import torch

import axialformer as af
from tests.support.cases import BACKENDS, DEVICE, assert_close, differentiate, on_backend, running
from tests.support.watching import Watch

ON_A_CPU = ("cpu", "sdpa", "reference")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_state_dict_is_the_same_on_every_back_end(backend):
    model = af.AxialTransformer(16, 1, 1, context_dim=4).to(DEVICE)
    other = af.AxialTransformer(16, 1, 1, context_dim=4, backend=backend).to(DEVICE)
    other.load_state_dict(model.state_dict())
    inputs = torch.randn(1, 2, 3, 16, device=DEVICE), torch.randn(1, 2, 4, device=DEVICE)
    with running(backend):
        assert_close(other(*inputs), model(*inputs), 1e-4)
    assert list(other.state_dict()) == [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize("layer_class", [af.TemporalAttention, af.SpatialAttention, af.CrossAttention])
def test_switching_axes_copies_nothing_and_a_context_is_projected_once(layer_class):
    x, context = torch.randn(2, 5, 3, 16), torch.randn(2, 4, 16)
    crosses = layer_class is af.CrossAttention
    layer = layer_class(16, 2, backend="sdpa")
    with torch.no_grad(), Watch() as watched:
        layer(x, context) if crosses else layer(x)
    made = [size for _, size in watched.sizes if size >= context.numel()]
    projected = [2 * context.numel(), x.numel()] if crosses else [3 * x.numel()]
    assert made == [*projected, x.numel(), x.numel()]  # then the kernel's result and its projection


def test_a_window_is_searched_once_for_all_blocks():
    x, mask = torch.randn(2, 5, 3, 8), torch.rand(2, 5, 3) < 0.7

    def searches(depth):
        with torch.no_grad(), Watch() as watched:
            af.AxialTransformer(8, 2, depth, window=af.Window(2, 0))(x, mask=mask)
        return sum(name == "searchsorted" for name, _ in watched.sizes)

    assert searches(3) == searches(1) > 0


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
@pytest.mark.parametrize("backend", ON_A_CPU)
def test_an_empty_axis_gives_an_empty_result_and_every_gradient(shape, backend):
    model = on_backend(af.AxialTransformer(8, 2, 1, context_dim=8, window=af.Window(1, 0)), backend)
    inputs = {
        "x": torch.ones(*shape, 8),
        "mask": torch.ones(shape, dtype=torch.bool),
        "times": torch.arange(shape[1]).double(),
        "context": torch.ones(shape[0], 2, 8),
        "context_times": torch.zeros(shape[0], 2),
        "pair_bias": torch.ones(1, 1, 1, shape[2], shape[2]),
    }
    results = differentiate(model, model, inputs)
    assert results["output"].shape == (*shape, 8)
    assert not any(value.any() for value in results.values())


@pytest.mark.parametrize("backend", ON_A_CPU)
def test_values_past_the_range_of_float16_neither_leak_nor_overflow(backend):
    layer = af.SpatialAttention(64, 1, backend=backend)
    x, bias = 200 * torch.randn(1, 1, 3, 64), torch.full((1, 1, 1, 3, 3), -1e9)
    hidden = torch.tensor([[[False, False, True]]])
    with torch.autocast("cpu", torch.float16):
        first, second = (
            layer(each, key_mask=~hidden, pair_bias=bias)[:, :, :2]
            for each in (x, x + 50 * hidden[..., None])
        )
    assert first.isfinite().all()
    assert torch.equal(first, second)


@pytest.mark.parametrize("backend", ON_A_CPU)
def test_one_context_for_all_clips_with_times_for_each(backend):
    layer = af.CrossAttention(8, 2, rotary=af.RotaryTime(min_period=1, max_period=9), backend=backend)
    x, context, stamps = torch.randn(3, 4, 2, 8), torch.randn(1, 5, 8), torch.randint(4, (3, 5))
    expected = layer(x, context.expand(3, -1, -1), context_times=stamps)
    assert_close(layer(x, context, context_times=stamps), expected, 1e-6)
