"""How stock kernels are called: copies, memory, launches, and tracing."""

import gc
import math
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

from axialformer.backends import reference, sdpa, xformers
from axialformer.backends.stock import whole
from axialformer.dropout import Dropout
from axialformer.plan.patterns import GAP, Notes, Pattern, Sequences
from tests.backends.test_seam import HEAD_DIM, HEADS, LAYOUTS, assert_close, case, results
from tests.support.patterns import expected, sequences
from tests.support.watching import Watch, saved_bytes
from tests.support.xformers_stand_in import xformers_anywhere


def spying():
    return patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)


def self_attention(shape, present=1.0, layout="packed", heads=HEADS):
    table, rows = sequences(shape, present, layout=layout)
    return *torch.randn(rows, heads, 3, HEAD_DIM).unbind(2), Pattern(table, table)


def recent(length, width):
    end = torch.arange(1, length + 1).view(1, 1, -1)
    return {"first": (end - width).clamp(min=0), "end": end}


def peak_bytes(function):
    with profile(profile_memory=True) as profiler:
        function()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return int(torch.tensor([each.nbytes() for each in events]).cumsum(0).max())


@pytest.mark.parametrize("layout", ["grid", "interleaved"])
@pytest.mark.parametrize("crosses", [False, True])
def test_a_grid_reaches_the_kernel_and_returns_with_no_copy(layout, crosses):
    query, key, value, pattern = self_attention((2, 3, 70), layout=layout)
    if crosses:
        _, key, value, other = case(1, 5, 1, ("grid", "grid"), shared=True)
        pattern = pattern._replace(keys=other.keys)
    with Watch() as watched:
        sdpa.attend(query, key, value, pattern, None)
    assert {name for name, size in watched.sizes if size > 70} == {
        "_scaled_dot_product_flash_attention_for_cpu"
    }


@pytest.mark.parametrize("windowed", [False, True])
def test_absent_tokens_are_skipped(windowed):
    present = torch.zeros(2, 3, 60, dtype=torch.bool)
    present[0, 1, 5::5], present[1, 2, 40:47] = True, True
    table = Sequences(torch.full(present.shape, GAP).masked_scatter(present, torch.arange(18)), gaps=True)
    inputs = (
        *torch.randn(3, 18, HEADS, HEAD_DIM),
        Pattern(table, table, **recent(60, 7) if windowed else {}),
    )
    with spying() as kernel:
        assert_close(results(sdpa.attend, *inputs, None), results(expected, *inputs))
    assert [each.shape for each in kernel.call_args.args[:3]] == [(2, HEADS, 11, HEAD_DIM)] * 3


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("present", [1, 0.7])
def test_launches_are_split_at_the_limit(layout, present):
    inputs = self_attention((4, 5, 6), present, layout)
    with patch.multiple(whole, LAUNCH_LIMIT=3, has_launch_limit=lambda query: True), spying() as kernel:
        assert_close(results(sdpa.attend, *inputs, None), results(expected, *inputs))
    assert max(max(call.args[0].shape[:2]) for call in kernel.call_args_list) == 3


@pytest.mark.parametrize("learned", [False, True])
def test_a_bias_is_tiled_with_no_window(learned):
    *tensors, pattern = self_attention((2, 3, 700), 0.8)
    pattern = pattern._replace(bias=torch.randn(1, 1, 1, 700, 700 if learned else 1))
    with spying() as kernel:
        assert_close(results(sdpa.attend, *tensors, pattern, None), results(expected, *tensors, pattern))
    assert kernel.call_count > 2


