"""Models that users have saved still load, and still mean the same.

A failure here means that a change breaks their files. A stored file is never remade: migrate it on loading.
All of them were written by the code at commit a3ac858, on torch 2.13.

- `checkpoint.safetensors`: a stack's `state_dict`, its inputs, and the dense oracle's output in float64.
- `pickled/*.pt`: `torch.save(model)`, with noise added to the weights so that no two norms are alike.
- `pickled/calls.safetensors`: the inputs of each of those, and its output in eval mode.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import axialformer as af

HERE = Path(__file__).parent
PICKLED = {
    "stack": af.AxialTransformer,  # causal, with context, windows, rotary time, dropout and checkpoint=True
    "matmul": af.AxialTransformer,  # made with backend="matmul"
    "block": af.AxialBlock,  # post-norm, put together by hand
    "temporal": af.TemporalAttention,
    "spatial": af.SpatialAttention,
    "cross": af.CrossAttention,
    "timestamps": af.TimestampEncoding,
    "rotary": af.RotaryTime,
}


def section(file, name):
    pairs = ((key.rpartition("/"), value) for key, value in load_file(HERE / file).items())
    return {key: value for (prefix, _, key), value in pairs if prefix == name}


def unpickled(name):
    model = torch.load(HERE / "pickled" / f"{name}.pt", weights_only=False)
    calls = "pickled/calls.safetensors"
    return model, section(calls, f"{name}/inputs"), section(calls, f"{name}/outputs")["y"]


def assert_same(actual, expected):
    assert_close(actual, expected.float(), atol=1e-4, rtol=1e-4)


def test_the_stored_weights_load_and_give_the_stored_output():
    weights, inputs, outputs = (
        section("checkpoint.safetensors", name) for name in ("weights", "inputs", "outputs")
    )
    rotary = af.RotaryTime(min_period=1.5, max_period=40)
    model = af.AxialTransformer(8, 2, 2, context_dim=6, window=af.Window(1.5, 0), rotary=rotary)
    model.load_state_dict(weights, strict=True)
    assert_same(model(**inputs), outputs["y"])


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_model_gives_the_stored_output(name):
    model, inputs, expected = unpickled(name)
    assert type(model) is PICKLED[name]
    assert type(model).__name__ in repr(model)
    assert_same(model.eval()(**inputs), expected)
    with torch.no_grad():
        assert_same(model(**inputs), expected)


@pytest.mark.parametrize("name", [name for name in PICKLED if name != "timestamps"])
def test_a_pickled_model_trains(name):
    model, inputs, expected = unpickled(name)
    inputs["x"].requires_grad_()
    y = model.train()(**inputs)
    assert torch.allclose(y, expected, atol=1e-4) != (name in ("stack", "block")), "those two have dropout"
    y.backward(torch.randn_like(y))
    for leaf in inputs["x"], *model.parameters():
        assert leaf.grad.isfinite().all()
        assert leaf.grad.any()


def test_the_pickled_causal_stack_streams():
    model, inputs, expected = unpickled("stack")
    events = {name: inputs.pop(name) for name in ("context", "context_mask", "context_times")}
    state = None
    for frame in range(expected.shape[1]):
        now = {name: tensor[:, frame : frame + 1] for name, tensor in inputs.items()}
        y, state = model.eval().step(state=state, **now, **(events if frame == 0 else {}))
        assert_same(y[:, 0], expected[:, frame])


def test_a_pickled_matmul_backend_opens_as_auto():
    model, _, _ = unpickled("matmul")
    assert {layer.backend for layer in model.modules() if hasattr(layer, "backend")} == {"auto"}
