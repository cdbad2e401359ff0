"""Inputs for a back end's ``attend``, on a GPU if there is one, and its comparison with float64."""

import math

import pytest
import torch

from axialformer.backends import edges
from axialformer.backends.triton import attend, attend_pairs
from axialformer.dropout import Dropout
from axialformer.plan.patterns import GAP, Links, Pattern
from tests.support import patterns

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# As a share of the largest expected value, or of 1. The interpreter truncates to bfloat16, not rounds.
TOLERANCE = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}

NO_GPU = "needs a CUDA device"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason=NO_GPU)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def problem(
    queries,
    keys,
    *,
    batch=1,
    groups=1,
    heads=1,
    head_dim=16,
    dtype=torch.float32,
    present=(1, 1),
    layout="packed",
    shared=False,
    window=(None, None),
    bias=None,
):
    """Return a query, key and value, and their pattern. ``present`` is the share of queries and of keys."""
    asking, query_count = patterns.sequences((batch, groups, queries), present[0], layout=layout)
    held, key_count = patterns.sequences((batch, groups, keys), present[1], layout=layout, shared=shared)
    sides = [side._replace(rows=side.rows.to(DEVICE)) for side in (asking, held)]
    rest = [None if each is None else each.to(DEVICE) for each in (*window, bias)]
    tensors = [randn(count, heads, head_dim, dtype=dtype) for count in (query_count, key_count, key_count)]
    return tensors, Pattern(*sides, *rest)


def flags(*shape, share=0.7):
    return torch.rand(shape, device=DEVICE) < share


def between(length, start, stop):
    positions = torch.arange(length, device=DEVICE)[None, None]
    return (positions >= start) & (positions < stop)


def keeping(pattern, queries=None, keys=None):
    """Make gaps where either mask is False."""
    return pattern._replace(queries=pattern.queries.without(queries), keys=pattern.keys.without(keys))


def band(length, past, future):
    positions = torch.arange(length)[None, None]
    return (positions - past).clamp(min=0), (positions + future + 1).clamp(max=length)


def dropout(rate, seed):
    return Dropout(rate, torch.tensor(seed, device=DEVICE))


def differentiate(function, tensors, pattern, output_grad):
    """Return the output and the gradients of the query, key, value and any bias."""
    leaves = [tensor.detach().requires_grad_() for tensor in (*tensors, pattern.bias) if tensor is not None]
    output = function(*leaves[:3], pattern._replace(bias=leaves[3] if len(leaves) > 3 else None))
    return [output, *torch.autograd.grad(output, leaves, output_grad.to(output))]


def fused(query, key, value, pattern):
    return attend(query, key, value, pattern, None)


def check(tensors, pattern, actual=fused, expected=patterns.expected):
    """Compare the output of present queries and every gradient with float64, and return them."""
    query, rows = tensors[0], pattern.queries.rows
    present = torch.isin(torch.arange(len(query), device=DEVICE), rows)[:, None, None]
    output_grad = randn(*query.shape, dtype=query.dtype) * present
    results = differentiate(actual, tensors, pattern, output_grad)
    precise = pattern._replace(bias=None if pattern.bias is None else pattern.bias.double())
    wanted = differentiate(expected, [tensor.double() for tensor in tensors], precise, output_grad)
    assert results[0].dtype == query.dtype
    names = ("output", "query", "key", "value", "bias")
    for name, result, truth in zip(names, [results[0] * present, *results[1:]], wanted, strict=False):
        assert_near(name, result, truth, query.dtype)
    return results


def assert_near(name, result, truth, dtype):
    largest = truth.abs().max().item() if truth.numel() else 0
    tolerance = max(TOLERANCE[dtype], TOLERANCE.get(result.dtype, 0)) * max(1, largest)
    result, truth = result.double().cpu(), truth.cpu()
    torch.testing.assert_close(result, truth, atol=tolerance, rtol=0, msg=f"{name}: {{}}".format)