@pytest.mark.parametrize("layout", ["grid", "interleaved"])
def test_clips_whose_windows_drift_apart_read_only_their_own(layout):
    *tensors, pattern = self_attention((2, 8, 1000), layout=layout)
    first = torch.stack([torch.arange(1000) // 20, 900 + torch.arange(1000) // 20])[:, None]
    pattern = pattern._replace(first=first, end=first + 5)
    with spying() as kernel:
        output = sdpa.attend(*tensors, pattern, None)
    assert max(call.args[1].shape[2] for call in kernel.call_args_list) < 100
    some = Pattern(Sequences(pattern.queries.rows[:, :1]), Sequences(pattern.keys.rows[:, :1]), *pattern[2:])
    rows = some.queries.rows.flatten()
    assert_close([output[rows]], [expected(*tensors, some)[rows]])


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        (sdpa, "dropout"),
        *((each, kind) for each in (sdpa, xformers) for kind in ("causal", "window", "bias")),
    ],
)
def test_memory_is_linear_in_time(backend, kind):
    if backend is xformers and torch.cuda.is_available():
        pytest.skip("this measures a CPU's memory")

    def measured(length):
        *tensors, pattern = self_attention((1, 1, length), heads=1)
        options = {
            "bias": {"bias": torch.randn(1, 1, 1, 1, length, requires_grad=True)},
            "causal": recent(length, length),
            "window": recent(length, 9),
        }
        pattern = pattern._replace(**options.get(kind, {}))
        dropout = Dropout(0.1, torch.tensor(0)) if kind in ("dropout", "window") else None
        tensors = [each.requires_grad_() for each in tensors]
        outputs = []
        saved = saved_bytes(lambda: outputs.append(backend.attend(*tensors, pattern, dropout)))
        return saved, peak_bytes(outputs[0].sum().backward)

    with xformers_anywhere():
        short, long = measured(2000), measured(4000)
    assert long[0] <= 2.1 * short[0]
    assert long[1] <= 2.5 * short[1]


def test_one_large_bias_is_not_copied_for_each_sequence():
    *tensors, pattern = self_attention((2, 24, 2000), 0.9, heads=1)
    pattern = pattern._replace(bias=torch.randn(1, 1, 1, 2000, 2000))
    with torch.no_grad():
        assert peak_bytes(lambda: sdpa.attend(*tensors, pattern, None)) < 250e6


def test_what_a_pattern_keeps_goes_with_it():
    *tensors, pattern = self_attention((2, 3, 5), 0.7)
    pattern = pattern._replace(bias=torch.randn(1, 1, 1, 5, 5), notes=Notes(memo={}))
    bias = weakref.ref(pattern.bias)
    gc.disable()
    try:
        sdpa.attend(*tensors, pattern, None)
        assert pattern.notes.memo
        del pattern
        assert bias() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("keys", [64, 65])
