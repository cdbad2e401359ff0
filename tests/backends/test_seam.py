"""What every back end promises, checked on rows against an independent result."""

import itertools
import math
import sys
import threading
import types
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from axialformer import backends
from axialformer.dropout import Dropout, drop, new_seed
from axialformer.plan.patterns import GAP, Pattern
from tests.support.patterns import expected, sequences, sliding
from tests.support.xformers_stand_in import xformers_anywhere

BACKENDS = ("reference", "sdpa", "xformers", "cpu")
LAYOUTS = ("packed", "grid", "interleaved")
LENGTHS = (64, 65)  # of the keys, on both sides of where tiles begin
HEADS, HEAD_DIM = 2, 8


@pytest.fixture(params=BACKENDS)
def attend(request):
    """Takes and gives CPU tensors."""
    name = request.param
    device = "cuda" if torch.cuda.is_available() and name != "cpu" else "cpu"

    def moved(item):
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(moved, item))
        return item.to(device) if isinstance(item, torch.Tensor) else item

    with xformers_anywhere() if name == "xformers" else nullcontext():
        yield lambda *inputs: backends.attend(name, *map(moved, inputs)).cpu()


def case(queries, keys, present=1.0, layouts=("packed", "packed"), *, shared=False, window=None, bias=None):
    """A query, key, value and pattern for 2 x 3 sequences. ``bias`` is a shape."""
    asking, rows = sequences((2, 3, queries), present, layout=layouts[0])
    held, items = sequences((2, 3, keys), present, layout=layouts[1], shared=shared)
    first, end = (None, None) if window is None else sliding(2, queries, keys, window)
    if bias is not None:
        bias = torch.randn(bias).masked_fill(torch.rand(bias) < 0.2, -math.inf)
    key, value = torch.randn(items, HEADS, 2, HEAD_DIM).unbind(2)
    return torch.randn(rows, HEADS, HEAD_DIM), key, value, Pattern(asking, held, first, end, bias)


def used(rows, count):
    """Which rows stand somewhere in the table."""
    return torch.isin(torch.arange(count), rows.flatten())


def results(function, query, key, value, pattern, *rest):
    """The output, with 0 at gaps, and the gradients of query, key, value and bias."""
    leaves = [
        each.detach().requires_grad_() for each in (query, key, value, pattern.bias) if each is not None
    ]
    pattern = pattern._replace(bias=leaves[3]) if len(leaves) == 4 else pattern
    output = function(*leaves[:3], pattern, *rest)
    present = used(pattern.queries.rows, len(query))
    assert output.shape == query.shape
    assert output[~present].isfinite().all()
    output = output.where(present[:, None, None], 0)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output.detach(), *torch.autograd.grad(output, leaves, weights.to(output))]