def kept_weights(tensors, pattern, function):
    """Read off which ``(batch, group, heads, queries, keys)`` weights dropout keeps, and their values.

    The logits are equal and the values one-hot, so the head must be as long as the keys.
    """
    query, key, _ = tensors
    rows = pattern.keys.rows
    position = rows.new_zeros(len(key) + 1)
    position[rows] = torch.arange(rows.shape[2], device=DEVICE).expand_as(rows)
    one_hot = torch.eye(key.shape[2], device=DEVICE, dtype=key.dtype)[position[:-1], None].expand_as(key)
    # With gradients, since a library may choose its kernel, and so its draws, by whether they are needed.
    weights, *_ = differentiate(function, [query * 0, key, one_hot.contiguous()], pattern, query)
    return weights.detach()[pattern.queries.rows][..., : rows.shape[2]].transpose(2, 3).double()


def expected_with(factors):
    """Return float64 attention that multiplies its weights by ``factors``. Only keys may have gaps."""

    def expected(query, key, value, pattern):
        queries, keys = pattern.queries.rows, pattern.keys.rows
        logits = torch.einsum("bgqhd,bgkhd->bghqk", query[queries], key[keys]) / math.sqrt(query.shape[2])
        logits = logits if pattern.bias is None else logits + pattern.bias
        weights = logits.masked_fill((keys == GAP)[:, :, None, None], -math.inf).softmax(4) * factors
        mixed = torch.einsum("bghqk,bgkhd->bgqhd", weights, value[keys])
        return torch.zeros_like(query).index_put((queries,), mixed)

    return expected


def pair_problem(
    counts, keys, *, heads=2, head_dim=16, pair_dim=5, dtype=torch.float32, gaps=0, bias_heads=0
):
    """Return named tensors and their links. Query ``i`` has ``counts[i]`` pairs, a share of them ``gaps``."""
    counts = torch.tensor([2 if gaps else 0, *counts], device=DEVICE)
    rows = len(counts) - 1
    queries = torch.arange(GAP, rows, device=DEVICE).repeat_interleave(counts)
    count = len(queries)
    live = flags(count, share=1 - gaps) & (queries != GAP)
    read = torch.randint(max(keys, 1), (count,), device=DEVICE).where(live, GAP)
    links = Links(
        queries.where(live, GAP), read, counts.cumsum(0), torch.randperm(count).to(DEVICE), gaps > 0
    )
    key, value = randn(keys, heads, 2, head_dim, dtype=dtype).unbind(2)
    tensors = {"query": randn(rows, heads, head_dim, dtype=dtype), "key": key, "value": value}
    if pair_dim:
        tensors["features"] = randn(count, pair_dim, dtype=dtype)
        tensors["weight"] = randn(heads, 2, head_dim, pair_dim, dtype=dtype) / pair_dim**0.5
    if bias_heads:
        bias = randn(count, bias_heads)
        bias[:, 1:] = bias[:, 1:].where(flags(count, bias_heads - 1), -math.inf)
        tensors["bias"] = bias.where(live[:, None], 0)
    return tensors, links


def edge_list(query, key, value, links, features, weight, factors):
    """Project every pair. Where the seam has dropout, this takes ``(pairs, heads)`` factors or None."""
    keys, values = edges.gathered(key, links.keys), edges.gathered(value, links.keys)
    if features is not None:
        added = torch.einsum("hsdf,pf->sphd", weight, features[links.order])
        keys, values = keys + added[0], values + added[1]
    return edges.attend(query, keys, values if factors is None else values * factors[:, :, None], links, None)


def differentiate_pairs(function, tensors, links, output_grad, dropout=None, frozen=()):
    leaves = {name: tensor.detach().requires_grad_(name not in frozen) for name, tensor in tensors.items()}
    query, key, value, features, weight, bias = map(
        leaves.get, ("query", "key", "value", "features", "weight", "bias")
    )
    output = function(query, key, value, links._replace(bias=bias), features, weight, dropout)
    output.backward(output_grad.to(output))
    return {"output": output.detach()} | {name: leaves[name].grad for name in leaves if name not in frozen}


def check_pairs(tensors, links, actual=attend_pairs, dropout=None, factors=None, frozen=()):
    """Compare the output and every gradient with float64."""
    query = tensors["query"]
    output_grad = randn(*query.shape, dtype=query.dtype)
    results = differentiate_pairs(actual, tensors, links, output_grad, dropout, frozen)
    precise = {name: tensor.double() for name, tensor in tensors.items()}
    assert results["output"].dtype == query.dtype
    for name, truth in differentiate_pairs(edge_list, precise, links, output_grad, factors, frozen).items():
        assert_near(name, results[name], truth, query.dtype)
