"""The route of CUDA tensors, taken for real on a GPU and pretended without one."""

import math
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import axialformer as af
from axialformer.backends.stock import ragged, tiling
from tests.support import oracle
from tests.support.cases import (
    DEVICE,
    KINDS,
    ROTARY,
    assert_close,
    cases,
    cast,
    differentiate,
    on_backend,
    running,
)
from tests.support.pretended_gpu import pretended_gpu


def on_gpu(module, inputs):
    return nullcontext() if DEVICE == "cuda" else pretended_gpu(module, inputs)


def results(module, inputs, dtype, backend="auto"):
    """The output and gradients, and the output again with nothing recorded."""
    module, inputs = on_backend(module, backend).to(DEVICE, dtype), cast(inputs, dtype)
    with running(backend), on_gpu(module, inputs):
        found = differentiate(module, module, inputs)
        with torch.no_grad():
            found["inference"] = module(**inputs)
    return {name: value.double().cpu() for name, value in found.items()}


def assert_right(module, inputs, dtype, tolerance, backend="auto"):
    module, inputs = module.double(), cast(inputs, torch.float64, "cpu")
    expected = differentiate(partial(oracle.forward, module), module, inputs)
    actual = results(module, inputs, dtype, backend)
    for name, value in (expected | {"inference": expected["output"]}).items():
        assert (actual[name] - value).norm() <= tolerance * (1 + value.norm()), name
    assert not actual["inference"][expected["output"] == 0].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float16, 0.03)], ids=str)
@given(data=st.data())
def test_any_case_matches_the_oracle(kind, dtype, tolerance, data):
    case = data.draw(cases(kind, head_dim=8))
    with patch.object(tiling, "_SHORT_ON_A_GPU", data.draw(st.sampled_from([512, 2]))):
        assert_right(case.module, case.inputs, dtype, tolerance)


@pytest.mark.parametrize("kind", ["temporal", "cross"])
@settings(max_examples=6)
@given(data=st.data())
def test_tiles_are_planned_from_the_hosts_clocks(kind, data):
    case = data.draw(cases(kind, large=True))
    with patch.multiple(tiling, _SHORT_ON_A_GPU=8, _TILE_OVERHEAD=1):
        assert_right(case.module, case.inputs, torch.float64, 1e-9)


def test_the_readmes_model_on_triton():
    pytest.importorskip("triton")
    model = af.AxialTransformer(16, 1, 1, context_dim=6, window=af.Window(1, 1), rotary=ROTARY)
    inputs = {"x": torch.randn(2, 4, 2, 16), "mask": torch.rand(2, 4, 2) < 0.8, "times": torch.arange(4) / 2}
    inputs |= {"context": torch.randn(2, 3, 6), "context_times": 2 * torch.rand(2, 3)}
    assert_right(model, inputs, torch.float32, 1e-4, "triton")


def masked(dim=16):
    mask = torch.rand(2, 7, 3) < 0.7
    mask[0, 2] = mask[1, :, 1] = False
    return {"x": torch.randn(2, 7, 3, dim).masked_fill(~mask[..., None], math.nan), "mask": mask}


@pytest.mark.parametrize(
    ("options", "dtype", "kernels", "expected"),
    [
        ({}, torch.float16, None, 3),
        ({"window": af.CAUSAL, "context_window": af.Window()}, torch.float16, None, 3),
        ({"window": af.Window(2, 0), "context_window": af.Window()}, torch.float16, None, 2),
        ({}, torch.float32, None, 0),
        ({}, torch.float16, SDPBackend.MATH, 0),
    ],
    ids=["plain", "causal", "window", "float32", "flash turned off"],
)
def test_ragged_rows_need_no_padding_where_flash_takes_them(options, dtype, kernels, expected):
    model = af.AxialTransformer(16, 2, 1, context_dim=6, **options)
    readable = torch.tensor([[True, False, True, True], [False] * 4])
    inputs = masked() | {"context": torch.randn(2, 4, 6), "context_mask": readable}
    with (
        patch.object(ragged, "attend", wraps=ragged.attend) as kernel,
        sdpa_kernel(kernels) if kernels else nullcontext(),
    ):
        assert_right(model, inputs, dtype, 0.03)
    assert kernel.call_count == 2 * expected


@pytest.mark.parametrize(("times", "causal"), [(None, True), ([0, 1, 3, 4], True), ([0, 1, 1, 4], False)])
def test_is_causal_is_used_where_it_says_the_same(times, causal):
    inputs = {"x": torch.randn(2, 4, 3, 16)} | ({} if times is None else {"times": torch.tensor(times)})
    layer = af.TemporalAttention(16, 2, window=af.CAUSAL)
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as kernel:
        assert_right(layer, inputs, torch.float32, 1e-4)
    assert {(call.args[3] is None, call.args[5]) for call in kernel.call_args_list} == {(causal, causal)}
    assert_right(layer, inputs, torch.float32, 1e-4, "xformers")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("window", [af.CAUSAL, af.Window(1, 0)], ids=str)
@pytest.mark.parametrize("absent", [False, True])
def test_nan_reaches_only_its_readers(absent, window, dtype):
    layer, inputs = (
        af.TemporalAttention(16, 2, window=window),
        masked() if absent else {"x": torch.randn(2, 7, 3, 16)},
    )
    inputs["x"][0, 3:, 0] = 1
    inputs.get("mask", torch.empty(2, 7, 3))[0, 3:, 0] = True
    clean = results(layer, inputs, dtype)
    inputs["x"][0, 4, 0] = math.nan
    dirty, readers = results(layer, inputs, dtype), torch.zeros(2, 7, 3, dtype=torch.bool)
    readers[0, 4 : 7 if window == af.CAUSAL else 6, 0] = True
    for name in "output", "inference":
        assert dirty[name][readers].isnan().all()
        assert_close(dirty[name][~readers], clean[name][~readers], 0)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("times", [0.0, 2.0, 1.0], "earlier than a frame before it"),
        ("times", [1.7e9, 1.7e9, 1.7e9], "float32 is too coarse"),
        ("context_times", [[0.0, math.nan]], "context_times is nan at index 1"),
    ],
)
def test_clocks_are_refused_as_on_a_cpu(name, values, words):
    model = af.AxialTransformer(8, 1, 1, context_dim=8, window=af.Window(2, 2), rotary=ROTARY)
    inputs = {"x": torch.randn(1, 3, 2, 8), "times": torch.arange(3.0)}
    inputs |= {"context": torch.randn(1, 2, 8), "context_times": torch.ones(1, 2), name: torch.tensor(values)}
    with pytest.raises(ValueError, match=words):
        results(model, inputs, torch.float32)


def test_times_get_their_gradient():
    layer, x = (
        af.TemporalAttention(8, 1, window=af.Window(2, 2), rotary=ROTARY).double(),
        torch.randn(1, 4, 2, 8),
    )
    inputs = {"x": x.double(), "times": torch.arange(4.0).double().requires_grad_()}
    expected = torch.autograd.grad(layer(**inputs).square().sum(), inputs["times"])
    layer, inputs = layer.to(DEVICE), cast(inputs, torch.float64)
    with on_gpu(layer, inputs):
        actual = torch.autograd.grad(layer(**inputs).square().sum(), inputs["times"])
    assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_checkpointed_blocks_share_their_patterns(dtype):
    options = {"window": af.Window(2, 1), "rotary": ROTARY}
    model = af.AxialTransformer(16, 2, 2, checkpoint=True, **options)
    assert_right(model, masked() | {"times": torch.arange(7.0)}, dtype, 0.03)
