"""Listed pairs on Triton at the seam: on a GPU if there is one, and under the interpreter if not."""

import math
from unittest import mock

import pytest
import torch

from axialformer import backends
from axialformer.backends.triton import attend_pairs
from axialformer.plan.patterns import GAP
from tests.support.seam import TOLERANCE, check_pairs, differentiate_pairs, dropout, pair_problem, randn
from tests.support.watching import saved_bytes

pytest.importorskip("triton")

from axialformer.backends.triton import launch, pair_ops


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_the_back_end_has_a_pair_kernel():
    assert backends.pair_kernel("triton", randn(1, 1, 16)) is attend_pairs


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_lists_of_any_length_with_gaps_and_a_bias(dtype):
    check_pairs(*pair_problem([0, 35, 1, 16, 0], 2, dtype=dtype, gaps=0.2, bias_heads=2))


@pytest.mark.parametrize(
    "options",
    [
        {"pair_dim": 0},
        {"pair_dim": 0, "bias_heads": 1, "dtype": torch.float16},
        {"pair_dim": 1, "heads": 1, "head_dim": 17},
        {"pair_dim": 70, "heads": 3, "head_dim": 24, "bias_heads": 1},
        {"pair_dim": 512, "heads": 1, "head_dim": 128},
    ],
    ids=str,
)
def test_sizes(options):
    check_pairs(*pair_problem([17, 2], 3, **options))


@pytest.mark.parametrize(("counts", "keys", "gaps"), [([], 2, 0), ([], 0, 1), ([0, 0], 1, 0), ([3], 0, 1)])
def test_nothing_to_read_gives_zeros(counts, keys, gaps):
    tensors, links = pair_problem(counts, keys, gaps=gaps, bias_heads=1)
    results = differentiate_pairs(attend_pairs, tensors, links, tensors["query"])
    assert not any(result.any() for result in results.values())


def test_other_dtypes_and_strides_under_autocast():
    tensors, links = pair_problem([4, 3], 2, bias_heads=2)
    tensors |= {name: tensors[name].double() for name in ("features", "bias")}
    tensors = {
        name: tensor.transpose(0, -1).contiguous().transpose(0, -1) for name, tensor in tensors.items()
    }
    spread = (torch.stack((column, column), 1)[:, 0] for column in links[:4])
    with torch.autocast(links.keys.device.type, torch.bfloat16):
        check_pairs(tensors, type(links)(*spread))


@pytest.mark.parametrize("learned", ["query", "key", "value", "features", "weight", "bias"])
def test_one_gradient_alone(learned):
    tensors, links = pair_problem([3], 2, heads=1, bias_heads=1)
    check_pairs(tensors, links, frozen=tensors.keys() - {learned})


def test_logits_that_rise_steeply_from_tile_to_tile():
    tensors, links = pair_problem([40], 3, heads=1, bias_heads=1)
    tensors["bias"][:16], tensors["bias"][16:32] = -1e30, -200
    check_pairs(tensors, links)


def test_nan_that_is_not_read_changes_nothing():
    tensors, links = pair_problem([9, 0, 5], 3, gaps=0.3, bias_heads=2)
    links = links._replace(keys=links.keys.clamp(max=1))
    # The second head reads neither key 1 nor anything for query 2.
    tensors["bias"][(links.keys == 1) | (links.queries == 2), 1] = -math.inf
    output_grad, unread = randn(3, 2, 16), links.order[links.keys == GAP]
    expected = differentiate_pairs(attend_pairs, tensors, links, output_grad)
    for tensor in (tensors["query"], output_grad):
        tensor[1] = tensor[2, 1] = math.nan
    for tensor in (tensors["key"], tensors["value"]):
        tensor[2] = tensor[1, 1] = math.nan
    tensors["features"][unread] = math.nan
    assert_same(differentiate_pairs(attend_pairs, tensors, links, output_grad), expected)
    assert not expected["features"][unread].any()
    assert not expected["bias"][links.keys == GAP].any()


@pytest.mark.parametrize("name", ["key", "value", "features", "bias"])
def test_nan_that_is_read_reaches_only_its_reader(name):
    tensors, links = pair_problem([1, 1], 2, heads=1, bias_heads=1)
    tensors[name][0] = math.nan
    links = links._replace(keys=links.queries, order=links.queries)
    output = differentiate_pairs(attend_pairs, tensors, links, randn(2, 1, 16))["output"]
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


def kept(links, seed):
    """With equal logits and a one-hot value for each pair, the output shows the weights."""
    count = len(links.keys)
    own = torch.arange(count, device=links.keys.device)
    value = torch.eye(count, device=own.device)[:, None].expand(-1, 2, -1)
    query = value.new_zeros(len(links.offsets) - 1, 2, count)
    output = attend_pairs(query, value, value, links._replace(keys=own), None, None, dropout(0.25, seed))
    return output.sum(0).T > 0


def test_every_gradient_meets_the_same_dropout():
    tensors, links = pair_problem([60, 60], 2, bias_heads=2)
    mask = kept(links, seed=1)
    assert mask.float().mean().item() == pytest.approx(0.75, abs=0.08)
    for first, second in (mask.T, mask.chunk(2), (mask, kept(links, seed=2))):
        assert not torch.equal(first, second)
    check_pairs(tensors, links, dropout=dropout(0.25, 1), factors=mask.double() / 0.75)


def test_nothing_is_saved_for_a_pair_but_its_inputs():
    tensors, links = pair_problem([30], 1, pair_dim=64)
    query, key, value, features, weight = (tensor.clone().requires_grad_() for tensor in tensors.values())
    inputs = sum(tensor.nbytes for tensor in (*tensors.values(), *links[:4]))
    saved = saved_bytes(lambda: attend_pairs(query, key, value, links, features, weight, None))
    assert saved <= inputs + query.nbytes + 2 * 2 * 4


def test_neither_pass_reads_a_value_on_the_host():
    tensors, links = pair_problem([3, 2], 2, gaps=0.2, bias_heads=2)
    with mock.patch.object(launch, "run"), torch.profiler.profile() as profile:
        differentiate_pairs(attend_pairs, tensors, links, tensors["query"], dropout(0.5, 1))
    names = {event.name for event in profile.events()}
    assert "aten::sort" in names
    assert not names & {"aten::item", "aten::nonzero"}


def test_wider_features_are_refused():
    with pytest.raises(RuntimeError, match=r"(?s)'triton' cannot run.*pair_dim from 1 to 512, got 513"):
        check_pairs(*pair_problem([1], 1, pair_dim=513))


@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(everything):
    tensors, links = pair_problem([3], 1, heads=1, pair_dim=3 * everything, bias_heads=int(everything))
    leaves = [tensor.clone().requires_grad_() for tensor in tensors.values()]
    rate, seed = dropout(0.5, 7) if everything else (0.0, None)
    torch.library.opcheck(pair_ops.attention, (*leaves, *[None] * (6 - len(leaves)), *links[:4], seed, rate))


def test_it_compiles_to_one_graph_for_every_count():
    compiled = torch.compile(attend_pairs, backend="aot_eager", fullgraph=True, dynamic=True)
    for number, (counts, keys) in enumerate([([4, 0, 3], 4), ([18, 2], 3)]):
        tensors, links = pair_problem(counts, keys, gaps=0.2, bias_heads=2)
        arguments = tensors, links, tensors["query"], dropout(0.25, number)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            actual = differentiate_pairs(compiled, *arguments)
        assert_same(actual, differentiate_pairs(attend_pairs, *arguments))
