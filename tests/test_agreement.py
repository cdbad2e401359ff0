"""Every back end against the dense float64 oracle and against ``nn.MultiheadAttention``."""

import copy
from functools import partial

import pytest
import torch
from einops import rearrange, repeat
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import axialformer as af
from tests.support import oracle
from tests.support.cases import (
    BACKENDS,
    DEVICE,
    KINDS,
    ROTARY,
    assert_close,
    cases,
    cast,
    differentiate,
    module_by_module,
    on_backend,
    running,
)


def check_against_oracle(case, backend, dtype, tolerance, hooked=False):
    expected = differentiate(partial(oracle.forward, case.module), case.module, case.inputs)
    module, inputs = on_backend(case.module, backend).to(DEVICE, dtype), cast(case.inputs, dtype)
    module = module_by_module(module) if hooked else module
    with running(backend):
        actual = differentiate(module, module, inputs)
        with torch.inference_mode():
            inferred = module(**inputs)
    assert actual["output"].dtype == dtype
    assert_close(actual, expected, tolerance)
    assert_close(inferred, expected["output"], tolerance)
    assert not inferred.cpu()[expected["output"] == 0].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["reference", "sdpa"])
@given(data=st.data())
def test_outputs_and_gradients_in_float64(kind, backend, data):
    check_against_oracle(data.draw(cases(kind)), backend, torch.float64, 1e-9)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("backend", "hooked"), [("auto", False), ("auto", True), ("xformers", False)])
@given(data=st.data())
def test_outputs_and_gradients_in_float32(kind, backend, hooked, data):
    head_dim = 8 if backend == "xformers" else data.draw(st.sampled_from([8, 6, 16, 20, 34]))
    case = data.draw(cases(kind, head_dim=head_dim))
    check_against_oracle(case, backend, torch.float32, 2e-4, hooked)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(data=st.data())
def test_outputs_and_gradients_on_triton(kind, data):
    pytest.importorskip("triton")
    check_against_oracle(data.draw(cases(kind, head_dim=16, longest=3)), "triton", torch.float32, 2e-4)


@pytest.mark.parametrize("kind", ["temporal", "spatial", "cross"])
@given(data=st.data())
def test_attention_weights(kind, data):
    case = data.draw(cases(kind))
    weights = case.module.attention_weights(**case.inputs)
    assert_close(weights, oracle.attention(case.module, **case.inputs)[1])


@pytest.mark.parametrize("absent", [0, 0.6])
@pytest.mark.parametrize("window", [None, af.Window(20, 7)])
@pytest.mark.parametrize(("grid", "dim"), [((2, 230, 5), 32), ((1, 9, 130), 72), ((3, 20, 13), 16)], ids=str)
def test_inputs_of_several_tasks_tiles_and_blocks_of_keys(grid, dim, absent, window):
    timed = {"window": window, "context_window": window, "rotary": window and ROTARY}
    exact = af.AxialTransformer(dim, 2, 1, context_dim=8, **timed).double()
    batch, time, agents = grid
    inputs = {
        "x": torch.randn(*grid, dim, dtype=torch.float64),
        "mask": torch.rand(grid) >= absent,
        "context": torch.randn(batch, 110, 8, dtype=torch.float64),
        "context_times": torch.randint(time, (batch, 110)),
        "pair_bias": torch.randn(1, time, 1, agents, agents, dtype=torch.float64),
    }
    expected = differentiate(partial(oracle.forward, exact), exact, inputs)
    for model in (on_backend(exact, "auto"), module_by_module(exact), on_backend(exact, "sdpa")):
        model.to(DEVICE, torch.float32)
        for name, value in differentiate(model, model, cast(inputs, torch.float32)).items():
            assert (value.cpu() - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)], ids=str)
