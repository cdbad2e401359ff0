"""Symmetries of the whole soccer models, and what their inputs may depend on."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from axialformer import RotaryTime
from examples.soccer.evaluation import reconstruct
from examples.soccer.events import Events
from examples.soccer.features import EVENT_DIM, TOKEN_DIM, encode
from examples.soccer.inputs import Inputs, collate, cut_window
from examples.soccer.models import STT, Architecture, Event2Tracking
from examples.soccer.storage import load_match
from examples.soccer.task import make_task
from examples.soccer.training import Recipe, distance_loss, train

TINY = Architecture(dim=8, ff_dim=16, num_heads=2, depth=2)
ROTARY = replace(TINY, rotary=RotaryTime(min_period=1, max_period=60))
seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)


def build(name, architecture=ROTARY):
    torch.manual_seed(0)
    return (
        STT(TOKEN_DIM, architecture) if name == "STT" else Event2Tracking(TOKEN_DIM, EVENT_DIM, architecture)
    )


@pytest.fixture(scope="module", params=["STT", "Event2Tracking"])
def name(request):
    return request.param


@pytest.fixture(scope="module", params=[TINY, ROTARY], ids=["timestamps", "rotary"])
def model(name, request):
    return build(name, request.param).double()


@pytest.fixture(scope="module")
def passage():
    """Two minutes of the real match, with a substitution."""
    return load_match()[0].cut(slice(10300, 10900))


@pytest.fixture(scope="module")
def task(passage):
    return make_task(passage, np.random.default_rng(0))


@st.composite
def windows(draw, agents=5):
    """A batch of one, with absent agents and between zero and five events."""
    frames, length = draw(st.integers(1, 6)), draw(st.integers(0, 5))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def uniform(*shape):
        return torch.rand(1, *shape, generator=generator, dtype=torch.float64)

    return Inputs(
        tokens=uniform(frames, agents, TOKEN_DIM),
        mask=uniform(frames, agents) < 0.8,
        times=uniform(frames).cumsum(1),
        anchors=uniform(frames, agents, 2),
        scales=uniform(frames, agents),
        events=uniform(length, EVENT_DIM),
        event_mask=uniform(length) < 0.8,
        event_times=uniform(length) * frames,
    )


def change(inputs, names, function):
    return replace(inputs, **{name: function(getattr(inputs, name)) for name in names.split()})


@seeded
@given(inputs=windows(), order=st.permutations(range(5)))
def test_permuting_agents_permutes_the_output(model, inputs, order):
    permuted = change(inputs, "tokens mask anchors scales", lambda tensor: tensor[:, :, order])
    assert_close(model(permuted), model(inputs)[:, :, order])


@seeded
@given(inputs=windows(), data=st.data())
def test_the_order_of_events_changes_nothing(model, inputs, data):
    order = data.draw(st.permutations(range(inputs.events.shape[1])))
    shuffled = change(inputs, "events event_mask event_times", lambda tensor: tensor[:, order])
    assert_close(model(shuffled), model(inputs))


@seeded
@given(batch=st.lists(windows(), min_size=2, max_size=3))
def test_padding_and_batch_neighbours_change_nothing(model, batch):
    for together, window in zip(model(collate(batch)), batch, strict=True):
        alone = model(window)[0]
        assert_close(together[: len(alone)], alone)


@seeded
@given(inputs=windows())
def test_what_is_masked_changes_no_output_or_gradient(model, inputs):
    def output_and_gradients(inputs):
        output = model(inputs)
        return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))

    poisoned = change(inputs, "tokens anchors scales events event_times", torch.clone)
    for tensor in poisoned.tokens, poisoned.anchors, poisoned.scales:
        tensor[~inputs.mask] = torch.nan
    for tensor in poisoned.events, poisoned.event_times:
        tensor[~inputs.event_mask] = torch.nan
    assert_close(output_and_gradients(poisoned), output_and_gradients(inputs))


def test_only_event2tracking_reads_events(name, task):
    model, inputs = build(name), cut_window(encode(task.visible, task.events), slice(0, 100))
    nothing = Events(*(array[:0] for array in vars(task.events).values()))
    without = model(cut_window(encode(task.visible, nothing), slice(0, 100)))
    assert without.isfinite().all()
    assert torch.equal(without, model(inputs)) == (name == "STT")


def test_equivariance_holds_from_detections_to_positions(name, task):
    order = np.random.default_rng(0).permutation(len(task.visible.roles))
    shuffled = change(task.visible, "positions on_pitch", lambda array: array[:, order])
    shuffled = change(shuffled, "roles sides shirts", lambda array: array[order])
    events = replace(task.events, agents=np.argsort(order)[task.events.agents])
    model = build(name)
    expected = reconstruct(model, encode(task.visible, task.events), 50)[:, order]
    assert_close(reconstruct(model, encode(shuffled, events), 50), expected, atol=1e-2, rtol=0)


def test_reconstruction_keeps_the_sightings(name, task):
    positions = reconstruct(build(name), encode(task.visible, task.events), 70)
    assert np.isfinite(positions).all()
    assert_close(positions[task.visible.seen], task.visible.positions[task.visible.seen])


def test_hidden_detections_do_not_reach_the_inputs(passage, task, monkeypatch):
    """Move every hidden player further out of view and delete the ball. With the camera's path and
    the blurred events held fixed, the inputs must stay the same."""
    aim = task.camera.aim
    across_view = np.stack([np.cos(aim), -np.sin(aim)], axis=-1)[:, None]
    offsets = np.nan_to_num(task.hidden.positions - task.camera.outline(0)[0])
    outwards = np.sign((offsets * across_view).sum(axis=-1, keepdims=True)) * across_view
    moved = passage.positions + (5 * outwards * task.hidden.seen[..., None]).astype(np.float32)
    other_truth = replace(passage, positions=moved).keep(~passage.is_ball)

    monkeypatch.setattr("examples.soccer.task.follow_players", lambda *_: task.camera)
    monkeypatch.setattr("examples.soccer.task.blur", lambda *_: task.events)
    other = make_task(other_truth, np.random.default_rng(0))
    assert_close(
        vars(encode(other.visible, other.events)), vars(encode(task.visible, task.events)), atol=0, rtol=0
    )


def test_defaults_are_the_papers_sizes():
    model = Event2Tracking(TOKEN_DIM, EVENT_DIM)
    feed_forward_layers = [weight for weight in model.parameters() if weight.shape == (512, 128)]
    assert len(feed_forward_layers) == 4 + 4


def test_loss_weighs_agents_and_skips_missing_targets():
    targets = torch.tensor([[3.0, 4.0], [torch.nan, torch.nan], [0.0, 1.0]])
    assert distance_loss(torch.zeros(3, 2), targets, torch.tensor([1.0, 1.0, 3.0])) == (5 + 3 * 1) / 4


def test_training_is_reproducible_and_depends_on_the_seed(passage):
    def weights_after_training(seed):
        model = build("Event2Tracking")
        train(model, passage, Recipe(2, 2, 10, 1e-2, 4), seed)
        return torch.nn.utils.parameters_to_vector(model.parameters())

    assert torch.equal(weights_after_training(0), weights_after_training(0))
    assert not torch.equal(weights_after_training(0), weights_after_training(1))
