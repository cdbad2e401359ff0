"""Which forward passes make the host wait for the device, and that every one fits in a CUDA graph."""

from collections.abc import Callable
from contextlib import nullcontext

import pytest
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import axialformer as af
from tests.support import gpu_cases
from tests.support.cases import DEVICE, ROTARY, cast
from tests.support.gpu_cases import TIME, WINDOW, clocks, dense, padded, pair_bias, stack
from tests.support.pretended_gpu import answering
from tests.support.seam import needs_gpu

SCENES = {
    "dense": ({}, [dense]),
    "padded": ({}, [padded]),
    "rotary, with a bias": ({"rotary": ROTARY}, [padded, clocks, pair_bias]),
    "window in frames": ({"window": WINDOW, "context_window": af.Window()}, [padded]),
    "window on a clock": ({"window": WINDOW}, [padded, clocks]),
}

backend = gpu_cases.backend
every_scene = pytest.mark.parametrize("scene", SCENES)
on_gpu_backends = pytest.mark.parametrize("backend", ["sdpa", "xformers", "triton"], indirect=True)


def scene_inputs(scene: str, time: int = TIME) -> dict[str, Tensor]:
    inputs = {name: value for make in SCENES[scene][1] for name, value in make(time=time).items()}
    return cast(inputs, torch.bfloat16)


def block_and_inputs(backend: str, scene: str, time: int = TIME) -> tuple[nn.Module, dict[str, Tensor]]:
    return stack(backend, **SCENES[scene][0]).blocks[0].to(DEVICE, torch.bfloat16), scene_inputs(scene, time)


@every_scene
@on_gpu_backends
def test_inference_reads_no_values(backend: str, scene: str) -> None:
    """On the route of a capture. Fake tensors raise if a value is read, except inside an operator."""
    if backend == "xformers":
        pytest.skip("xformers is not run on fake tensors")
    block, inputs = block_and_inputs(backend, scene, time=150)  # enough for a window to be tiled
    with torch.no_grad(), answering("is_blind", True), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        output = block(**{name: mode.from_tensor(value) for name, value in inputs.items()})
    assert output.shape == inputs["x"].shape


@needs_gpu
@pytest.mark.parametrize("backend", ["sdpa", "triton"], indirect=True)
@pytest.mark.parametrize(
    ("scene", "most"), [("padded", 1), ("window in frames", 1), ("window on a clock", 2)]
)
def test_an_eager_stack_waits_only_to_pack_and_to_read_clocks(backend: str, scene: str, most: int) -> None:
    model, inputs = stack(backend, 3, **SCENES[scene][0]).to(DEVICE, torch.bfloat16), scene_inputs(scene)
    model(**inputs).sum().backward()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as warned:
            model(**inputs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in warned) <= most


@needs_gpu
@on_gpu_backends
@pytest.mark.parametrize(("scene", "static"), [("dense", False), *((scene, True) for scene in SCENES)])
@pytest.mark.parametrize("records", [False, True], ids=["inference", "training"])
def test_a_forward_pass_never_waits(backend: str, scene: str, static: bool, records: bool) -> None:
    block, inputs = block_and_inputs(backend, scene)
    with torch.set_grad_enabled(records), answering("is_blind", True) if static else nullcontext():
        block(**inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            block(**inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def captured(step: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    # Autograd remembers streams, so warm up on the one that is captured.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    return replay


def recorded(step: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    """Capture without a GPU: operators on fixed tensors are kept, and whatever Python decided is frozen."""
    with answering("is_blind", True):
        graph = make_fx(step)()
    assert not any(node.target is torch.ops.aten.nonzero.default for node in graph.graph.nodes)
    return graph


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Loosely, since the two routes round differently and stock kernels add in any order."""
    return bool((actual - expected).float().norm() <= 0.02 * expected.float().norm())


@every_scene
@on_gpu_backends
def test_a_captured_block_follows_new_inputs(backend: str, scene: str) -> None:
    block, inputs = block_and_inputs(backend, scene)
    gradient, x = torch.randn_like(inputs["x"]), inputs["x"].requires_grad_()

    def step() -> list[Tensor]:
        output = block(**inputs)
        return [output.detach(), *torch.autograd.grad(output, [x, *block.parameters()], gradient)]

    replay = (captured if DEVICE == "cuda" else recorded)(step)
    before = replay()[0].clone()
    for name, value in scene_inputs(scene).items():
        inputs[name].detach().copy_(value * 2 if name == "times" else value.flip(0))
    actual, expected = replay(), step()
    assert not is_close(before, expected[0])
    assert all(is_close(*pair) for pair in zip(actual, expected, strict=True))
