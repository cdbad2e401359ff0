"""A state of fixed size gives what a growing one does: eagerly, compiled, exported and in ONNX Runtime."""

import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import axialformer as af
from tests.support.cases import ROTARY, assert_close, cases, some_pairs
from tests.support.streams import chunkings, streamed


@settings(max_examples=30)
@given(case=cases("stack", causal=True), data=st.data())
def test_any_chunking_equals_one_pass(case, data):
    inputs, (batch, time, agents, _) = case.inputs, case.inputs["x"].shape
    if "context" in inputs:  # shared by all agents
        context = inputs["context"] if inputs["context"].dim() == 3 else inputs["context"][:, :, 0]
        inputs["context"] = context.nan_to_num(0, 0, 0)
        if inputs.get("context_mask", context).dim() == 3 and "context_mask" in inputs:
            inputs["context_mask"] = inputs["context_mask"].any(2)
    state = case.module.empty_state(batch, agents, frames=time, context_length=7)
    actual = streamed(
        case.module, data.draw(chunkings(time)), data.draw(st.booleans()), state=state, **inputs
    )
    assert_close(actual, case.run())


class Live(nn.Module):
    def __init__(self, past=0.7):
        super().__init__()
        window = af.Window(past, 0)
        self.model = af.AxialTransformer(
            8, 2, 2, context_dim=4, window=window, context_window=window, rotary=ROTARY
        )
        self.eval().requires_grad_(False)

    def forward(self, x, mask, times, event, happened, state):
        return self.model.step(
            x, state, event, mask=mask, times=times, context_mask=happened, context_times=times
        )


def frames(count):
    for number in range(count):
        times = torch.tensor([[number / 10], [100 + number / 10]], dtype=torch.float64)
        yield (
            torch.randn(2, 1, 3, 8),
            torch.rand(2, 1, 3) < 0.8,
            times,
            torch.randn(2, 1, 4),
            torch.rand(2, 1) < 0.3,
        )


def check_against_a_growing_state(live, run, state, count):
    growing = None
    for frame in frames(count):
        (actual, state), (expected, growing) = run(*frame, state), live(*frame, growing)
        assert_close(actual, expected, 1e-4)


def test_one_compiled_graph_serves_a_whole_stream_and_reads_no_value():
    live, graphs = Live(), []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(live, fullgraph=True, backend=keep)
    check_against_a_growing_state(
        live, compiled, live.model.empty_state(2, 3, frames=8, context_length=8), 30
    )
    (graph,) = graphs
    assert not any(word in graph.code for word in ("nonzero", ".item()", "check_clock", "compare_clocks"))


def test_an_exported_step_survives_saving():
    live = Live()
    state, file = live.model.empty_state(2, 3, frames=8, context_length=8), io.BytesIO()
    program = torch.export.export(live, (*next(frames(1)), state))
    program.example_inputs = None
    torch.export.save(program, file)
    file.seek(0)
    check_against_a_growing_state(live, torch.export.load(file).module(), state, 30)


def test_200_frames_in_onnx_runtime():
    onnxruntime = pytest.importorskip("onnxruntime")
    live = Live()
    live.model.blocks.pop(1)
    state = live.model.empty_state(2, 3, frames=8, context_length=8)
    exported = torch.onnx.export(live, (*next(frames(1)), state), verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())

    def run(*inputs):
        arrays = [tensor.numpy() for tensor in (*inputs[:-1], *inputs[-1])]
        results = session.run(
            None, dict(zip([each.name for each in session.get_inputs()], arrays, strict=True))
        )
        y, *state = map(torch.from_numpy, results)
        return y, state

    check_against_a_growing_state(live, run, state.tensors(), 200)


@pytest.mark.parametrize(("sizes", "name"), [((7, 8), "frames=7"), ((8, 1), "context_length=1")])
def test_a_state_that_is_too_small_is_an_error_or_nan(sizes, name):
    live = Live()
    state = live.model.empty_state(2, 3, frames=sizes[0], context_length=sizes[1])
    stream = [(x, mask | True, times, event, happened) for x, mask, times, event, happened in frames(30)]
    exported, growing, fixed = torch.export.export(live, (*stream[0], state)).module(), None, state
    for frame in stream:
        (actual, fixed), (expected, growing) = exported(*frame, fixed), live(*frame, growing)
        assert_close(actual[~actual.isnan()], expected[~actual.isnan()], 1e-4)
    assert actual.isnan().all()
    assert exported(*stream[0], fixed.reset())[0].isfinite().all()
    with pytest.raises(ValueError, match=f"state is too small: .* {name}"):
        check_against_a_growing_state(live, live, state, 200)


def test_an_exported_step_gives_nan_for_a_clock_that_goes_back():
    live, (first, second) = Live(), frames(2)
    state = live.model.empty_state(2, 3, frames=8, context_length=8)
    exported = torch.export.export(live, (*first, state)).module()
    assert exported(*first, exported(*second, state)[1])[0].isnan().all()


def test_selecting_resetting_a_map_and_pairs():
    model = af.AxialTransformer(
        8, 2, 1, context_dim=4, window=af.Window(2, 0), context_window=af.Window(), rotary=ROTARY, pair_dim=3
    )
    x, road_map, states = torch.randn(2, 4, 3, 8), torch.randn(2, 5, 4), []
    pairs = {
        f"{role}_pairs": some_pairs((3, 1, 3, 5), 0.6, 3, torch.float32) for role in ("temporal", "context")
    }
    for state in (None, model.empty_state(2, 3, frames=3, context_length=5)):
        states.append(model.step(x, state, road_map)[1].select([1, 1, 0]).reset(clip=0, agent=2))
    x = torch.randn(3, 1, 3, 8)
    assert_close(*(model.step(x, state, **pairs)[0] for state in states), 1e-5)
    with pytest.raises(ValueError, match="context is needed"):
        model.step(x, states[1].reset(clip=1))


def test_what_a_state_of_fixed_size_cannot_hold_is_refused():
    model, x = Live().model, torch.randn(2, 1, 3, 8)
    state = model.empty_state(2, 3, frames=8, context_length=8)
    with pytest.raises(ValueError, match="that all agents share"):
        model.step(x, state, torch.randn(2, 1, 3, 4), context_times=torch.tensor([0]))
    with pytest.raises(ValueError, match=r"within 2\*\*53"):
        model.step(x, state, times=torch.tensor([1_700_000_000 * 10**9]))
    with pytest.raises(ValueError, match="in the same dtype as before"):
        model.step(x, model.step(x, state, times=torch.tensor([0.5]))[1])
    with pytest.raises(ValueError, match="exports only with a state of fixed size"):
        torch.export.export(Live(), (*next(frames(1)), None))
    with pytest.raises(ValueError, match="frames must be a positive integer"):
        model.empty_state(2, 3, frames=0)
