"""The Triton back end at the seam: on a GPU if there is one, and under the interpreter if not."""

import itertools
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from axialformer.backends.triton import attend, refusals
from axialformer.dropout import Dropout, new_seed
from axialformer.encodings import rotate
from axialformer.plan.patterns import GAP, Pattern, Sequences
from tests.support import patterns
from tests.support.patterns import sliding
from tests.support.seam import (
    DEVICE,
    TOLERANCE,
    band,
    between,
    check,
    differentiate,
    dropout,
    expected_with,
    flags,
    fused,
    keeping,
    kept_weights,
    needs_gpu,
    problem,
    randn,
)

pytest.importorskip("triton")

from axialformer.backends.triton import launch, ops, replay
from axialformer.backends.triton.tiles import choose_splits, choose_tiles

needs_interpreter = pytest.mark.skipif(DEVICE != "cpu", reason="watches the interpreter")


@pytest.fixture(autouse=True)
def _first_launches():
    replay.FORMS.clear()  # a replay would pass by the tests that watch `launch.run`


def dropping(rate, seed):
    return partial(attend, dropout=dropout(rate, seed))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def is_held(matrix, sequences):
    return torch.isin(torch.arange(len(matrix), device=DEVICE), sequences.rows)


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    batch, groups, heads = draw(st.permutations([1, 1, 2]))
    queries, keys = (draw(st.sampled_from([23, 1, 2, 16, 17, 33, 43, 65])) for _ in range(2))
    window, bias = (None, None), None
    if draw(st.booleans()):
        window = sliding(draw(st.sampled_from([batch, 1])), queries, keys, draw(st.sampled_from([40, 4])))
    if draw(st.booleans()):
        shape = [draw(st.sampled_from([size, 1])) for size in (batch, groups, heads, queries, keys)]
        bias = randn(*shape, dtype=draw(st.sampled_from([*TOLERANCE, torch.float64])))
        bias = bias.masked_fill(flags(*shape, share=0.1), -math.inf)
    return problem(
        queries,
        keys,
        batch=batch,
        groups=groups,
        heads=heads,
        head_dim=draw(st.sampled_from([16, 32, 64, 128]) | st.integers(16, 128)),
        dtype=draw(st.sampled_from(list(TOLERANCE))),
        present=[draw(st.sampled_from([1, 0.8, 0.2])) for _ in range(2)],
        layout=draw(st.sampled_from(["packed", "grid", "interleaved"])),
        shared=draw(st.booleans()),
        window=window,
        bias=bias,
    )