def test_half_precision(backend, autocast, dtype, tolerance):
    rotary = af.RotaryTime(min_period=1, max_period=30)
    exact = af.AxialTransformer(16, 1, 1, context_dim=4, window=af.Window(2, 1), rotary=rotary).double()
    inputs = {
        "x": torch.randn(1, 5, 3, 16, dtype=torch.float64),
        "mask": torch.rand(1, 5, 3) < 0.8,
        "times": 1.7e9 + torch.arange(5, dtype=torch.float64),
        "context": torch.randn(1, 3, 4, dtype=torch.float64),
        "context_times": 1.7e9 + torch.tensor([[4.0, 2, 3]], dtype=torch.float64),
        "pair_bias": torch.randn(1, 1, 1, 3, 3, dtype=torch.float64),
    }
    expected = differentiate(partial(oracle.forward, exact), exact, inputs)
    stored = torch.float32 if autocast else dtype
    model = on_backend(exact, backend).to(DEVICE, stored)
    function = torch.autocast(DEVICE, dtype, enabled=autocast)(model.forward)
    with running(backend):
        actual = differentiate(function, model, cast(inputs, stored))
    assert actual["output"].dtype == stored
    for name, value in expected.items():
        assert (actual[name].cpu() - value).norm() <= tolerance * value.norm(), name


@pytest.mark.parametrize("kind", ["temporal", "spatial", "cross", "cross per agent"])
@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=4)
@given(shape=st.tuples(*[st.integers(1, 3)] * 3), bias=st.booleans(), context_dim=st.sampled_from([32, 5]))
def test_from_torch_matches_multihead_attention(kind, backend, shape, bias, context_dim):
    batch, time, agents = shape
    width = context_dim if "cross" in kind else 32
    stock = nn.MultiheadAttention(32, 2, bias=bias, kdim=width, vdim=width, batch_first=True, device=DEVICE)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.2)
    x = torch.randn(*shape, 32, device=DEVICE)
    fold = "(b t) a" if kind == "spatial" else "(b a) t"
    keys = torch.randn(batch, 4, agents, width, device=DEVICE) if "cross" in kind else x
    readable = torch.rand(keys.shape[:3], device=DEVICE) < 0.6
    readable[:, 0] = readable[:, :, 0] = True
    if kind == "cross":
        arguments = {"context": keys[:, :, 0], "context_mask": torch.arange(4, device=DEVICE)[None] != 2}
        keys = repeat(arguments["context"], "b t d -> b t a d", a=agents)
        readable = repeat(arguments["context_mask"], "1 t -> b t a", b=batch, a=agents)
    else:
        arguments = {"context": keys, "context_mask": readable} if "cross" in kind else {"key_mask": readable}
    query, keys = (rearrange(each, f"b t a d -> {fold} d") for each in (x, keys))
    expected, _ = stock(query, keys, keys, key_padding_mask=~rearrange(readable, f"b t a -> {fold}"))

    layer_class = {"temporal": af.TemporalAttention, "spatial": af.SpatialAttention}.get(
        kind, af.CrossAttention
    )
    with running(backend):
        actual = layer_class.from_torch(stock, backend=backend)(x, **arguments)
    assert_close(actual, rearrange(expected, f"{fold} d -> b t a d", b=batch, t=time), 1e-4)


def test_from_torch_copies_settings_and_shares_no_memory():
    stock = nn.MultiheadAttention(8, 2, dropout=0.25, dtype=torch.float64).eval()
    before = copy.deepcopy(stock.state_dict())
    layer = af.TemporalAttention.from_torch(stock, window=af.CAUSAL)
    assert (layer.dropout, layer.training, layer.window) == (0.25, False, af.CAUSAL)
    assert layer.out_proj.weight.dtype == torch.float64
    for parameter in layer.parameters():
        parameter.data.fill_(7)
    assert_close(stock.state_dict(), before, 0)


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_block_matches_torch_decoder_layer(norm_first):
    stock = nn.TransformerDecoderLayer(8, 2, 16, dropout=0, batch_first=True, norm_first=norm_first).double()
    block = af.AxialBlock(
        8,
        temporal=af.TemporalAttention.from_torch(stock.self_attn),
        cross=af.CrossAttention.from_torch(stock.multihead_attn),
        feed_forward=nn.Sequential(stock.linear1, nn.ReLU(), stock.linear2),
        norm_first=norm_first,
    ).double()
    x, context = torch.randn(2, 5, 8, dtype=torch.float64), torch.randn(2, 3, 8, dtype=torch.float64)
    assert_close(block(x[:, :, None], context)[:, :, 0], stock(x, context))
