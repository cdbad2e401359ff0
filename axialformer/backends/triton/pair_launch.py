"""From listed pairs to kernel launches, and the products with the weight. Nothing waits on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from axialformer.backends.triton import launch
from axialformer.backends.triton.pair_kernels import (
    Lists,
    Shares,
    pair_feature_grad_kernel,
    pair_forward_kernel,
    pair_key_value_grad_kernel,
    pair_query_grad_kernel,
)
from axialformer.backends.triton.tiles import Tiles, choose_pair_tiles
from axialformer.backends.triton.views import Vectors, disguise, vectors


class PairAttention(NamedTuple):
    """One call's inputs. The first six can have gradients."""

    query: Tensor
    key: Tensor
    value: Tensor
    features: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    queries: Tensor
    keys: Tensor
    offsets: Tensor
    order: Tensor
    seed: Tensor | None
    rate: float

    def tiles(self) -> Tiles:
        return choose_pair_tiles(max(self.query.shape[2], 0 if self.weight is None else self.weight.shape[3]))

    def constants(self, tiles: Tiles) -> tuple[float, Any, Any]:
        """The scale, heads and tile, with which each kernel's job or arguments end."""
        return self.query.shape[2] ** -0.5, tl.constexpr(self.query.shape[1]), tl.constexpr(tiles.walked)

    def lists(self, statistics: Tensor, folded: Tensor | None) -> Lists:
        features = None if self.features is None else self.features[:, None]
        bias = None if self.bias is None else self.bias[:, :, None]
        return Lists(
            vectors(self.query),
            vectors(self.key),
            vectors(self.value),
            self.offsets.contiguous(),
            self.keys.contiguous(),
            self.order.contiguous(),
            statistics,
            _optional(features),
            _optional(folded),
            _optional(bias),
            None if self.seed is None else launch.draws(self.rate, self.seed),
            *self.constants(self.tiles()),
        )


def _optional(tensor: Tensor | None) -> Vectors | None:
    return None if tensor is None else vectors(tensor)


def _shares(numbers: Tensor, by_query: Tensor) -> Shares:
    return Shares(vectors(numbers), vectors(by_query))


def _run(kernel: Any, programs: int, tiles: Tiles, *arguments: object) -> None:
    if programs:
        launch.run(kernel, (programs, 1), tiles, *arguments)


@contextmanager
def _in_float32_beside(tensor: Tensor) -> Iterator[None]:
    with torch.cuda.device_of(tensor), torch.autocast(tensor.device.type, enabled=False):
        yield


def _product(by_row: Tensor, by_head: Tensor) -> Tensor:
    """Multiply ``(rows, heads, m)`` by ``(heads, m, n)``."""
    return torch.bmm(by_row.float().transpose(0, 1), by_head.float()).transpose(0, 1)


def forward(call: PairAttention, output: Tensor, statistics: Tensor) -> None:
    query, weight = call.query, call.weight
    programs, tiles = query.shape[0] * query.shape[1], call.tiles()
    with _in_float32_beside(query):
        if weight is None:
            _run(pair_forward_kernel, programs, tiles, call.lists(statistics, None), vectors(output), None)
            return
        folded = _product(query, weight[:, 0])
        mixed, pooled = folded.new_empty(query.shape), torch.empty_like(folded)
        job = call.lists(statistics, folded)
        _run(pair_forward_kernel, programs, tiles, job, vectors(mixed), vectors(pooled))
        torch.add(mixed, _product(pooled, weight[:, 1].mT), out=output)


def backward(
    call: PairAttention, output: Tensor, statistics: Tensor, output_grad: Tensor, grads: dict[str, Tensor]
) -> None:
    """Fill ``grads``, which has the wanted gradients under their inputs' names."""
    query, weight, count = call.query, call.weight, len(call.keys)
    with _in_float32_beside(query):
        query_grad = query.new_empty(query.shape, dtype=query.dtype if weight is None else torch.float32)
        logit_grads, kept = (statistics.new_zeros(count, query.shape[1], 1) for _ in range(2))
        views: list[Vectors | None] = [*map(vectors, (output, output_grad, query_grad, logit_grads, kept))]
        if weight is None:
            job = call.lists(statistics.contiguous(), None)
            views += [None] * 3
        else:
            folded, pooled_grad = _product(query, weight[:, 0]), _product(output_grad, weight[:, 1])
            folded_grad, pooled = torch.empty_like(folded), torch.empty_like(folded)
            job = call.lists(statistics.contiguous(), folded)
            views += map(vectors, (pooled_grad, folded_grad, pooled))
        _run(pair_query_grad_kernel, query.shape[0] * query.shape[1], call.tiles(), job, *views)

        if "key" in grads or "value" in grads:
            _key_value_grads(call, _shares(logit_grads, query), _shares(kept, output_grad), grads)
        if "bias" in grads:
            grads["bias"].copy_(logit_grads[:, :, 0].sum_to_size(grads["bias"].shape))
        if "features" in grads:
            _feature_grad(call, _shares(logit_grads, folded), _shares(kept, pooled_grad), grads["features"])
        if "weight" in grads:
            idle = statistics[:, :, 1:] == 0  # A head that reads nothing may hold NaN.
            for half, (left, right) in enumerate([(query, folded_grad), (output_grad, pooled)]):
                left = left.masked_fill(idle, 0).float()
                grads["weight"][:, half] = torch.bmm(left.permute(1, 2, 0), right.transpose(0, 1))
        if "query" in grads:
            if weight is not None:
                query_grad += _product(folded_grad, weight[:, 0].mT)
            grads["query"].copy_(query_grad)


def _feature_grad(call: PairAttention, to_keys: Shares, to_values: Shares, grad: Tensor) -> None:
    tiles, tables = choose_pair_tiles(grad.shape[1]), (call.queries.contiguous(), call.order.contiguous())
    arguments = to_keys, to_values, *tables, vectors(grad[:, None]), *disguise([len(grad)])
    _run(
        pair_feature_grad_kernel,
        triton.cdiv(len(grad), tiles.walked),
        tiles,
        *arguments,
        *call.constants(tiles),
    )


def _key_value_grads(
    call: PairAttention, to_keys: Shares, to_values: Shares, grads: dict[str, Tensor]
) -> None:
    key, tiles = call.key, choose_pair_tiles(call.key.shape[2])
    tables = call.queries.contiguous(), *launch.sorted_by_row(call.keys, len(key))
    results = [
        vectors(grads[name] if name in grads else key.new_empty(key.shape)) for name in ("key", "value")
    ]
    arguments = to_keys, to_values, *tables, *results, *call.constants(tiles)
    _run(pair_key_value_grad_kernel, key.shape[0] * key.shape[1], tiles, *arguments)
