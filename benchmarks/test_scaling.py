"""How cost grows with frames and agents, in counts of operations and bytes, which a busy machine keeps."""

import math
import os
from contextlib import closing
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import axialformer as af
from benchmarks import peers
from benchmarks.growth import CROWDS, FRAMES, LENGTHS, axial, exponent, joint
from benchmarks.racing import Worker, peak_bytes
from benchmarks.workloads import DEVICE, SHAPES, SMOKE, Shape, module_and_inputs, sized, training
from tests.support.watching import saved_bytes


def operations(function):
    """The counter sees inside the kernels of `sdpa`, but not inside ours."""

    def cpu_kernel(query, key, *_, **__):
        return 4 * math.prod(query) * key[2]

    missing = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: cpu_kernel}
    with FlopCounterMode(display=False, custom_mapping=missing) as counter:
        function()
    return counter.get_total_flops()


def test_the_core_is_quadratic_in_time(record):
    slope = exponent(LENGTHS, [operations(axial("sdpa", time, 8)) for time in LENGTHS])
    label = "Exponent in T of the core's operations on `sdpa`, 250 to 2,000 frames"
    record["figures"] = [[label, f"{slope:.2f}", "about 2"]]
    assert SMOKE or slope == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("agents", CROWDS)
def test_axial_against_joint_attention(record, agents):
    ratio = operations(joint("sdpa", FRAMES, agents)) / operations(axial("sdpa", FRAMES, agents))
    theory = FRAMES * agents / (FRAMES + agents)
    label = f"Joint over axial attention's operations on `sdpa`, {FRAMES} frames and {agents} agents"
    record["figures"] = [[label, f"{ratio:.1f}x", f"T·E / (T + E) = {theory:.1f}"]]
    assert ratio == pytest.approx(theory, rel=0.01)


def _training_peak(_, backend, dropout, time):
    if backend == "triton" and DEVICE == "cpu":
        # Kernels allocate nothing, and are too slow to interpret at this size: run the launcher alone.
        from axialformer.backends.triton import launch

        os.environ["TRITON_INTERPRET"] = "1"
        launch.run = lambda *_: None
    options = {"dropout": dropout, "backend": backend}
    temporal, spatial = af.TemporalAttention(16, 1, **options), af.SpatialAttention(16, 1, **options)
    inputs = {
        "x": torch.randn(1, time, 2, 16, device=DEVICE),
        "pair_bias": torch.randn(1, time, 1, 2, 2, device=DEVICE, requires_grad=True),
    }
    return peak_bytes(training(af.AxialBlock(16, temporal=temporal, spatial=spatial).to(DEVICE), inputs))


@pytest.mark.parametrize("backend", ["auto", "sdpa", "triton", "xformers", "reference"])
def test_peak_memory_is_linear_in_time(record, backend):
    if backend in ("triton", "xformers") and not find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    if backend == "xformers" and DEVICE == "cpu":
        pytest.skip("xformers' kernels need a GPU")
    times = (sized(3000), sized(6000))
    with closing(Worker(tuple)) as worker:
        peaks = [
            [worker.ask(_training_peak, backend, dropout, time) for time in times] for dropout in (0, 0.1)
        ]
    slopes = [exponent(times, each) for each in peaks]
    where = f"`{backend}`" + " (its launcher alone)" * (backend == "triton" and DEVICE == "cpu")
    label = f"Exponent of peak training memory, 3,000 to 6,000 frames, on {where}: plain, with dropout"
    target = "2" if backend == "reference" else "at most 1"
    record["figures"] = [[label, f"{slopes[0]:.2f}, {slopes[1]:.2f}", target]]
    assert SMOKE or all(slope > 1.8 if backend == "reference" else slope < 1.1 for slope in slopes)


def test_activations_saved_for_backward(record):
    ours, inputs = module_and_inputs("stack", SHAPES["soccer"])
    size = inputs["x"].requires_grad_().nbytes
    our, stock = (
        saved_bytes(partial(module, **inputs)) / size for module in (ours, peers.Peer(ours, peers.Stock))
    )
    label = "Saved for backward, ours over stock, on the soccer shape"
    record["figures"] = [
        [label, f"{our / stock:.2f} ({our:.1f} and {stock:.1f} times `x`)", "at most 0.7 on a CPU"]
    ]
    assert SMOKE or our / stock <= (0.7 if DEVICE == "cpu" else 1)


def _deep_peak(_, checkpoint):
    _, inputs = module_and_inputs("stack", Shape(2, 300, 23, 30))
    model = af.AxialTransformer(128, 4, 8, context_dim=128, checkpoint=checkpoint).to(DEVICE)
    return peak_bytes(training(model, inputs))


def test_checkpointing_cuts_peak_memory(record):
    with closing(Worker(tuple)) as worker:
        plain, checkpointed = (worker.ask(_deep_peak, checkpoint) / 1e6 for checkpoint in (False, True))
    label = "Peak training memory at depth 8, without over with `checkpoint=True`"
    record["figures"] = [
        [label, f"{plain / checkpointed:.1f}x ({plain:.0f} and {checkpointed:.0f} MB)", "at least 3x"]
    ]
    assert SMOKE or plain / checkpointed >= 3