@settings(max_examples=settings.default.max_examples // 2)
@given(problems())
def test_any_problem_matches_the_reference(problem):
    check(*problem)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_masks_and_windows_over_several_tiles(dtype):
    check(*problem(131, 131, dtype=dtype, present=(0.7, 0.7), window=band(131, past=40, future=3)))


@pytest.mark.parametrize("head_dim", [17, 24, 48, 100, 128])
def test_head_sizes(head_dim):
    check(*problem(19, 35, heads=2, head_dim=head_dim, dtype=torch.float16))


def test_one_query_reads_part_of_a_long_cache():
    tensors, pattern = problem(1, 700, dtype=torch.float16)
    check(tensors, pattern._replace(keys=Sequences(pattern.keys.rows[..., 101:690])))


@pytest.mark.parametrize("shared", [False, True])
def test_many_queries_on_few_keys_split_the_key_gradient(shared):
    window = sliding(1, 520, 9, 5) if shared else (None, None)
    inputs = problem(
        520, 9, groups=1 + shared, dtype=torch.float16, present=(1, 0.7), shared=shared, window=window
    )
    with mock.patch.object(launch, "run", wraps=launch.run) as run:
        check(*inputs)
    assert run.call_args_list[2].args[1] == (1 + shared, 4)


def test_shared_rows_may_stand_anywhere_and_any_number_of_times():
    (query, _, _), pattern = problem(2, 20, batch=2, heads=2)
    rows = torch.tensor([0, 0, 0, 0, 0, GAP, 1, 3], device=DEVICE)[torch.randint(8, (2, 1, 20))]
    assert (rows == 0).sum() > launch.PARTS.value
    check([query, *randn(2, 5, 2, 16)], pattern._replace(keys=Sequences(rows, gaps=True, shared=True)))


@pytest.mark.parametrize("shared", [False, True])
def test_rows_that_no_sequence_holds_change_nothing_and_get_zero(shared):
    tensors, pattern = problem(6, 7, groups=2, present=(0.6, 0.5), layout="grid", shared=shared)
    pattern = keeping(pattern, keys=between(7, 1, 7))._replace(bias=randn(1, 2, 1, 6, 7))
    output_grad = torch.randn_like(tensors[0])
    clean = differentiate(fused, tensors, pattern, output_grad)
    unheld = [~is_held(tensors[0], pattern.queries)] * 2 + [~is_held(tensors[1], pattern.keys)] * 2
    queries, keys = (side.rows[:, :, None] == GAP for side in pattern[:2])
    unheld.append(queries[..., None] | keys[..., None, :])
    for tensor, rows in zip((output_grad, *tensors, pattern.bias), unheld, strict=True):
        assert rows.any()
        tensor[rows] = math.nan
    dirty = differentiate(fused, tensors, pattern, output_grad)
    assert_same(dirty, clean)
    assert not any(result[rows].any() for result, rows in zip(dirty, unheld, strict=True))


@pytest.mark.parametrize("present", [(0, 0), (0, 1), (1, 0)], ids=str)
def test_there_may_be_no_rows(present):
    results = check(*problem(3, 4, present=present, bias=randn(1, 1, 1, 3, 4)))
    assert not any(result.any() for result in results)


def test_views_of_a_fused_projection_are_read_in_place():
    _, pattern = problem(5, 5, groups=3, heads=2, present=(0.7, 0.7), layout="interleaved")
    tensors = randn(15, 3, 2, 16).unbind(1)
    with mock.patch.object(launch, "run", wraps=launch.run) as run:
        check(tensors, pattern)
    for job in (call.args[3] for call in run.call_args_list):
        assert [view.data.data_ptr() for view in job[:3]] == [part.data_ptr() for part in tensors]


@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.float32, 16), (torch.float16, 18), (torch.bfloat16, 32)]
)
@pytest.mark.parametrize("whole", [False, True], ids=["three queries a frame", "a whole projection"])
def test_rows_are_turned_by_their_frames(whole, dtype, head_dim):
    options = {"batch": 2, "head_dim": head_dim, "dtype": dtype, "present": (0.8, 0.8)}
    tensors, pattern = problem(
        36, 36 if whole else 5, **options, window=band(36, 9, 2) if whole else (None, None)
    )
    rows, angles = pattern.queries.rows[:, 0], 6 * randn(2, 36 if whole else 12, head_dim // 2)
    turns = torch.stack((angles.cos(), angles.sin()), 3).flatten(2)
    by_row = randn(len(tensors[0]), 1, head_dim)
    by_row[rows[rows != GAP], 0] = turns.repeat_interleave(1 if whole else 3, 1)[rows != GAP]
    if whole:
        tensors, pattern = list(randn(3, *by_row.shape, dtype=dtype)), pattern._replace(keys=pattern.queries)

    def actual(query, key, value, pattern):
        roles = (torch.stack((query, key, value), 2), None, None) if whole else (query, key, value)
        return attend(*roles, pattern, None, turns)

    def by_hand(query, key, value, pattern):
        return patterns.expected(rotate(query, by_row), rotate(key, by_row) if whole else key, value, pattern)

    check(tensors, pattern, actual, by_hand)


def test_a_whole_projection_has_its_gradients_written_into_one_buffer():
    heads, pattern = randn(5, 2, 3, 16).requires_grad_(), problem(5, 5)[1]
    with mock.patch.object(launch, "run", wraps=launch.run) as run:
        [grad] = torch.autograd.grad(attend(heads, None, None, pattern, None).sum(), heads)
    written = run.call_args_list[1].args[-1], *run.call_args_list[2].args[-2:]
    assert [each.data.data_ptr() for each in written] == [each.data_ptr() for each in grad.unbind(2)]


@needs_gpu
def test_a_launch_is_replayed_on_other_tensors():
    for built in 3, 0:
        inputs = problem(70, 70, groups=2, dtype=torch.float16, present=(0.7, 0.7), window=band(70, 9, 2))
        with mock.patch.object(launch, "run", wraps=launch.run) as run:
            check(*inputs)
        assert run.call_count == built


def test_expanded_and_oddly_strided_inputs():
    _, pattern = problem(7, 9, groups=2, bias=randn(1, 2, 7, 9, 2).permute(0, 1, 4, 2, 3))
    query, key = randn(16, 2, 14).transpose(0, 2), randn(18, 1, 16).expand(-1, 2, -1)
    check([query, key, randn(18, 2, 33)[..., 1::2]], pattern)


def test_a_broadcast_output_gradient():
    (tensors, pattern), ones = problem(5, 7, heads=2), torch.ones((), device=DEVICE).expand(5, 2, 16)
    assert_same(*(differentiate(fused, tensors, pattern, grad) for grad in (ones, ones.contiguous())))


@pytest.mark.parametrize("axis", range(3), ids=["row", "head", "feature"])
def test_offsets_past_two_to_the_31(axis):
    (dense, _, _), pattern = problem(3, 3, heads=3, dtype=torch.float16)
    strides = list(dense.stride())
    strides[axis] = (2**31 // (dense.shape[axis] - 1) // 192 + 1) * 192
    # Only the pages that are written get backed by memory.
    spread = torch.empty_strided(dense.shape, strides, dtype=dense.dtype, device=DEVICE).copy_(dense)
    with mock.patch.object(launch, "run", wraps=launch.run) as run:
        check([spread] * 3, pattern)
    for job in (call.args[3] for call in run.call_args_list):
        assert all(view.data.stride(axis) * (dense.shape[axis] - 1) > 2**31 for view in job[:3])


def test_rows_past_two_to_the_31_elements_are_read_and_written():
    tensors, pattern = problem(3, 3, dtype=torch.float16)
    expected = check(tensors, pattern)[0]
    start = 2**31 // 16
    *far, output = (torch.empty(start + 3, 1, 16, dtype=torch.float16, device=DEVICE) for _ in range(4))
    for matrix, tensor in zip(far, tensors, strict=True):
        matrix[start:] = tensor
    call = launch.Attention(*far, Pattern(*(Sequences(side.rows + start) for side in pattern[:2])), None)
    with mock.patch.object(Tensor, "zero_", lambda self: self):  # which would touch every page
        launch.forward(call, [output, randn(1, 1, 1, 3), randn(1, 1, 1, 3)])
    assert_same(output[start:], expected)


def test_only_the_first_axis_of_the_grid_grows_with_the_batch():
    tensors, pattern = problem(2, 2, batch=256, groups=257, layout="grid", bias=randn(1, 1, 1, 2, 2))
    with mock.patch.object(launch, "run") as run:
        differentiate(fused, tensors, pattern, tensors[0])
    grids = [call.args[1] for call in run.call_args_list]
    assert grids[:3] == [(256 * 257, 1)] * 3
    assert 1 < grids[3][1] <= 65_535


@needs_gpu
def test_a_folded_batch_past_65535():
    tensors, pattern = problem(2, 2, batch=256, groups=257, heads=2, bias=randn(1, 1, 2, 2, 2))
    check(tensors, keeping(pattern, keys=flags(256, 257, 2) | between(2, 0, 1)), expected=expected_with(1))


@pytest.mark.parametrize("cause", ["gaps", "window", "bias"])
def test_nothing_to_read_gives_zero(cause):
    options = {
        "gaps": {"present": (1, 0), "layout": "grid"},
        "window": {"window": band(40, past=0, future=-1)},
        "bias": {"bias": torch.full((1, 1, 1, 40, 40), -math.inf)},
    }[cause]
    assert not any(result.any() for result in check(*problem(40, 40, **options)))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("where", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("cause", ["window", "bias"])
def test_only_readers_meet_what_is_not_finite(cause, where, poison):
    first, end = window = band(20, past=2, future=0)
    reads = ((torch.arange(20) >= first.mT) & (torch.arange(20) < end.mT))[0].to(DEVICE)
    bias = torch.zeros(1, 1, 1, 20, 20, device=DEVICE).masked_fill(~reads, -math.inf)
    options = {"window": window} if cause == "window" else {"bias": bias}
    tensors, pattern = problem(20, 20, dtype=torch.float16, layout="grid", **options)
    tensors[0].abs_()  # so that an infinite key gives +inf, and no weight of 0
    output_grad = torch.randn_like(tensors[0])
    clean = differentiate(fused, tensors, pattern, output_grad)
    tensors[where][9, 0, 3] = poison
    dirty = differentiate(fused, tensors, pattern, output_grad)
    readers = reads[:, 9]
    assert dirty[0][readers].isnan().all()
    reached = reads[readers].any(0)
    for actual, expected, spoiled in zip(dirty, clean, (readers, readers, reached, reached), strict=False):
        assert_same(actual[~spoiled], expected[~spoiled])


def test_large_logits_do_not_overflow():
    bias = torch.linspace(-300, 300, 70).half().expand(1, 1, 1, 5, 70)
    (query, key, value), pattern = problem(5, 70, dtype=torch.float16, bias=bias)
    check([query * 4, key, value], keeping(pattern, keys=between(70, 0, 50)))


@pytest.mark.parametrize(
    ("low", "dtype"), [(-1e9, torch.float32), (torch.finfo().min, torch.float32), (-1e300, torch.float64)]
)
def test_a_row_of_one_huge_bias_changes_nothing(low, dtype):
    tensors, pattern = problem(3, 40, bias=torch.zeros(1, 1, 1, 3, 40, dtype=dtype))
    pattern, output_grad = keeping(pattern, keys=between(40, 1, 40)), torch.randn_like(tensors[0])
    expected = differentiate(fused, tensors, pattern, output_grad)
    pattern.bias[..., 1, 1:] = low  # The gap keeps its 0.
    assert_same(differentiate(fused, tensors, pattern, output_grad), expected)


@pytest.mark.parametrize("low", [-1e9, torch.finfo().min])
def test_a_huge_bias_on_some_tiles_hides_them(low):
    bias = randn(1, 1, 1, 2, 70)
    bias[..., 0, :40] = bias[..., 1, 30:] = low
    check(*problem(2, 70, bias=bias))


@pytest.mark.parametrize(
    "shape", [(2, 2, 2, 5, 7), (1, 2, 1, 5, 7), (2, 1, 2, 1, 7), (1, 1, 1, 5, 7), (1, 1, 2, 5, 1)], ids=str
)
def test_the_bias_gradient_is_reduced_to_its_shape(shape):
    check(*problem(5, 7, batch=2, groups=2, heads=2, present=(0.7, 0.7), bias=randn(*shape)))


@pytest.mark.parametrize("lines", [1, 70])
def test_the_bias_gradient_over_several_tiles(lines):
    check(*problem(70, 37, groups=2, window=sliding(1, 70, 37, 20), bias=randn(1, 1, 1, lines, 37)))


def test_a_constant_bias_costs_no_gradient_kernel():
    tensors, pattern = problem(3, 3, bias=randn(1, 1, 1, 3, 3))
    with mock.patch.object(launch, "run") as run:
        fused(*(tensor.requires_grad_() for tensor in tensors), pattern).sum().backward()
    assert run.call_count == 3


def tiles_visited(tensors, pattern):
    """Count matrix products: a tile takes 2 in the forward kernel, 3 for the query and 4 for the key."""
    from triton.runtime.interpreter import interpreter_builder

    with mock.patch.object(interpreter_builder, "create_dot", wraps=interpreter_builder.create_dot) as dot:
        check(tensors, pattern)
    return dot.call_count / 9


@needs_interpreter
@pytest.mark.parametrize(
    ("window", "kept", "visited"),
    [
        ((None, None), {}, 9),
        (band(192, past=192, future=0), {}, 12),  # of 18 narrower tiles
        (band(192, past=5, future=0), {}, 8),
        ((None, None), {"keys": between(192, 70, 120)}, 3),
        (
            (None, None),
            {"keys": ~between(192, 64, 128)},
            (6 * 9 + 3 * 5) / 9,
        ),  # only its own gradient skips it
        ((None, None), {"queries": between(192, 127, 128)}, 3),
        ((None, None), {"keys": between(192, 0, 0)}, 0),
    ],
    ids=["dense", "causal", "band", "a short stay", "hole in the keys", "one query", "no keys"],
)
def test_tiles_with_nothing_to_read_are_skipped(window, kept, visited):
    tensors, pattern = problem(192, 192, dtype=torch.float16, window=window)
    assert tiles_visited(tensors, keeping(pattern, **kept)) == visited


def test_tiles_fit_short_axes():
    assert choose_tiles(11, 11, 0)[:2] == (16, 16)
    assert choose_tiles(23, 23, 0)[:2] == (32, 32)
    assert choose_tiles(6900, 30, 0)[:2] == (64, 32)
    assert choose_tiles(1, 1500, 0).own == 16


def test_loops_are_split_only_to_fill_the_gpu():
    assert choose_splits(programs=128, steps=216) == 8
    assert choose_splits(programs=5000, steps=216) == 1
    assert choose_splits(programs=1, steps=3) == 1


def test_dropout_has_its_rate_and_scale_and_no_correlation():
    inputs = problem(64, 64, batch=2, groups=2, heads=2, head_dim=64, dtype=torch.float16)
    factors = kept_weights(*inputs, dropping(0.25, seed=1)) * 64
    kept = factors > 0
    torch.testing.assert_close(factors, kept.double() / 0.75, atol=1e-3, rtol=0)
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.01)
    noise = (kept.double() - 0.75) / math.sqrt(0.75 * 0.25)
    for one, other in itertools.combinations(noise.flatten(0, 2), 2):
        assert (one * other).mean().abs() < 0.07  # 4.5 standard errors
    for axis, shift in itertools.product((-2, -1), (1, 2, 3, 4, 16, 32)):
        assert (noise * noise.roll(shift, axis)).mean().abs() < 0.035


def test_dropout_follows_the_seed_whatever_the_tiles():
    tensors, pattern = problem(40, 40, head_dim=40)
    kept = kept_weights(tensors, pattern, dropping(0.5, seed=1)) > 0
    assert_same(kept, kept_weights([tensor.half() for tensor in tensors], pattern, dropping(0.5, seed=1)) > 0)
    assert not torch.equal(kept, kept_weights(tensors, pattern, dropping(0.5, seed=2)) > 0)


def test_every_gradient_meets_the_same_dropout():
    inputs = problem(35, 40, head_dim=40, dtype=torch.float16, present=(1, 0.7), bias=randn(1, 1, 1, 35, 40))
    kept = kept_weights(*inputs, dropping(0.25, seed=1)) > 0
    check(*inputs, dropping(0.25, seed=1), expected_with(kept / 0.75))


def with_new_seed(query, key, value, pattern):
    return attend(query, key, value, pattern, Dropout(0.5, new_seed(query.device)))


def test_checkpointing_replays_dropout_exactly():
    inputs, output_grad = problem(9, 9), randn(9, 1, 16)
    results = []
    for function in (with_new_seed, partial(checkpoint, with_new_seed, use_reentrant=False)):
        torch.manual_seed(1)
        results.append(differentiate(function, *inputs, output_grad))
    assert_same(*results)


@needs_gpu
@pytest.mark.parametrize("shared", [False, True])
def test_gradients_repeat_exactly(shared):
    sizes = {"batch": 2, "groups": 3, "heads": 4, "head_dim": 32}
    tensors, pattern = problem(
        2300, 30, **sizes, dtype=torch.bfloat16, shared=shared, bias=randn(1, 1, 4, 1, 30)
    )
    output_grad = torch.randn_like(tensors[0])
    assert_same(*(differentiate(fused, tensors, pattern, output_grad) for _ in range(2)))


@needs_gpu
def test_a_cuda_graph_draws_new_dropout_at_each_replay():
    tensors, pattern = problem(23, 23, groups=2, shared=True, window=band(23, past=5, future=0))

    def step():
        return differentiate(with_new_seed, tensors, pattern, tensors[0])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()[0]
    graph.replay()
    before = output.clone()
    graph.replay()
    assert not torch.equal(output, before)


@pytest.mark.parametrize(("setting", "precision"), [("highest", "ieee"), ("high", "tf32")])
def test_float32_follows_the_matmul_precision(setting, precision):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        tensors, pattern = problem(2, 2)
        scoring = launch.Attention(*tensors, pattern, None).scoring()
    finally:
        torch.set_float32_matmul_precision(before)
    assert scoring.precision.value == precision


@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(everything):
    tensors = [part.requires_grad_() for part in randn(3, 3, 1, 16).unbind(1)]
    rows = torch.arange(3, device=DEVICE)[None, None]
    options = (None, rows, rows, None, None, None, None, 0.0, [False] * 5)
    if everything:
        bias, seed = randn(1, 1, 1, 3, 3).requires_grad_(), torch.tensor(7, device=DEVICE)
        options = (
            bias,
            rows - 1,
            rows - 1,
            rows * 0,
            rows + 1,
            seed,
            randn(1, 3, 16),
            0.5,
            [True, False] * 2 + [True],
        )
        tensors = [randn(3, 1, 3, 16).requires_grad_(), None, None]
    torch.library.opcheck(ops.attention, (*tensors, *options))


def packing(query, key, value, pattern):
    """Take the present rows out of a grid, so that their number depends on the data."""
    present = pattern.queries.rows != GAP
    index = present.flatten().nonzero()[:, 0]
    rows = Sequences((present.flatten().cumsum(0).view_as(present) - 1).where(present, GAP), gaps=True)
    assert not refusals(query[index])
    mixed = fused(query[index], key[index], value[index], pattern._replace(queries=rows, keys=rows))
    return torch.zeros_like(query).index_copy(0, index, mixed)


def test_it_compiles_to_one_graph_for_every_length_and_row_count():
    compiled = torch.compile(packing, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, present in ((5, 4), (20, 13), (7, 1), (7, 0)):
        tensors, pattern = problem(length, length, heads=2, layout="grid", window=band(length, 2, 0))
        pattern = keeping(pattern, *[between(length, 0, present)] * 2)
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            check(tensors, pattern, compiled)


def test_refusals_list_every_reason(monkeypatch):
    assert refusals(randn(1, 1, 16)) == []
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("axialformer.backends.triton._INSTALLED", False)
    reasons = refusals(torch.zeros(1, 1, 8, dtype=torch.float64))
    for reason, words in zip(
        reasons, ("not installed", "float64", "got 8", "TRITON_INTERPRET=1"), strict=True
    ):
        assert words in reason


def test_other_devices_and_old_cards_are_refused():
    assert "got meta" in refusals(torch.empty(1, 1, 16, device="meta"))[0]
    query = mock.Mock(spec=Tensor, dtype=torch.float16, shape=(129,), device=torch.device("cuda"))
    with mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(major=7, minor=5)):
        head_size, card = refusals(query)
    assert "got 129" in head_size
    assert "got 7.5" in card


def run_python(*arguments, environment=None):
    root = Path(__file__).parents[3]
    done = subprocess.run(
        [sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def compiling():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


FIRST_USE = """
import sys, torch
from axialformer.backends.triton import attend
from axialformer.plan.patterns import Pattern, Sequences
assert "triton" not in sys.modules and "axialformer.backends.triton.ops" not in sys.modules
x, rows = torch.ones(2, 1, 16, device=sys.argv[1]), Sequences(torch.arange(2, device=sys.argv[1])[None, None])
output = torch.compile(attend, backend="aot_eager", fullgraph=True)(x, x, x, Pattern(rows, rows), None)
torch.testing.assert_close(output, x)
"""


def test_triton_is_imported_at_first_use_even_inside_a_compiled_graph():
    run_python("-c", FIRST_USE, DEVICE)


def test_kernels_compile_for_real_cards_without_spills():
    run_python("-m", "tests.support.compile_kernels", "--quick", environment=compiling())


def test_a_replayed_launch_is_the_same_launch():
    run_python("-m", "tests.support.replayed_launches", environment=compiling())