def assert_close(actual, wanted, tolerance=2e-5):
    for one, other in zip(actual, wanted, strict=True):
        torch.testing.assert_close(one.double(), other.double(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("keys", LENGTHS)
@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS, repeat=2)), ids="-".join)
def test_outputs_and_gradients_are_right(attend, layouts, keys):
    for present, shared, window in itertools.product((1, 0.6), (False, True), (None, 9)):
        queries = (1, 5, 40)[torch.randint(3, ())]
        bias = [size if torch.rand(()) < 0.6 else 1 for size in (2, 3, HEADS, queries, keys)]
        bias = bias if torch.rand(()) < 0.4 else None
        inputs = case(queries, keys, present, layouts, shared=shared, window=window, bias=bias)
        wanted, present = results(expected, *inputs), used(inputs[3].queries.rows, len(inputs[0]))
        assert_close(results(attend, *inputs), wanted)
        with torch.inference_mode():
            assert_close([attend(*inputs)[present]], [wanted[0][present]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bias", [None, (1, 1, HEADS, 300, 200)])
def test_long_sequences_are_right(attend, layout, bias):
    inputs = case(300, 200, 0.7, (layout, layout), window=30, bias=bias)
    assert_close(results(attend, *inputs), results(expected, *inputs))


@pytest.mark.parametrize("keys", LENGTHS)
def test_one_set_of_keys_serves_every_clip(attend, keys):
    for window in (None, 9):
        query, key, value, pattern = case(7, keys, 1, ("interleaved", "grid"), window=window)
        held = sequences((1, 3, keys), layout="grid", shared=True)[0]
        pattern = pattern._replace(keys=held._replace(rows=held.rows.expand(2, -1, -1)))
        inputs = (query, key[:keys], value[:keys], pattern)
        assert_close(results(attend, *inputs), results(expected, *inputs))


@pytest.mark.parametrize("keys", LENGTHS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("junk", [math.nan, math.inf, 3e38])
def test_what_sits_at_a_gap_changes_nothing(attend, junk, layout, keys):
    for shared, bias in [(False, None), (True, None), (False, (2, 3, HEADS, 6, keys))]:
        query, key, value, pattern = case(6, keys, 0.3, (layout, layout), shared=shared, bias=bias)
        wanted = results(expected, query, key, value, pattern)
        asking, held = pattern.queries.rows, pattern.keys.rows
        for tensor, rows in [(query, asking), (key, held), (value, held)]:
            tensor[~used(rows, len(tensor))] = junk
        if bias:
            pattern.bias.masked_fill_((asking == GAP)[:, :, None, :, None], junk)
            pattern.bias.masked_fill_((held == GAP)[:, :, None, None], junk)
        assert_close(results(attend, query, key, value, pattern), wanted)


@pytest.mark.parametrize("keys", LENGTHS)
@pytest.mark.parametrize("layout", ["packed", "interleaved"])
@pytest.mark.parametrize("reason", ["window", "bias", "gap"])
@pytest.mark.parametrize("training", [False, True])
def test_a_nan_reaches_those_who_read_it_and_no_others(attend, training, reason, layout, keys):
    options = {"window": {"window": 20}, "bias": {"bias": (1, 3, HEADS, 40, keys)}, "gap": {"shared": True}}
    query, key, value, pattern = case(40, keys, 0.7, (layout, layout), **options[reason])
    present = used(pattern.queries.rows, len(query))
    wanted = expected(query, key, value, pattern)[present]
    for which, junk in [(0, math.nan), (1, math.nan), (0, math.inf), (1, -math.inf)]:
        marks = torch.zeros_like(value)
        marks[torch.randperm(len(key))[: 1 if reason == "gap" else 6], 0, 3] = 1
        reads = (expected(query, key, marks, pattern) > 0).any(2)[present]
        pair = [key, value]
        pair[which] = pair[which].masked_fill(marks > 0, junk)
        with torch.set_grad_enabled(training):
            output = attend(query, *pair, pattern)
        assert output[~present].isfinite().all()
        output = output[present]
        assert_close([output[~reads]], [wanted[~reads]])
        if math.isnan(junk):
            assert output[reads].isnan().any(1).all()
        elif which == 1:
            assert not output[reads].isfinite().all(1).any()


@pytest.mark.parametrize("keys", [1, 15, 16])
def test_a_nan_shows_when_nothing_is_restricted(attend, keys):
    for which in range(3):
        *tensors, pattern = case(4, keys, 1, ("grid", "grid"))
        tensors[which][0, 0] = math.nan
        output = attend(*tensors, pattern)
        assert output[0, 0].isnan().all()
        assert output[4:].isfinite().all()


@pytest.mark.parametrize("keys", [3, *LENGTHS])
def test_a_nan_in_the_bias_shows(attend, keys):
    query, key, value, pattern = case(4, keys, 1, ("grid", "grid"))
    bias = torch.zeros(1, 1, 1, 4, keys)
    bias[..., :2, 1], bias[..., 1, ::2] = math.nan, -math.inf
    output = attend(query, key, value, pattern._replace(bias=bias)).view(6, 4, -1)
    assert output[:, :2].isnan().all()
    assert output[:, 2:].isfinite().all()


@pytest.mark.parametrize("keys", LENGTHS)
@pytest.mark.parametrize("layout", ["packed", "grid"])
def test_nothing_to_read_gives_zero(attend, layout, keys):
    query, key, value, pattern = case(5, keys, 1, (layout, layout))
    nowhere, (gaps, rows) = torch.full((1, 1, 5), 2), sequences((2, 3, keys), 0, layout=layout)
    for inputs in [
        (query, key, value, pattern._replace(first=nowhere, end=nowhere)),
        (query, key, value, pattern._replace(bias=torch.full((1, 1, 1, 1, 1), -math.inf))),
        (query, key[:rows], value[:rows], pattern._replace(keys=gaps)),
        case(5, keys, 0, (layout, layout)),
        case(5, keys, 0, (layout, layout), window=4),
        case(5, 0, 1, (layout, layout)),
        case(0, keys, 1, (layout, layout)),
    ]:
        assert not any(each.any() for each in results(attend, *inputs))


@pytest.mark.parametrize("keys", LENGTHS)
@pytest.mark.parametrize("constant", [-1e9, torch.finfo(torch.float32).min, 1e9])
def test_a_constant_row_of_bias_changes_nothing(attend, constant, keys):
    *tensors, pattern = case(6, keys, 0.7, window=30)
    bias = torch.zeros(2, 3, 1, 6, keys)
    wanted = results(expected, *tensors, pattern._replace(bias=bias))
    bias[..., ::2, :] = constant
    bias.masked_fill_((pattern.keys.rows == GAP)[:, :, None, None], 0)
    assert_close(results(attend, *tensors, pattern._replace(bias=bias)), wanted)


@pytest.mark.parametrize("keys", LENGTHS)
def test_a_bias_gets_its_gradient_beside_frozen_inputs(attend, keys):
    *tensors, pattern = case(6, keys, bias=(1, 1, HEADS, 6, keys))
    pattern.bias.requires_grad_()
    actual, wanted = (
        torch.autograd.grad(function(*tensors, pattern).square().sum(), pattern.bias)
        for function in (attend, expected)
    )
    assert_close(actual, wanted)


@pytest.mark.parametrize("keys", LENGTHS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
def test_half_precision_is_close_and_a_large_bias_stays_finite(attend, dtype, tolerance, keys):
    *tensors, pattern = case(6, keys, 0.7, bias=(1, 1, 1, 6, keys))
    pattern.bias[..., 0, :], pattern.bias[..., 1, ::2] = 0, -1e9
    tensors = [each.to(dtype) for each in tensors]
    wanted = results(expected, *tensors, pattern)
    pattern.bias[..., 0, :] = -1e9
    actual = results(attend, *tensors, pattern)
    assert actual[0].dtype == dtype
    assert_close([attend(*tensors, pattern), *actual], [wanted[0], *wanted], tolerance)


@pytest.mark.parametrize("rate", [None, 1e-9])
def test_logits_past_the_range_of_float16_do_not_overflow(attend, rate):
    query, key, value, pattern = case(4, 5, 0.7)
    tensors = [(300 * query).half(), (300 * key).half(), value.half()]
    with torch.autocast("cpu", torch.float16):
        output = attend(*tensors, pattern, rate and Dropout(rate, new_seed(query.device)))
    assert_close([output], [expected(*tensors, pattern)], 5e-3)


def test_any_strides_are_taken(attend):
    *tensors, pattern = case(5, 7, 1, ("interleaved", "grid"))
    tensors = [each.permute(2, 1, 0).contiguous().permute(2, 1, 0) for each in tensors]
    assert_close(results(attend, *tensors, pattern), results(expected, *tensors, pattern))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_past_two_to_the_31_elements_are_read(attend, layout):
    (table, rows), stride = sequences((2, 2, 3), layout=layout), 2**28
    try:
        storage = torch.empty(rows * stride)  # only the pages that are written take memory
    except RuntimeError:
        pytest.skip("this system does not lend 12 GB of address space")
    matrix = storage.as_strided((rows, HEADS, 3, HEAD_DIM), (stride, 3 * HEAD_DIM, HEAD_DIM, 1))
    tensors = matrix.copy_(torch.randn(matrix.shape)).unbind(2)
    assert tensors[0][-1].storage_offset() > 2**31
    pattern = Pattern(table, table)
    assert_close(results(attend, *tensors, pattern), results(expected, *tensors, pattern))


def revealing(keys, windowed):
    """Inputs whose output is the weights, which are equal over half of the keys or over all of them."""
    (asking, rows), (held, _) = (sequences((1, 2, each), layout="grid") for each in (96, keys))
    first = (torch.arange(96) * keys // 192).view(1, 1, 96)
    value = torch.eye(keys, 128).repeat(2, 1)[:, None].repeat(1, HEADS, 1)
    pattern = Pattern(asking, held, first, first + keys // 2) if windowed else Pattern(asking, held)
    return torch.zeros(rows, HEADS, 128), torch.zeros_like(value), value.requires_grad_(), pattern


@pytest.mark.parametrize("keys", LENGTHS)
@pytest.mark.parametrize("windowed", [False, True])
def test_dropout_drops_weights_at_its_rate_and_backward_drops_the_same(attend, windowed, keys):
    inputs, width = revealing(keys, windowed), keys // 2 if windowed else keys

    def dropped(seed):
        torch.manual_seed(seed)
        return attend(*inputs, Dropout(0.25, new_seed(torch.device("cpu")))).view(2, 96, HEADS, 128)

    weights = dropped(1)
    with torch.no_grad():
        assert torch.equal(weights != 0, dropped(1) != 0)
    assert not torch.equal(weights, dropped(2))
    assert not torch.equal(weights[0], weights[1])
    kept = weights[weights != 0]
    assert_close([kept], [torch.full_like(kept, 1 / width / 0.75)])
    assert len(kept) / (2 * 96 * HEADS * width) == pytest.approx(0.75, abs=0.02)
    gradient = torch.randn_like(weights)
    weights.backward(gradient)
    wanted = torch.einsum("gqhk,gqhd->gkhd", weights[..., :keys], gradient)
    assert_close([inputs[2].grad], [wanted.flatten(0, 1)])


def test_dropout_and_a_thread_that_draws_leave_each_other_alone(attend):
    inputs, dropout = revealing(100, True), Dropout(0.3, torch.tensor(7))
    wanted, draws, stop = results(attend, *inputs, dropout), [], threading.Event()

    def draw():
        while not stop.wait(1e-4):
            draws.append(int(torch.randint(2**62, ())))

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(3):
            output, *_, gradient = results(attend, *inputs, dropout)
            kept = output.view(2, 96, HEADS, 128)[..., :100]
            weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            mixed = torch.einsum("gqhk,gqhd->gkhd", kept, weights.view(2, 96, HEADS, 128))
            assert_close([gradient], [mixed.flatten(0, 1)])
            assert torch.cuda.is_available() or torch.equal(output, wanted[0])
    finally:
        stop.set()
        thread.join()
    assert len(set(draws)) == len(draws)


def test_residual_dropout_is_unbiased():
    dropped = drop(torch.ones(1001, 999), Dropout(0.1, torch.tensor(0)))
    assert dropped.eq(0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean() == pytest.approx(1, abs=0.002)


def test_a_named_back_end_lists_every_reason_to_refuse():
    pytest.importorskip("xformers")
    x, (table, _) = torch.ones(3, 2, 3, dtype=torch.float64), sequences((1, 1, 3))
    with pytest.raises(RuntimeError, match=r"(?s)'xformers' cannot run.*CUDA.*float64.*multiple of 2, got 3"):
        backends.attend("xformers", x, x, x, Pattern(table, table))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (types.SimpleNamespace(ops=types.ModuleType("ops")), "has no memory_efficient_attention"),
        (None, "cannot be imported"),
    ],
)
def test_an_unusable_xformers_names_a_release_that_works(module, message):
    with (
        patch.dict(sys.modules, {"xformers": module}),
        pytest.raises(RuntimeError, match=f"{message}.*==0.0.35"),
    ):
        backends.attend("xformers", *case(2, 2))