def test_dropout_on_a_cpu_comes_from_its_seed_alone(keys):
    inputs, before = case(40, keys, 0.7), torch.get_rng_state()
    first, again = (results(sdpa.attend, *inputs, Dropout(0.3, torch.tensor(1))) for _ in range(2))
    assert_close(first, again, 0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_by_position(layout):
    query, key, value, pattern = case(5, 7, 0.6, (layout, layout), window=3, bias=(1, 3, HEADS, 5, 7))
    asking, held = pattern.queries.rows, pattern.keys.rows
    weights = reference.weights(query, key, pattern)
    assert weights.shape == (2, 3, HEADS, 5, 7)
    assert not weights.transpose(2, 3)[asking == GAP].any()
    assert not weights.movedim(4, 2)[held == GAP].any()
    mixed = torch.einsum("bghqk,bgkhd->bgqhd", weights, value[held])
    assert_close([mixed[asking != GAP]], [expected(query, key, value, pattern)[asking[asking != GAP]]])


@pytest.mark.parametrize("layout", ["packed", "interleaved"])
def test_the_reference_takes_vmap_and_second_derivatives(layout):
    *tensors, pattern = case(3, 4, 0.7, (layout, layout), window=3, bias=(1, 1, 1, 3, 4))

    def loss(query, key, value, bias, end):
        return reference.attend(query, key, value, pattern._replace(bias=bias, end=end), None).square().sum()

    inputs = [each.double() for each in (*tensors, pattern.bias)]
    others = [*(2 * each for each in inputs), pattern.first]
    gradient = torch.func.grad(loss, (0, 1, 2, 3))
    together = torch.vmap(gradient)(*map(torch.stack, zip([*inputs, pattern.end], others, strict=True)))
    assert_close([each[0] for each in together], gradient(*inputs, pattern.end))
    assert_close([each[1] for each in together], gradient(*others))
    leaves = [each.requires_grad_() for each in inputs]
    assert torch.autograd.gradgradcheck(lambda *each: loss(*each, pattern.end), leaves, fast_mode=True)


@pytest.mark.parametrize("backend", [reference, sdpa])
@pytest.mark.parametrize("keys", [64, 65])
def test_the_meta_device_gives_shapes(backend, keys):
    *tensors, pattern = case(5, keys, 0.7, window=3, bias=(1, 1, 1, 5, keys))
    tables = (each._replace(rows=each.rows.to("meta")) for each in pattern[:2])
    pattern = Pattern(*tables, *(each.to("meta") for each in pattern[2:5]))
    tensors = [each.to("meta").requires_grad_() for each in tensors]
    output = backend.attend(*tensors, pattern, Dropout(0.1, torch.tensor(0, device="meta")))
    assert torch.autograd.grad(output.sum(), tensors)[0].shape == output.shape == tensors[0].shape


def packed(x, mask):
    """The present rows of a ``(batch, group, length, heads, 3, head_dim)`` grid, and their table."""
    flat = mask.flatten()
    table = (flat.cumsum(0) - 1).where(flat, GAP).view(mask.shape)
    return x.flatten(0, 2).index_select(0, flat.nonzero()[:, 0]).unbind(2), Sequences(table, gaps=True)


@pytest.mark.parametrize(("backend", "restricted"), [(sdpa, False), (sdpa, True), (reference, True)])
def test_one_compiled_graph_takes_any_number_of_rows(backend, restricted):
    def run(x, mask, first, end, bias):
        tensors, table = packed(x, mask)
        pattern = Pattern(table, table, first, end, bias) if restricted else Pattern(table, table)
        return backend.attend(*tensors, pattern, None)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (*shape, present) in enumerate([(4, 5, 6, 0.6), (2, 7, 70, 0.5), (3, 2, 9, 0)]):
        x = torch.randn(*shape, HEADS, 3, HEAD_DIM, requires_grad=True)
        bias = torch.randn(1, 1, 1, shape[2], shape[2], requires_grad=True)
        inputs = (
            x,
            torch.rand(shape) < present,
            *(each.clone() for each in recent(shape[2], 3).values()),
            bias,
        )
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = compiled(*inputs)
        actual, wanted = (
            [output, *torch.autograd.grad(output.square().sum(), (x, bias)[: 1 + restricted])]
            for output in (actual, run(*inputs))
        )
        assert_close(actual, wanted)


def test_compiled_dropout_on_a_cpu_comes_from_its_seed():
    torch.compiler.reset()
    compiled = torch.compile(sdpa.attend, fullgraph=True, backend="aot_eager")
    inputs = (*case(5, 6, 1, ("interleaved", "grid"), window=3), Dropout(0.3, torch.tensor(1)))
    assert_close(results(compiled, *inputs), results(sdpa.attend, *inputs))


class OnGrid(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, x, mask, bias):
        batch, length, groups = mask.shape
        rows = torch.arange(batch * length * groups).view(mask.shape).mT
        table = Sequences(rows, grid=(batch, groups, length), interleaved=True).without(mask.mT)
        return self.backend.attend(*x.flatten(0, 2).unbind(2), Pattern(table, table, bias=bias), None)


def on_grid(batch, length, groups):
    bias = torch.full((batch, 1, 1, length, length), -math.inf).triu(1)
    x = torch.randn(batch, length, groups, HEADS, 3, HEAD_DIM)
    return x, torch.rand(batch, length, groups) < 0.7, bias


@pytest.mark.parametrize("backend", [reference, sdpa])
def test_an_exported_graph_takes_any_size_and_shows_nan(backend):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    module, (batch, length, groups) = OnGrid(backend).eval(), torch.export.dims("batch", "length", "groups")
    grid = {0: batch, 1: length, 2: groups}
    shapes = (grid, grid, {0: batch, 3: length, 4: length})
    program = torch.export.export(module, on_grid(2, 5, 3), dynamic_shapes=shapes)
    model = torch.onnx.export(program, verbose=False, optimize=False).model_proto
    session = runtime.InferenceSession(model.SerializeToString())
    x, mask, bias = on_grid(3, 70, 4)
    x[~mask], x[0, 60], bias[1], bias[2, ..., 9, :] = math.nan, math.nan, math.nan, -math.inf
    bias[2, ..., 30, :20] = math.nan
    wanted = module(x, mask, bias).view(3, 70, 4, -1)
    assert wanted[1][mask[1]].isnan().all()
    assert wanted[0, :60].isfinite().all()
    [from_onnx] = session.run(None, {"x": x.numpy(), "mask": mask.numpy(), "bias": bias.numpy()})
    for actual in (program.module()(x, mask, bias), torch.from_numpy(from_onnx)):
        torch.testing.assert_close(actual.view(wanted.shape), wanted, equal_nan=True)
