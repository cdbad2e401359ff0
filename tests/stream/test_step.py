"""``step`` equals one causal pass, on bounded state that the caller owns."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import axialformer as af
from tests.support.cases import (
    BACKENDS,
    DEVICE,
    ROTARY,
    assert_close,
    cases,
    cast,
    differentiate,
    on_backend,
    precision,
    running,
)
from tests.support.streams import chunkings, streamed


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_chunking_equals_one_pass(backend):
    slow = backend == "triton"
    if slow:
        pytest.importorskip("triton")

    @settings(max_examples=4 if slow else settings().max_examples // (1 if backend == BACKENDS[0] else 3))
    @given(
        cases("stack", causal=True, head_dim=16, longest=3 if slow else 26),
        st.booleans(),
        st.data(),
    )
    def check(case, early, data):
        chunks = data.draw(chunkings(case.inputs["x"].shape[1]))
        dtype, tolerance = precision(backend)
        model = on_backend(case.module, backend).to(DEVICE, dtype).eval()
        with running(backend):
            assert_close(streamed(model, chunks, early, **cast(case.inputs, dtype)), case.run(), tolerance)

    check()


@settings(max_examples=20)
@given(case=cases("stack", causal=True), data=st.data())
def test_gradients_flow_through_the_state_in_train_mode(case, data):
    model, chunks = case.module.train(), data.draw(chunkings(case.inputs["x"].shape[1]))
    actual = differentiate(lambda **inputs: streamed(model, chunks, False, **inputs), model, case.inputs)
    assert_close(actual, differentiate(model, model, case.inputs))


@pytest.fixture
def model():
    window = af.Window(past=6, future=0)
    return af.AxialTransformer(
        8, 2, 2, context_dim=8, window=window, context_window=window, rotary=ROTARY
    ).eval()


def frame(time, batch=2):
    """One frame of three agents, and one event just before it."""
    return {
        "x": torch.randn(batch, 1, 3, 8),
        "times": torch.full((batch, 1), float(time)),
        "context": torch.randn(batch, 1, 8),
        "context_times": torch.full((batch, 1), time - 0.5),
    }


def feed(model, state, frames):
    outputs = []
    for each in frames:
        y, state = model.step(state=state, **each)
        outputs.append(y)
    return torch.cat(outputs, 1), state


def test_the_state_stays_bounded_and_holds_no_graph_even_while_a_clip_pauses(model):
    state, sizes = None, []
    for time in range(400):
        mask = torch.tensor([True, time < 10]).view(2, 1, 1)
        y, state = model.step(state=state, mask=mask, context_mask=mask[:, 0], **frame(time))
        sizes.append(state.nbytes)
    assert max(sizes[150:]) <= max(sizes[:150])
    assert not y.requires_grad


def test_an_old_state_can_be_continued_again(model):
    _, state = feed(model, None, map(frame, range(5)))
    untouched = copy.deepcopy(state)
    first, second = [frame(time) for time in range(5, 9)], [frame(time) for time in range(5, 9)]
    _, branch = feed(model, state, first[:2])
    assert_close(feed(model, state, second)[0], feed(model, copy.deepcopy(untouched), second)[0], 1e-6)
    assert_close(feed(model, branch, first[2:])[0], feed(model, untouched, first)[0][:, 2:], 1e-6)


def test_a_failed_call_leaves_the_state_usable(model):
    _, state = feed(model, None, map(frame, range(5)))
    following = frame(5)
    expected, _ = model.step(state=copy.deepcopy(state), **following)
    hook = model.blocks[1].feed_forward.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.step(state=state, **frame(5))
    hook.remove()
    assert_close(model.step(state=state, **following)[0], expected, 1e-6)


def test_resetting_a_clip_restarts_it_alone_even_after_nan(model):
    before, after = [frame(time) for time in range(50, 55)], [frame(time) for time in range(55, 60)]
    expected = feed(model, None, before + after)[0][0, 5:]
    before[-1]["x"][1] = before[-1]["context"][1] = math.nan
    for each in after:
        each["times"][1] -= 55
        each["context_times"][1] -= 55
    actual, _ = feed(model, feed(model, None, before)[1].reset(clip=1), after)
    assert_close(actual[0], expected, 1e-5)
    assert_close(actual[1], feed(model, None, after)[0][1], 1e-5)


@pytest.mark.parametrize("per_agent", [False, True])
@pytest.mark.parametrize("agent", [1, [1], torch.tensor([False, True, False])])
def test_a_reset_slot_is_like_a_new_agent_in_a_slot_of_its_own(model, per_agent, agent):
    x, events = torch.randn(1, 8, 3, 8), torch.randn((1, 2, 3, 8) if per_agent else (1, 2, 8))
    stamps = torch.tensor([[1, 2]])
    _, state = model.step(x[:, :4], None, events, context_times=stamps)
    actual, _ = model.step(x[:, 4:], state.reset(clip=0, agent=agent))

    mask = torch.ones(1, 8, 4, dtype=torch.bool)
    mask[:, 4:, 1] = mask[:, :4, 3] = False
    readable = (torch.arange(4) < (3 if per_agent else 4)).expand(1, 2, 4)
    events = events[:, :, [0, 1, 2, 1]] if per_agent else events
    expected = model(x[:, :, [0, 1, 2, 1]], events, mask=mask, context_mask=readable, context_times=stamps)
    assert_close(actual, expected[:, 4:, [0, 3, 2]], 1e-5)


def test_the_state_moves_pickles_and_crosses_grad_modes(model):
    frames = [frame(time) for time in range(6)]
    with torch.inference_mode():
        _, state = feed(model, None, frames[:3])
    expected = feed(model, None, frames)[0][:, 3:]
    for carried in (state, state.to(DEVICE).to("cpu"), state.detach(), pickle.loads(pickle.dumps(state))):
        assert_close(feed(model, carried, frames[3:])[0], expected, 1e-5)
    with pytest.raises(ValueError, match="state must be on cpu, like x, got meta"):
        model.step(state=state.to("meta"), **frames[3])


def test_detach_truncates_backpropagation(model):
    frames = [frame(0), frame(1)]
    first = frames[0]["x"].requires_grad_()
    _, state = feed(model.train(), None, frames[:1])
    for carried, reaches in ((state, True), (state.detach(), False)):
        (gradient,) = torch.autograd.grad(
            feed(model, carried, frames[1:])[0].square().sum(), first, allow_unused=True
        )
        assert (gradient is not None) == reaches


def test_a_late_event_is_read_from_when_it_arrives():
    block = af.AxialBlock(8, cross=af.CrossAttention(8, 2, window=af.CAUSAL)).eval()
    x, event, stamp = torch.randn(1, 4, 2, 8), torch.randn(1, 1, 8), torch.tensor([[0]])
    _, state = block.step(x[:, :2], None)
    assert_close(
        block.step(x[:, 2:], state, event, context_times=stamp)[0],
        block(x, event, context_times=stamp)[:, 2:],
        1e-6,
    )


@pytest.mark.parametrize("rotary", [None, ROTARY])
def test_a_map_is_given_once_at_the_start(rotary):
    model = af.AxialTransformer(
        8, 2, 2, context_dim=8, window=af.CAUSAL, context_window=af.Window(), rotary=rotary
    )
    x, road_map = torch.randn(1, 4, 2, 8), torch.randn(1, 3, 8)
    _, state = model.step(x[:, :2], None, road_map)
    assert_close(model.step(x[:, 2:], state)[0], model(x, road_map)[:, 2:], 1e-5)
    with pytest.raises(ValueError, match="context must come with its readers' first frames"):
        model.step(x[:, 2:], state, road_map)
    assert_close(model.step(x, state.reset(), -road_map)[0], model(x, -road_map), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "TemporalAttention with window=None reads all of the future"),
        ({"window": af.Window(2, 0.5)}, "reads 0.5 into the future"),
        (
            {"window": af.CAUSAL, "context_dim": 8, "context_window": af.Window(past=3)},
            "CrossAttention .* future",
        ),
    ],
)
def test_a_model_that_reads_the_future_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        af.AxialTransformer(8, 2, 1, **options).step(torch.randn(1, 1, 2, 8), None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"times": torch.tensor([4.0])},
            r"later than the last step's 4.0 in clip 0, got 4.0.*reset\(clip=0\)",
        ),
        ({"times": None}, "times must be torch.float32, like the stream so far, got None"),
        ({"x": torch.zeros(2, 1, 4, 8)}, "agents=3, like the stream so far, got batch=2 and agents=4"),
        ({"context_times": torch.tensor([[5]])}, "context_times must be torch.float32"),
        ({"state": torch.zeros(2, 1, 8)}, r"step\(x, state, context\)"),
        ({"state": "state"}, "state must be None or what the last step returned"),
    ],
)
def test_a_step_that_does_not_continue_the_stream_is_refused(model, change, message):
    _, state = feed(model, None, map(frame, range(5)))
    with pytest.raises((ValueError, TypeError), match=message):
        model.step(**{"state": state, **frame(5), **change})


def test_a_state_belongs_to_its_model_and_its_slots(model):
    _, state = feed(model, None, [frame(0)])
    with pytest.raises(ValueError, match="state comes from a model with other layers"):
        af.AxialTransformer(8, 2, 2, context_dim=8, window=af.CAUSAL).step(state=state, **frame(1))
    with pytest.raises(IndexError, match="agent must choose among 3 agents, got 3"):
        state.reset(agent=3)


@pytest.mark.parametrize("agents", [1, 3])
def test_resetting_a_slot_keeps_shared_context_whatever_came_since(agents):
    block = af.AxialBlock(8, cross=af.CrossAttention(8, 2, window=af.CAUSAL)).eval()
    x, event = torch.randn(1, 1, agents, 8), torch.randn(1, 1, 8)
    expected, state = block.step(x, None, event, context_times=torch.tensor([0]))
    _, state = block.step(x, state, torch.randn(1, 1, agents, 8), context_times=torch.tensor([1]))
    assert_close(block.step(x, state.reset(agent=torch.ones(1, agents, dtype=torch.bool)))[0], expected, 1e-6)


def test_a_reset_slot_takes_a_new_timeless_context():
    block = af.AxialBlock(8, cross=af.CrossAttention(8, 2)).eval()
    x, first, second = torch.randn(3, 1, 2, 2, 8)
    _, state = block.step(x, None, first)
    newcomer = torch.tensor([[[False, True]]])
    y, _ = block.step(x, state.reset(agent=1), second, context_mask=newcomer)
    assert_close(y, block(x, second.where(newcomer[..., None], first)), 1e-6)


def test_training_on_from_an_inference_state_reaches_every_parameter(model):
    with torch.inference_mode():
        _, state = feed(model, None, [frame(0)])
    model.train().step(torch.randn(2, 1, 3, 8), state, times=torch.tensor([1.0]))[0].sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_block_with_its_own_forward_refuses_to_stream(model):
    class Halved(af.AxialBlock):
        def forward(self, x, *arguments, **keywords):
            return super().forward(x, *arguments, **keywords) / 2

    model.blocks.append(Halved(8))
    with pytest.raises(TypeError, match="cannot stream: Halved has its own forward"):
        model.step(state=None, **frame(0))


@pytest.mark.parametrize("name", ["blocks.0", "blocks.0.temporal", "blocks.1.cross", "blocks.1.spatial", ""])
def test_a_hook_that_changes_a_result_does_so_in_a_step_too(model, name):
    x, events = (
        torch.randn(1, 5, 3, 8),
        {"context": torch.randn(1, 2, 8), "context_times": torch.tensor([[0, 3]])},
    )
    plain = model(x, **events)
    model.get_submodule(name).register_forward_hook(lambda _, __, y: y.flip(-1))
    assert not torch.allclose(model(x, **events), plain)
    assert_close(streamed(model, [2, 1, 2], False, x, **events), model(x, **events), 1e-5)


def test_a_hook_can_ask_for_the_weights_over_what_is_remembered(model):
    _, state = feed(model, None, map(frame, range(3)))
    weights = []
    model.blocks[0].temporal.register_forward_pre_hook(
        lambda layer, args, kwargs: weights.append(layer.attention_weights(*args, **kwargs)), with_kwargs=True
    )
    following = frame(3)
    assert_close(model.step(state=state, **following)[0], model.step(state=state, **following)[0], 0)
    assert_close(weights[0].sum(-1), torch.ones(2, 3, 2, 1), 1e-5)
    assert weights[0].shape[-1] == 4


def test_in_eval_mode_an_input_gets_its_gradient_and_the_state_holds_no_graph(model):
    past, z = torch.randn(1, 3, 3, 8), torch.randn(1, 1, 3, 8, requires_grad=True)
    y, state = model.step(z, model.step(past, None)[1])
    whole = model(torch.cat((past, z), 1), torch.zeros(1, 0, 8))[:, 3:]
    later, _ = model.step(torch.randn_like(z).requires_grad_(), state)  # writes beside what backward needs
    assert_close(*(torch.autograd.grad((z + each).square().sum(), z) for each in (y, whole)), 1e-5)
    assert torch.autograd.grad(later.sum(), z, allow_unused=True) == (None,)


@pytest.mark.parametrize("per_agent", [False, True])
def test_a_reset_stream_asks_for_its_map(per_agent):
    model = af.AxialTransformer(8, 2, 1, context_dim=8, window=af.CAUSAL, context_window=af.Window()).eval()
    x, road_map = torch.randn(2, 1, 3, 8), torch.randn((2, 4, 3, 8) if per_agent else (2, 4, 8))
    _, state = model.step(x, None, road_map)
    for mapless in (None, state.reset(clip=0), *[state.reset(clip=0, agent=1)] * per_agent):
        with pytest.raises(ValueError, match="context is needed, got None: clip 0"):
            model.step(x, mapless)
    second_alone = torch.tensor([False, True]).view(2, 1, 1)
    assert_close(
        model.step(x, state.reset(clip=0), mask=second_alone)[0][1], model.step(x, state)[0][1], 1e-5
    )


def test_threads_can_continue_one_state(model):
    _, state = feed(model, None, map(frame, range(3)))
    futures = [[frame(time) for time in range(3, 6)] for _ in range(8)]
    expected = [feed(model, copy.deepcopy(state), each)[0] for each in futures]
    with ThreadPoolExecutor(8) as pool:
        for _ in range(5):
            shared = copy.deepcopy(state)
            assert_close([y for y, _ in pool.map(partial(feed, model, shared), futures)], expected, 1e-5)


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
def test_one_nan_lasts_as_long_as_the_windows_while_another_clip_pauses(backend):
    model = af.AxialTransformer(8, 2, 2, window=af.Window(5, 0), backend=backend).eval()
    x, state, spoiled = torch.randn(2, 60, 3, 8), None, []
    x[0, 10, 0] = math.nan
    for time, each in enumerate(x.split(1, 1)):
        y, state = model.step(each, state, mask=torch.tensor([True, time < 8]).view(2, 1, 1))
        spoiled += [time] * bool(y.isnan().any())
    assert spoiled == list(range(10, 21))


def test_a_coarse_clock_is_refused_frame_by_frame_as_it_is_in_one_pass(model):
    def run(start):
        state = None
        for time in start + torch.arange(5) / 25:
            _, state = model.step(torch.randn(1, 1, 3, 8), state, times=time[None])

    run(5400)
    with pytest.raises(ValueError, match="float32 is too coarse"):
        run(200_000)


def test_selected_clips_continue_their_own_pasts_and_share_them(model):
    history, choice = [frame(time) for time in range(5)], [1, 0, 1, 1]
    _, state = feed(model, None, history)
    future = [frame(time, batch=4) for time in range(5, 14)]
    repeated = [{name: value[choice] for name, value in each.items()} for each in history]
    assert state.select(choice).nbytes == state.nbytes
    assert_close(
        feed(model, state.select(choice), future)[0], feed(model, None, repeated + future)[0][:, 5:], 1e-5
    )
    assert repr(state.select(torch.tensor([False, True]))).startswith("StreamState(batch=1,")
    with pytest.raises(IndexError, match="clips must choose among 2 clips, got"):
        state.select([2])


def test_gradients_of_selected_clips_add_up_in_their_past(model):
    past, future = torch.randn(1, 4, 3, 8, requires_grad=True), torch.randn(6, 2, 3, 8)
    y, _ = model.train().step(future, model.step(past, None)[1].select([0] * 6))
    whole = model(torch.cat((past.expand(6, -1, -1, -1), future), 1), torch.zeros(6, 0, 8))[:, 4:]
    assert_close(*(torch.autograd.grad(each[..., 0].sum(), past) for each in (y, whole)), 1e-5)


@pytest.mark.parametrize("kind", ["temporal", "cross"])
@settings(max_examples=15)
@given(data=st.data())
def test_a_layer_streams_on_its_own(kind, data):
    case = data.draw(cases(kind, causal=True))
    chunks = data.draw(chunkings(case.inputs["x"].shape[1]))
    assert_close(streamed(case.module, chunks, False, **case.inputs), case.run())


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **keywords):
        return 2 * self.inner(*arguments, **keywords)

    def step(self, *arguments, **keywords):
        y, state = self.inner.step(*arguments, **keywords)
        return 2 * y, state


@pytest.mark.parametrize("name", ["blocks.0.temporal", "blocks.1.cross", "blocks.1"])
def test_a_wrapper_with_a_step_streams_in_a_stack(model, name):
    model.set_submodule(name, Doubled(model.get_submodule(name)))
    x, events = (
        torch.randn(2, 5, 3, 8),
        {"context": torch.randn(2, 2, 8), "context_times": torch.tensor([[0, 2]] * 2)},
    )
    expected = model(x, **events)
    assert_close(streamed(model, [2, 1, 2], False, x, **events), expected, 1e-5)
    _, state = model.step(x[:, :3], None, **events)
    assert_close(model.step(x[1:, 3:], state.select([1]).detach().to("cpu"))[0], expected[1:, 3:], 1e-5)
    assert_close(model.step(x, state.reset(), **events)[0], expected, 1e-5)


def test_a_subclass_with_its_own_forward_needs_its_own_step():
    class Halved(af.TemporalAttention):
        def forward(self, x):
            return super().forward(x) / 2

    class Streaming(Halved):
        def step(self, x, state):
            y, state = super().step(x, state)
            return y / 2, state

    x, layer = torch.randn(1, 3, 2, 8), Streaming(8, 2, window=af.CAUSAL)
    assert_close(layer.step(x, None)[0], layer(x), 1e-6)
    with pytest.raises(TypeError, match="Halved has its own forward, but no step"):
        Halved(8, 2, window=af.CAUSAL).step(x, None)
