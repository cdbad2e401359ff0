"""Every back end in every precision, at sizes that reach a GPU's real kernels."""

import functools
import os
from collections.abc import Callable, Iterator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from axialformer import backends
from axialformer.backends.triton import attend_pairs
from axialformer.plan.patterns import Pattern, Sequences
from tests.support import gpu_cases, oracle, seam
from tests.support.cases import DEVICE, assert_close, cast, differentiate
from tests.support.gpu_cases import WINDOW, clocks, dense, padded, pair_bias, stack

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for determinism, and read when cuBLAS starts

# Of the error's norm, as a share of the expected norm.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.04}
SCENES = {
    "dense": (None, dense),
    "padded": (None, padded),
    "windowed, with a bias": (WINDOW, lambda: padded() | clocks() | pair_bias()),
}

backend = gpu_cases.backend
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def with_random_signs(
    function: Callable[..., Tensor], model: nn.Module, inputs: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Over many tokens ``differentiate``'s sines cancel, which leaves a bias's gradient all rounding."""
    signs = torch.randn(inputs["x"].shape, generator=torch.Generator().manual_seed(0)).sign().to(inputs["x"])
    results = differentiate(lambda **inputs: function(**inputs) * signs, model, inputs)
    return results | {"output": results["output"] * signs}


@functools.cache
def solved(scene: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    window, make_inputs = SCENES[scene]
    model, inputs = stack("auto", window=window).double(), make_inputs()
    exact = cast(inputs, torch.float64, "cpu")
    return inputs, with_random_signs(partial(oracle.forward, model), model, exact)


@every_dtype
@pytest.mark.parametrize("scene", SCENES)
def test_a_stack_matches_float64(backend: str, scene: str, dtype: torch.dtype) -> None:
    inputs, expected = solved(scene)
    model, inputs = stack(backend, window=SCENES[scene][0]).to(DEVICE, dtype), cast(inputs, dtype)
    actual = with_random_signs(model, model, inputs)
    with torch.no_grad():
        actual["inference"] = model(**inputs)
    truncates = (backend, dtype, DEVICE) == (
        "triton",
        torch.bfloat16,
        "cpu",
    )  # the interpreter does not round
    tolerance = TOLERANCE[dtype] * (2 if truncates else 1)
    for name, value in (expected | {"inference": expected["output"]}).items():
        assert (actual[name].cpu() - value).norm() <= tolerance * value.norm(), name
    for name in ("output", "x", "context"):
        assert not actual[name].cpu()[expected[name] == 0].any(), name


@every_dtype
def test_dropout_matches_float64_with_the_same_draws(backend: str, dtype: torch.dtype) -> None:
    rate, bias = 0.25, seam.randn(1, 1, 1, 37, 40, dtype=dtype)
    tensors, pattern = seam.problem(37, 40, heads=2, head_dim=40, dtype=dtype, present=(1, 0.7), bias=bias)

    def actual(*arguments: object) -> Tensor:
        torch.manual_seed(1)  # Stock kernels draw from torch's generator.
        return backends.attend(backend, *arguments, seam.dropout(rate, 1))

    kept = seam.kept_weights(tensors, pattern, actual) > 0
    assert kept[..., pattern.keys.rows[0, 0] >= 0].double().mean().item() == pytest.approx(1 - rate, abs=0.05)
    seam.check(tensors, pattern, actual, seam.expected_with(kept.double() / (1 - rate)))


@every_dtype
@pytest.mark.parametrize("masked", [False, True])
def test_a_folded_batch_above_65535(backend: str, masked: bool, dtype: torch.dtype) -> None:
    if backend == "triton" and DEVICE == "cpu":
        pytest.skip(seam.NO_GPU)  # too many programs for the interpreter
    tensors, pattern = seam.problem(2, 2, batch=256, groups=257, dtype=dtype, layout="grid")
    if masked:
        pattern = seam.keeping(pattern, keys=seam.flags(256, 257, 2) | seam.between(2, 0, 1))
    seam.check(tensors, pattern, partial(backends.attend, backend), seam.expected_with(1))


@pytest.mark.parametrize("grid", [None, (8, 1, 2)], ids=["packed", "grid"])
def test_a_clip_that_starts_past_two_to_the_31(backend: str, grid: tuple[int, int, int] | None) -> None:
    stride = (2**31 // 14 // 64 + 1) * 64  # The last clip starts at row 14.
    rows = Sequences(torch.arange(16, device=DEVICE).view(8, 1, 2), grid=grid)
    # One buffer of 9 GiB serves every dtype. On a CPU, only the pages that are written exist.
    buffer = torch.empty(15 * stride + 96, device=DEVICE)
    for dtype in TOLERANCE:
        spread = buffer.view(dtype).as_strided((16, 3, 2, 16), (stride, 32, 16, 1))
        assert spread[14].storage_offset() > 2**31
        seam.check(spread.normal_().unbind(1), Pattern(rows, rows), partial(backends.attend, backend))


@pytest.fixture
def _deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize("clock", [None, torch.float64, torch.float32], ids=str)
def test_results_repeat_exactly(backend: str, clock: torch.dtype | None) -> None:
    inputs = cast(dense() if clock is None else padded() | clocks(dtype=clock) | pair_bias(), torch.bfloat16)

    def results() -> dict[str, Tensor]:
        model = stack(backend, window=None if clock is None else WINDOW, dropout=0.1)
        return differentiate(model.to(DEVICE, torch.bfloat16), model, inputs)

    assert_close(results(), results(), 0)


@pytest.mark.usefixtures("_deterministic")
@every_dtype
def test_listed_pairs_match_float64_and_repeat_exactly_on_triton(dtype: torch.dtype) -> None:
    """On a GPU, about 100,000 pairs at a driving model's widths, with more than 65,535 programs."""
    pytest.importorskip("triton")
    queries, keys, heads = (9000, 700, 8) if DEVICE == "cuda" else (2, 2, 1)
    counts = [*torch.randint(23, (queries,)).tolist(), 3 * keys]
    sizes = {"heads": heads, "bias_heads": heads, "pair_dim": 128}
    tensors, links = seam.pair_problem(counts, keys, **sizes, dtype=dtype, gaps=0.1)
    seam.check_pairs(tensors, links)
    arguments = attend_pairs, tensors, links, tensors["query"], seam.dropout(0.1, 1)
    assert_close(seam.differentiate_pairs(*arguments), seam.differentiate_pairs(*arguments), 0)


def losses(backend: str) -> Tensor:
    """Learn a token's neighbours in time, among agents and in the context: each needs its own attention."""
    depth, steps, sizes = (4, 40, (4, 300)) if DEVICE == "cuda" else (1, 4, (1, 3))
    model = stack(backend, depth).to(DEVICE)
    inputs = cast(dense(*sizes), torch.float32)
    x, context = inputs["x"], inputs["context"]
    means = x.mean(1, keepdim=True), x.mean(2, keepdim=True), context.mean(1)[:, None, None]
    target = sum(mean / mean.std() for mean in means) / 3**0.5
    optimiser, history = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = F.mse_loss(model(**inputs), target)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append(loss.detach())
    return torch.stack(history)


def test_the_papers_stack_trains_to_the_same_loss_on_triton_as_on_sdpa() -> None:
    pytest.importorskip("triton")
    actual, expected = losses("triton"), losses("sdpa")
    torch.testing.assert_close(actual, expected, atol=0, rtol=0.01)
    assert expected[-1] < 0.95 * expected[0]
