"""What is particular to our CPU kernels: threads, processes, caches, registers and their own arithmetic."""

import multiprocessing
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn

import axialformer as af
from axialformer.backends.cpu import job, ops
from tests.support.cases import ROTARY, assert_close, differentiate, on_backend
from tests.support.parts import LowRank, example, stack
from tests.support.watching import Watch, saved_bytes

ROOT = Path(__file__).parents[2]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def awkward(**options):
    """Sizes that fill no vector, tile or task, with every feature on."""
    timed = {"window": af.Window(30, 0), "rotary": ROTARY}
    model = af.AxialTransformer(66, 3, 1, ff_dim=77, context_dim=6, **timed, **options)
    inputs = example(2, 150, 7, 101, dim=66)
    inputs["context_times"] *= 25
    return model, inputs


def check_against_the_reference():
    model, inputs = awkward()
    exact = on_backend(model, "reference")
    expected = differentiate(exact, exact, inputs)
    for name, value in differentiate(model, model, inputs).items():
        assert (value - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


def test_a_default_block_is_four_kernels():
    with torch.no_grad(), Watch() as watched:
        stack().blocks[0](**example())
    names = [name for name, _ in watched.sizes]
    assert (names.count("cpu_sublayer"), names.count("addmm")) == (
        4 * 3,
        1,
    )  # three results each; the context


@pytest.mark.parametrize("count", [1, 2, 3, 7, 40])
def test_any_number_of_threads_is_right_and_repeats_exactly(count):
    model, inputs = awkward(dropout=0.2)

    def seeded():
        torch.manual_seed(1)
        return differentiate(model, model, inputs)

    with threads(count):
        check_against_the_reference()
        assert_close(seeded(), seeded(), 0)
        assert torch.get_num_threads() == count


def test_several_python_threads_can_call_at_once():
    model, inputs = awkward()

    def run(_):
        with threads(2):
            return differentiate(model, model, inputs)

    with threads(2), ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, range(8))), [run(0)] * 8, 0)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("count", [1, 2])
def test_a_forked_worker_runs_after_its_parent_has(count):
    model, x = af.AxialTransformer(32, 2, 1), torch.randn(2, 40, 9, 32)

    def work():
        torch.set_num_threads(count)
        sys.exit(not (model(x).numpy() == expected).all())

    with threads(2), torch.no_grad():
        expected = model(x).numpy()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(
    ("processor", "features", "lanes"), [("haswell", "+avx,+avx2,+fma", 8), ("x86-64", "+sse2", 4)]
)
def test_narrower_registers_are_right_and_no_cache_is_needed(processor, features, lanes, tmp_path):
    (tmp_path / "file").touch()
    settings = {
        "NUMBA_CPU_NAME": processor,
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    code = (
        "from tests.backends.test_cpu import check_against_the_reference as check; check();"
        "from axialformer.backends.cpu.vectors import LANES; print(LANES)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=os.environ | settings)
    assert int(printed) == lanes


@pytest.mark.parametrize(("core", "function"), [(job.GELU, nn.GELU()), (job.RELU, nn.ReLU())])
def test_an_activation_and_its_slope_are_torchs_everywhere(core, function):
    x = torch.cat((torch.linspace(-12, 12, 48_001), torch.tensor([-1e30, 1e30, 1e-30])))[:, None]
    one = torch.ones(1, 1)
    exact, x = x.double().requires_grad_(), x.requires_grad_()
    actual = ops.run(ops.Call(x, core=core, inward_weight=one, outward_weight=one))
    expected = function(exact)
    assert_close(actual, expected, 4e-7)
    assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), exact), 5e-7)


@pytest.mark.parametrize("rows", [150, 700])
def test_plain_projections_beside_a_gate_or_an_adapter_are_right(rows):
    model = af.AxialTransformer(70, 5, 1, context_dim=9)
    block, inputs = (
        model.blocks[0],
        {"x": torch.randn(1, rows // 10, 10, 70), "context": torch.randn(1, rows, 9)},
    )
    block.temporal.gate, block.cross.out_proj = nn.Bilinear(70, 70, 70), LowRank(block.cross.out_proj)
    exact = on_backend(model, "reference")
    expected = differentiate(exact, exact, inputs)
    for name, value in differentiate(model, model, inputs).items():
        assert (value - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


def test_a_norm_keeps_its_precision_far_from_zero():
    model, x = af.AxialTransformer(40, 2, 1), 1000 + torch.randn(1, 3, 4, 40)
    assert_close(model(x), on_backend(model, "reference").double()(x.double()), 1e-3)


def test_a_fused_sublayers_dropout_has_its_rate_and_backward_drops_the_same():
    widen, narrow = nn.Linear(40, 8), nn.Linear(8, 40)
    nn.init.zeros_(narrow.weight), nn.init.ones_(narrow.bias)
    temporal = af.TemporalAttention(40, 1, bias=False)
    nn.init.zeros_(temporal.out_proj.weight)
    block = af.AxialBlock(
        40, temporal=temporal, feed_forward=nn.Sequential(widen, nn.GELU(), narrow), dropout=0.25
    )
    kept = block(torch.zeros(5, 100, 20, 40)).flatten(0, 2)
    assert_close(kept.unique(), torch.tensor([0, 4 / 3]), 1e-6)
    assert_close(kept.mean(0), torch.ones(40), 0.03)
    for draws in (kept.T, kept[:40].flatten().view(40, 40), kept.view(40, -1)):
        others = (torch.corrcoef(draws) - torch.eye(40)).abs().max()
        assert others < 5 / draws.shape[1] ** 0.5
    gradient = torch.randn_like(kept)
    kept.backward(gradient)
    assert_close(narrow.bias.grad, (kept * gradient).sum(0), 1e-3)


def test_gradients_under_fused_dropout_match_finite_differences():
    model, inputs = stack(dropout=0.3), example()
    x, direction = inputs.pop("x").nan_to_num().requires_grad_(), torch.randn(2, 5, 3, 8)

    def loss(x):
        torch.manual_seed(1)
        return model(x, **inputs)[..., 0].double().sum()

    slope = (loss(x + 1e-3 * direction) - loss(x - 1e-3 * direction)) / 2e-3
    assert_close((torch.autograd.grad(loss(x), x)[0] * direction).sum(), slope, 5e-3)


def test_backward_keeps_two_tensors_for_each_attention_and_one_for_the_rest():
    model, x = af.AxialTransformer(64, 2, 1), torch.randn(2, 300, 23, 64)
    assert saved_bytes(lambda: model(x)) < 6.5 * x.nbytes


def test_the_operator_passes_opcheck():
    weights = {"inward_weight": torch.randn(12, 8, requires_grad=True), "outward_weight": torch.randn(8, 12)}
    call = ops.Call(torch.randn(5, 8, requires_grad=True), core=job.GELU, residual=True, **weights)
    assert set(torch.library.opcheck(torch.ops.axialformer.cpu_sublayer, (True, *call)).values()) == {
        "SUCCESS"
    }


def test_weights_of_the_wrong_shape_never_reach_a_kernel():
    model = af.AxialTransformer(8, 2, 1)
    model.blocks[0].feed_forward[2] = nn.Linear(64, 8)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(1, 2, 3, 8))


def test_it_says_why_it_cannot_run():
    with pytest.raises(RuntimeError, match=r"(?s)'cpu' cannot run.*got torch.float64"):
        af.SpatialAttention(8, 2, backend="cpu").double()(torch.ones(1, 2, 3, 8).double())
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(af.SpatialAttention(8, 2, backend="cpu"), (torch.ones(1, 2, 3, 8),))
