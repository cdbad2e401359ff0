"""Listed pairs and their features, in every layer, and the ways to list them."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import axialformer as af
from tests.support import oracle
from tests.support.cases import (
    BACKENDS,
    DEVICE,
    KINDS,
    assert_close,
    cast,
    differentiate,
    module_by_module,
    on_backend,
    paired_cases,
    precision,
    some_pairs,
)
from tests.support.parts import LowRank, example, stack
from tests.support.streams import chunkings, pairs_within, streamed
from tests.support.watching import Watch, saved_bytes

ROUTES = (BACKENDS[0], "reference", "hooked", "triton")


def on_route(module, route):
    backend = BACKENDS[0] if route == "hooked" else route
    dtype, tolerance = precision(backend)
    module = on_backend(module, backend).to(DEVICE, dtype)
    return module_by_module(module) if route == "hooked" else module, dtype, tolerance


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients(kind, route):
    slow = route == "triton"

    @settings(max_examples=3 if slow else settings().max_examples // 2)
    @given(
        st.one_of(
            [paired_cases(kind, head_dim=size, longest=3 if slow else 9) for size in (16, 18 if slow else 6)]
        )
    )
    def check(case):
        expected = differentiate(partial(oracle.forward, case.module), case.module, case.inputs)
        module, dtype, tolerance = on_route(case.module, route)
        assert_close(differentiate(module, module, cast(case.inputs, dtype)), expected, tolerance)

    check()


@pytest.mark.parametrize("threads", [1, 3])
def test_many_heads_wide_features_and_long_lists(threads):
    exact = af.CrossAttention(72, 18, context_dim=5, pair_dim=70, pair_norm=nn.LayerNorm(70)).double()
    inputs = {
        "x": torch.randn(2, 7, 9, 72),
        "context": torch.randn(2, 90, 5),
        "pairs": some_pairs((2, 7, 9, 90), 0.8, 70),
    }
    expected = differentiate(partial(oracle.forward, exact), exact, cast(inputs, torch.float64, "cpu"))
    layer, before = exact.to(DEVICE, torch.float32), torch.get_num_threads()
    torch.set_num_threads(threads)
    actual = differentiate(layer, layer, cast(inputs, torch.float32))
    torch.set_num_threads(before)
    assert_close(actual, expected, 2e-4)


@pytest.mark.parametrize("kind", KINDS[:3])
@settings(max_examples=15)
@given(data=st.data())
def test_attention_weights(kind, data):
    case = data.draw(paired_cases(kind))
    assert_close(
        case.module.attention_weights(**case.inputs), oracle.attention(case.module, **case.inputs)[1]
    )


@pytest.mark.parametrize("route", ROUTES)
def test_order_changes_nothing_and_nan_reaches_only_those_who_read_it(route):
    layer, dtype, _ = on_route(af.SpatialAttention(16, 1, pair_dim=3), route)
    x, pairs = torch.randn(1, 2, 6, 16), some_pairs((1, 2, 6, 6), 0.4, 3)

    def run(x, pairs):
        return layer(**cast({"x": x, "pairs": pairs}, dtype)).cpu()

    expected = run(x, pairs)
    assert_close(run(x, af.Pairs(*(column.flip(0) for column in pairs))), expected, 1e-6)
    x[0, 0, 2] = pairs.features[0] = math.nan
    hit = (pairs.time == 0) & ((pairs.other == 2) | (pairs.agent == 2)) | (torch.arange(len(pairs.time)) == 0)
    reached = torch.zeros(1, 2, 6, dtype=torch.bool).index_put(
        [column[hit] for column in pairs[:3]], torch.tensor(True)
    )
    actual = run(x, pairs)
    assert actual[reached].isnan().all()
    assert_close(actual[~reached], expected[~reached], 1e-6)


@pytest.mark.parametrize("route", [each for each in ROUTES if each != "hooked"])
def test_dropout_has_its_rate_and_backward_drops_the_same(route):
    layer = af.CrossAttention(32, 2, context_dim=1, pair_dim=16, dropout=0.25, bias=False)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    nn.init.eye_(layer.out_proj.weight)
    layer.pair_proj.weight.data.view(2, 2, 16, 16)[:, 1] = torch.eye(16)  # so the result is the weights
    layer, dtype, _ = on_route(layer, route)
    pairs = some_pairs((1, 6, 8, 16), 1)
    inputs = {
        "x": torch.ones(1, 6, 8, 32),
        "context": torch.ones(1, 16, 1),
        "pairs": pairs.with_features(torch.eye(16)[pairs.other]),
    }
    inputs = cast(inputs, dtype)
    features = inputs["pairs"].features.requires_grad_()
    weights = layer(**inputs)
    assert_close(weights.unique(), torch.tensor([0, 1 / 12]), 1e-5)
    assert weights.ne(0).float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert not torch.equal(weights[..., :16], weights[..., 16:])
    weights.sum().backward()
    assert_close(features.grad[:, 0], weights.unflatten(3, (2, 16)).sum(3)[pairs[:4]], 1e-5)


class Gate(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.to_gate, self.to_self = nn.Linear(2 * dim, dim), nn.Linear(dim, dim)

    def forward(self, mixed, x):
        return mixed + self.to_gate(torch.cat((mixed, x), 1)).sigmoid() * (self.to_self(x) - mixed)


def test_a_qcnet_layer_equals_its_edge_list():
    layer = af.SpatialAttention(32, 4, pair_dim=32, pair_norm=nn.LayerNorm(32), gate=Gate(32))
    block = af.AxialBlock(
        32, spatial=layer, feed_forward=nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
    )
    pairs = af.Pairs.near(100 * torch.rand(2, 5, 12, 2), radius=50)

    def edge_list(x, spatial_pairs):
        batch, time, agent, other, features = spatial_pairs
        reader, read = ((batch * 5 + time) * 12 + each for each in (agent, other))
        tokens = block.spatial_norm(x).flatten(0, 2)
        query, key, value = layer.qkv_proj(tokens).view(-1, 4, 3, 8).unbind(2)
        to_key, to_value = layer.pair_proj(layer.pair_norm(features)).view(-1, 4, 2, 8).unbind(2)
        powers = ((query[reader] * (key[read] + to_key)).sum(2, keepdim=True) / 8**0.5).exp()
        messages = (
            powers / torch.zeros(120, 4, 1).index_add(0, reader, powers)[reader] * (value[read] + to_value)
        )
        mixed = torch.zeros(120, 4, 8).index_add(0, reader, messages).flatten(1)
        x = x + layer.out_proj(layer.gate(mixed, tokens)).view_as(x)
        return x + block.feed_forward(block.feed_forward_norm(x))

    inputs = {
        "x": torch.randn(2, 5, 12, 32),
        "spatial_pairs": pairs.with_features(torch.randn(len(pairs.time), 32)),
    }
    assert_close(differentiate(block, block, inputs), differentiate(edge_list, block, inputs), 1e-5)


def test_no_pair_is_projected_or_stored_unless_an_adapter_asks():
    layer, x = af.SpatialAttention(32, 4, pair_dim=8), torch.randn(1, 4, 60, 32)
    pairs = some_pairs((1, 4, 60, 60), 0.9, 8, torch.float32)
    with Watch() as watched:
        saved = saved_bytes(lambda: layer(x, pairs=pairs))
    assert watched.largest < 8 * len(pairs.time)
    assert saved < 2 * pairs.features.nbytes + 6 * x.nbytes
    expected, layer.pair_proj = layer(x, pairs=pairs), LowRank(layer.pair_proj)
    assert not torch.allclose(layer(x, pairs=pairs), expected, atol=1e-3)


@settings(max_examples=25)
@given(case=paired_cases("stack", causal=True, longest=12), data=st.data())
def test_a_stream_equals_one_pass(case, data):
    case.inputs.pop("context_pairs", None)
    assert_close(
        streamed(case.module, data.draw(chunkings(case.inputs["x"].shape[1])), False, **case.inputs),
        case.run(),
    )


def test_context_pairs_count_a_streams_items_from_its_start():
    layer = af.CrossAttention(8, 2, window=af.Window(3, 0), pair_dim=3)
    x, events, stamps = torch.randn(2, 6, 3, 8), torch.randn(2, 6, 8), torch.tensor([1, 0, 3, 2, 5, 4])
    pairs, state, outputs = some_pairs((2, 6, 3, 6), 0.7, 3, torch.float32), None, []
    for new in (slice(0, 2), slice(2, 4), slice(4, 6)):
        y, state = layer.step(
            x[:, new],
            state,
            events[:, new],
            context_times=stamps[new],
            pairs=pairs_within(pairs, new, new.stop),
        )
        outputs.append(y)
    assert_close(torch.cat(outputs, 1), layer(x, events, context_times=stamps, pairs=pairs), 1e-5)
    with pytest.raises(IndexError, match=r"other must be at least 0 and below 6, got 6"):
        layer.step(x[:, :1], state, pairs=af.Pairs(*torch.tensor([[0], [0], [0], [6]])))


def with_pairs(*sizes):
    inputs = example(*sizes)
    grid = inputs["mask"].shape
    others = {"temporal": grid[1], "spatial": grid[2], "context": inputs["context"].shape[1]}
    return inputs | {
        f"{role}_pairs": some_pairs((*grid, size), 0.6, 3, torch.float32) for role, size in others.items()
    }


def test_compiled_and_checkpointed():
    torch.compiler.reset()
    model = stack(pair_dim=3, checkpoint=True)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, sizes in enumerate([(2, 5, 4, 7), (3, 9, 6, 2)]):
        inputs = with_pairs(*sizes)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(differentiate(compiled, model, inputs), differentiate(model, model, inputs), 1e-4)
    inputs["spatial_pairs"].other[0] = 6
    with pytest.raises(IndexError, match="below 6, got 6"):
        differentiate(compiled, model, inputs)


def test_exported_with_nan_for_pairs_that_would_be_refused():
    model, inputs = stack(pair_dim=3).eval(), with_pairs()
    exported = torch.export.export(model, (), inputs).module()
    assert_close(exported(**inputs), model(**inputs), 1e-4)
    inputs["spatial_pairs"].other[0] = -1
    assert exported(**inputs).isnan().any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agent": [0, 3]}, r"agent must be at least 0 and below 3, got 3 in pair 1: .* = \(0, 1, 3, 2\)"),
        ({"other": [-1, 2]}, "other must be at least 0 and below 3, got -1 in pair 0"),
        (
            {"time": [1, 1], "other": [2, 2]},
            r"lists \(batch, time, agent, other\) = \(0, 1, 0, 2\) more than once",
        ),
        ({"time": [0.0, 1]}, "time must be a tensor of torch.int64, got torch.float32"),
        ({"other": [0]}, "other must have the 2 entries"),
        ({"features": [[1.0]]}, r"features must have shape \(count=2, pair_dim\), got \(1, 1\)"),
        ({"features": [[1.0], [2]]}, "features have size 1, but SpatialAttention has pair_dim=None"),
    ],
)
def test_bad_pairs_are_named(change, message):
    columns = {"batch": [0, 0], "time": [0, 1], "agent": [0, 0], "other": [1, 2]} | change
    pairs = af.Pairs(**{name: torch.tensor(column) for name, column in columns.items()})
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        af.SpatialAttention(8, 2)(torch.ones(1, 2, 3, 8), pairs=pairs)


def test_a_back_end_without_pairs_says_so():
    with pytest.raises(RuntimeError, match=r"(?s)'sdpa' cannot run.*takes no pairs"):
        af.SpatialAttention(8, 2, backend="sdpa")(torch.ones(1, 2, 3, 8), pairs=some_pairs((1, 2, 3, 3), 1))


def spelt_out(pairs, shape):
    chosen = torch.zeros(shape, dtype=torch.int64).index_put(pairs[:4], torch.tensor(1), accumulate=True)
    assert chosen.le(1).all()
    return chosen.bool()


@given(
    seed=st.integers(0, 99),
    sizes=st.tuples(st.integers(1, 2), st.integers(0, 3), st.integers(0, 9), st.integers(1, 3)),
    length=st.none() | st.integers(0, 12),
    radius=st.sampled_from([0.4, math.inf, 0]),
    k=st.none() | st.integers(1, 5),
)
def test_near_equals_all_distances(seed, sizes, length, radius, k):
    torch.manual_seed(seed)
    positions, mask = torch.rand(sizes), torch.rand(sizes[:3]) < 0.8
    others, exist, keywords = positions[:, :, None], mask[:, :, None], {}
    if length is not None:
        items, held = torch.rand(sizes[0], length, sizes[3]), torch.rand(sizes[0], length) < 0.8
        others, exist = items[:, None, None], held[:, None, None]
        keywords = {"others": items.where(held[..., None], math.nan), "others_mask": held}
    distances = (positions[:, :, :, None] - others).norm(dim=4).where(exist, math.inf)
    expected = (distances <= radius) & exist & mask[..., None] & (distances.argsort(3).argsort(3) < (k or 99))
    pairs = af.Pairs.near(
        positions.where(mask[..., None], math.nan), radius=radius, k=k, mask=mask, **keywords
    )
    assert torch.equal(spelt_out(pairs, expected.shape), expected)


def test_near_settles_ties_whatever_the_agents_order():
    lattice, order = torch.cartesian_prod(*[torch.arange(4.0)] * 2)[None, None], torch.randperm(16)
    first, second = (
        spelt_out(af.Pairs.near(each, k=3), (1, 1, 16, 16))[0, 0] for each in (lattice, lattice[:, :, order])
    )
    assert torch.equal(first[order][:, order], second)
    assert first.sum(1).eq(3).all()
    assert af.Pairs.near(torch.zeros(1, 1, 4, 2), k=1).other.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{"radius": 20}, {"k": 4}])
def test_near_holds_no_tensor_of_all_pairs(options):
    with Watch() as watched:
        af.Pairs.near(1000 * torch.rand(1, 1, 5000, 2), **options)
        af.Pairs.near(1000 * torch.rand(1, 5, 100, 2), 1000 * torch.rand(1, 20_000, 2), **options)
    assert watched.largest < 5000**2 / 20


def test_near_refuses_a_position_that_is_not_finite():
    with pytest.raises(
        ValueError, match=r"positions must be finite wherever mask is True, but is not at \[0, 0, 1\]"
    ):
        af.Pairs.near(torch.tensor([[[[0.0], [math.nan]]]]))


@pytest.mark.parametrize("window", [af.Window(0.2, 0), af.Window(0.08, 0.12), af.CAUSAL, af.Window()])
def test_during_lists_what_a_window_reads(window):
    x, mask, times = torch.randn(2, 20, 3, 8), torch.rand(2, 20, 3) < 0.7, 100 + torch.arange(20) / 25
    mask[0, 4] = False
    weights = af.TemporalAttention(8, 1, window=window).attention_weights(x, mask=mask, times=times)
    pairs = af.Pairs.during(window, times, mask=mask)
    assert torch.equal(spelt_out(pairs, (2, 20, 3, 20)), weights[:, :, 0].transpose(1, 2) > 0)
