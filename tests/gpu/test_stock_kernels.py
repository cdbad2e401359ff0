"""Inputs on which torch's CUDA kernels go wrong. A CPU checks what they would be handed."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import axialformer as af
from axialformer.backends import sdpa
from tests.support.cases import DEVICE, cast, differentiate, on_backend
from tests.support.seam import needs_gpu


def handed(run):
    """The arguments of each call of the kernel, and whether cuDNN could have taken it."""
    calls, kernel = [], F.scaled_dot_product_attention

    def spy(*arguments):
        calls.append((*arguments[:4], torch.backends.cuda.cudnn_sdp_enabled()))
        return kernel(*arguments)

    with patch.object(F, "scaled_dot_product_attention", spy):
        run()
    assert calls
    return calls


def assert_near_float64(layer, inputs):
    def results(module, dtype):
        module = module.to(DEVICE, dtype)
        return differentiate(module, module, cast(inputs, dtype))

    actual = results(on_backend(layer, "sdpa"), torch.bfloat16)
    expected = results(on_backend(layer, "reference"), torch.float64)
    for name in ("output", *inputs.keys() & {"x", "context"}):
        assert (actual[name] - expected[name]).norm() < 0.05 * expected[name].norm(), name


def test_a_bias_alone_needing_a_gradient_makes_the_kernel_save_for_backward():
    """pytorch 148476"""
    layer = af.SpatialAttention(32, 2, backend="sdpa").to(DEVICE).requires_grad_(False)
    x, bias = torch.randn(2, 3, 9, 32, device=DEVICE), torch.randn(2, 3, 2, 9, 9, device=DEVICE)
    bias.requires_grad_()
    assert all(query.requires_grad for query, *_ in handed(lambda: layer(x, pair_bias=bias)))
    actual, expected = (
        torch.autograd.grad(each(x, pair_bias=bias).square().sum(), bias)
        for each in (layer, on_backend(layer, "reference"))
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("frames", [65, 129])
def test_one_head_on_a_shared_context_has_no_stride_of_zero(batch, frames):
    """pytorch 191937"""
    torch.manual_seed(0)
    layer = af.CrossAttention(64, 1, backend="sdpa")
    inputs = {
        "x": torch.randn(batch, frames, 3, 64),
        "context": torch.randn(batch, 33, 64),
        "context_mask": torch.rand(batch, 33, 3) < 0.6,
    }
    for _, key, value, *_ in handed(lambda: layer.to(DEVICE)(**cast(inputs, torch.float32))):
        assert 0 not in (key.stride(1), value.stride(1))
    assert_near_float64(layer, inputs)


@pytest.mark.parametrize("keys", [64, 192])
def test_a_row_of_very_low_logits_under_a_mask(keys):
    """pytorch 196678"""
    query, key, value = torch.randn(3, 1, 2, keys, 64, device=DEVICE, dtype=torch.bfloat16)
    key, query[:, :, 0] = key.abs(), -30
    mask = torch.zeros(1, 1, 1, keys).masked_fill(torch.arange(keys) % 5 == 0, -torch.inf).to(query)
    sdpa._kernel(query.requires_grad_(), key, value, mask, 0.0).sum().backward()
    assert query.grad.isfinite().all()


@pytest.mark.parametrize("chosen", [None, SDPBackend.MATH])
def test_cudnn_is_left_out_and_the_callers_choice_is_kept(chosen):
    x = torch.randn(1, 2, 5, 8, device=DEVICE)
    with sdpa_kernel([chosen, SDPBackend.CUDNN_ATTENTION]) if chosen else nullcontext():
        [(*_, by_cudnn)] = handed(lambda: sdpa._without_cudnn(x, x, x, None, 0.0))
        assert torch.backends.cuda.cudnn_sdp_enabled()
        assert torch.backends.cuda.flash_sdp_enabled() == (chosen is None)
    assert not by_cudnn


def test_leaving_cudnn_out_compiles_as_one_graph():
    x = torch.randn(1, 2, 5, 8, device=DEVICE)
    compiled = torch.compile(sdpa._without_cudnn, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, x, x, None, 0.0), F.scaled_dot_product_attention(x, x, x))


@pytest.mark.parametrize("strict", [False, True])
def test_leaving_cudnn_out_exports(strict):
    class Kernel(torch.nn.Module):
        def forward(self, x):
            return sdpa._without_cudnn(x, x, x, None, 0.0)

    x = torch.randn(1, 2, 5, 8, device=DEVICE)
    torch.testing.assert_close(torch.export.export(Kernel(), (x,), strict=strict).module()(x), Kernel()(x))


@needs_gpu
def test_a_stream_never_runs_cudnn():
    layer = af.TemporalAttention(128, 2, window=af.CAUSAL, backend="sdpa").to(DEVICE, torch.bfloat16).eval()
    x, state = torch.randn(2, 1, 5, 128).to(DEVICE, torch.bfloat16), None
    with torch.no_grad(), torch.profiler.profile() as profile:
        for _ in range(20):
            _, state = layer.step(x, state)
    names = {event.name for event in profile.events() if "scaled_dot_product" in event.name}
    assert names
    assert not any("cudnn" in name for name in names)
