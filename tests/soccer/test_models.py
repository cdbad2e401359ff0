"""Symmetries of the whole soccer models, and what their inputs may depend on."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from axialformer import collate
from examples.soccer.features import EVENT_DIM, TOKEN_DIM, encode
from examples.soccer.inference import reconstruct
from examples.soccer.inputs import Inputs
from examples.soccer.models import Architecture
from examples.soccer.recipes import RECIPES, SYSTEMS
from examples.soccer.storage import load_match
from examples.soccer.task import NARROW, make_task
from examples.soccer.tracking import NO_EVENTS

TINY = Architecture(dim=8, ff_dim=16, num_heads=2, depth=2, event_depth=2)
ROTARY = replace(TINY, reach=2, proximity=True, radius=True)
seeded = settings(max_examples=10, deadline=None, derandomize=True, database=None)


def recipe_of(name, architecture=ROTARY):
    torch.manual_seed(0)
    return replace(RECIPES["demo"], system=name, architecture=architecture, window=10)


@pytest.fixture(scope="module", params=SYSTEMS)
def name(request):
    return request.param


@pytest.fixture(scope="module", params=[TINY, ROTARY], ids=["timestamps", "rotary"])
def model(name, request):
    return recipe_of(name, request.param).build().double()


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
        event_times=uniform(length).sort().values * frames,
    )


def change(inputs, names, function):
    changed = {name: function(getattr(inputs, name)) for name in names.split()}
    return inputs._replace(**changed) if isinstance(inputs, Inputs) else replace(inputs, **changed)


@seeded
@given(inputs=windows(), order=st.permutations(range(5)))
def test_permuting_agents_permutes_the_output(model, inputs, order):
    permuted = change(inputs, "tokens mask anchors scales", lambda tensor: tensor[:, :, order])
    assert_close(model(permuted), model(inputs)[:, :, order])


@seeded
@given(inputs=windows(), data=st.data())
def test_the_order_of_events_changes_nothing(inputs, data):
    model = recipe_of("event2tracking", TINY).build().double()
    order = data.draw(st.permutations(range(inputs.events.shape[1])))
    shuffled = change(inputs, "events event_mask event_times", lambda tensor: tensor[:, order])
    assert_close(model(shuffled), model(inputs))


@seeded
@given(batch=st.lists(windows(), min_size=2, max_size=3))
def test_padding_and_batch_neighbours_change_nothing(model, batch):
    clips = [Inputs(*(tensor[0] for tensor in window)) for window in batch]
    for together, window in zip(model(collate(clips)), batch, strict=True):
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
    recipe = recipe_of(name)
    model = recipe.build()
    given, without = (reconstruct(model, recipe, task.visible, events) for events in (task.events, NO_EVENTS))
    assert np.isfinite(without).all()
    assert np.array_equal(without, given) == (name != "event2tracking")


def test_equivariance_holds_from_detections_to_positions(task):
    order = np.random.default_rng(0).permutation(len(task.visible.roles))
    shuffled = change(task.visible, "positions on_pitch", lambda array: array[:, order])
    shuffled = change(shuffled, "roles sides shirts", lambda array: array[order])
    events = replace(task.events, agents=np.argsort(order)[task.events.agents])
    recipe = recipe_of("event2tracking")
    model = recipe.build()
    expected = reconstruct(model, recipe, task.visible, task.events)[:, order]
    assert_close(reconstruct(model, recipe, shuffled, events), expected, atol=1e-2, rtol=0)


def test_windows_fade_into_one_another(task):
    class Drifting(torch.nn.Linear):
        """Walks 10 m in each window, so that a plain join would jump back by as much."""

        def forward(self, inputs):
            return inputs.times[..., None, None].float().expand_as(inputs.anchors)

    recipe = replace(RECIPES["paper"], window=10)
    track = reconstruct(Drifting(1, 1), recipe, task.visible, task.events)[:, -1, 0]
    assert np.abs(np.diff(track)).max() < 0.05 * np.ptp(track)


def test_hidden_detections_do_not_reach_the_inputs(passage, task, monkeypatch):
    """Move every hidden player further out of view and delete the ball. With the camera's path and
    the blurred events held fixed, the inputs must stay the same."""
    axes = NARROW.follow(passage.keep(~passage.is_ball), np.random.default_rng(0))
    outwards = np.nan_to_num(task.answers.positions - task.view.mean(axis=1, keepdims=True))
    other_truth = replace(passage, positions=passage.positions + np.float32(0.2 * outwards))
    other_truth = other_truth.keep(~passage.is_ball)

    monkeypatch.setattr(type(NARROW), "follow", lambda *_: axes)
    monkeypatch.setattr("examples.soccer.task.blur", lambda *_: task.events)
    other = make_task(other_truth, np.random.default_rng(0))
    assert_close(encode(other.visible, other.events), encode(task.visible, task.events), atol=0, rtol=0)
