"""Unread means unread, the future never leaks, and size changes nothing: random cases against the oracle."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import axialformer as af
from tests.support import oracle
from tests.support.cases import (
    BACKENDS,
    DEVICE,
    KINDS,
    assert_close,
    cases,
    cast,
    differentiate,
    module_by_module,
    on_backend,
    precision,
    running,
)


def on_every_route(check):
    """Run ``check`` on each back end, on small and large cases."""

    @pytest.mark.parametrize("backend", [*BACKENDS, "hooked"])
    def test(backend):
        slow = backend == "triton" and DEVICE == "cpu"
        name = BACKENDS[0] if backend == "hooked" else backend
        dtype, tolerance = precision(name)

        def prepared(module):
            module = on_backend(module, name).to(DEVICE, dtype)
            return module_by_module(module) if backend == "hooked" else module

        @settings(max_examples=3 if slow else settings().max_examples // 2)
        @given(st.data(), st.booleans())
        def run_case(data, large):
            sizes = {"head_dim": 16, "longest": 3 if slow else 9, "large": large and not slow}
            with running(name):
                check(data.draw, sizes, prepared, partial(cast, dtype=dtype), tolerance)

        run_case()

    return test


@on_every_route
def test_a_nan_reaches_those_who_read_it_and_no_others(draw, sizes, prepared, moved, tolerance):
    kind = draw(st.sampled_from(KINDS[:3]))
    case = draw(cases(kind, **sizes))
    expected, weights = oracle.attention(case.module, **case.inputs)
    name = "context" if kind == "cross" else "x"
    spoiled = torch.rand(case.inputs[name].shape[:-1]) < 1.5 / max(1, weights.shape[4])
    inputs = {**case.inputs, name: case.inputs[name].masked_fill(spoiled[..., None], math.nan)}
    with torch.no_grad():
        actual = prepared(case.module)(**moved(inputs)).cpu()

    keys = spoiled if kind == "spatial" else (spoiled if spoiled.dim() == 3 else spoiled[..., None]).mT
    reached = ((weights > 0) & keys[:, :, None, None]).any(4).any(2)
    reached = reached if kind == "spatial" else reached.mT
    if kind != "cross":  # a NaN query shows, if it has anything to read
        reached |= spoiled & expected.any(3)
    assert actual[reached].isnan().all()
    assert_close(actual[~reached], expected[~reached], tolerance)


@on_every_route
def test_a_block_put_together_by_hand_never_reads_the_future(draw, sizes, prepared, moved, tolerance):
    case = draw(cases("cross", causal=True, **sizes))
    cross, (batch, time, _, dim) = case.module, case.inputs["x"].shape
    temporal = af.TemporalAttention(dim, 1, window=cross.window).double()
    block = af.AxialBlock(dim, temporal=temporal, cross=cross).double()
    cross.window = af.CAUSAL
    expected = oracle.forward(block, **case.inputs)
    cross.window = None

    now, inputs = draw(st.integers(0, time - 1)), dict(case.inputs)
    times = inputs.get("times", torch.arange(time)).expand(batch, time).double()
    exist = inputs.get("mask", torch.ones(1, 1, 1, dtype=torch.bool)).any(2)
    later = inputs["context_times"] > times.where(exist, -math.inf)[:, : now + 1].amax(1, keepdim=True)
    later = later.view(*later.shape, *[1] * (inputs["context"].dim() - 2))
    inputs["context"] = inputs["context"].masked_fill(later, math.nan)
    inputs["x"] = inputs["x"].index_fill(1, torch.arange(now + 1, time), math.nan)
    with torch.no_grad():
        assert_close(prepared(block)(**moved(inputs))[:, : now + 1], expected[:, : now + 1], tolerance)


@on_every_route
def test_large_inputs_mean_what_small_ones_do(draw, sizes, prepared, moved, tolerance):
    case = draw(cases(draw(st.sampled_from(KINDS)), **sizes))
    expected = differentiate(partial(oracle.forward, case.module), case.module, case.inputs)
    module = prepared(case.module)
    for name, value in differentiate(module, module, moved(case.inputs)).items():
        assert (value.cpu() - expected[name]).norm() <= tolerance * (1 + expected[name].norm()), name
