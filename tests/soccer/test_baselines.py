"""What the independent Transformer and the Graph Imputer may read."""

import pytest
import torch
from torch.testing import assert_close

from examples.soccer.inputs import cut_window
from examples.soccer.models import Architecture
from examples.soccer.paper.baselines import GraphImputer, IndependentTransformer
from examples.soccer.paper.features import FORMATIONS, TOKEN_DIM, encode
from tests.support.soccer_files import simulated

TINY = Architecture(dim=16, ff_dim=16, num_heads=2, depth=1)


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return cut_window(encode(simulated().visible, simulated().events), slice(0, 7))


def reach(model, inputs):
    """Which tokens, (time, agents), the position of agent 0 in frame 3 depends on."""
    tokens = inputs.tokens.clone().requires_grad_()
    model(inputs._replace(tokens=tokens))[0, 3, 0].sum().backward()
    return tokens.grad[0].any(dim=-1)


def test_the_independent_transformer_reads_one_whole_track(inputs):
    read = reach(IndependentTransformer(TOKEN_DIM, TINY), inputs)
    assert read[:, 0].all()
    assert not read[:, 1:].any()


def test_the_graph_imputers_messages_pass_between_players_from_past_and_future(inputs):
    model = GraphImputer(TOKEN_DIM, TINY)
    assert reach(model, inputs).all()
    assert reach(model.forwards, inputs)[:4].all()
    assert not reach(model.forwards, inputs)[4:].any()


def test_the_graph_imputer_averages_the_two_directions(inputs):
    model = GraphImputer(TOKEN_DIM, TINY)
    backwards = model.backwards(inputs._replace(tokens=inputs.tokens.flip(1))).flip(1)
    assert_close(model(inputs), (model.forwards(inputs) + backwards) / 2)


def test_formations_come_from_the_roles(inputs):
    formations = inputs.tokens[0, 0, :, -len(FORMATIONS) - 1 :].argmax(dim=-1)
    roles, sides = simulated().visible.roles, simulated().visible.sides
    for side in -1, 1:
        [formation] = formations[sides == side].unique()
        assert FORMATIONS[formation].tolist() == [(roles[sides == side] == role).sum() for role in (2, 3, 4)]
