"""From tensors to kernel launches: allocation, views, tiles and grids. Nothing here waits on the device."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from axialformer.kernels.backward import bias_grad_kernel, key_value_grad_kernel, query_grad_kernel
from axialformer.kernels.forward import forward_kernel
from axialformer.kernels.job import Job
from axialformer.kernels.masks import Masks
from axialformer.kernels.scores import RANDOM_BITS, Dropout, Scoring, Statistics
from axialformer.kernels.tiles import Tiles, choose_splits, choose_tiles, register_pressure
from axialformer.kernels.views import Sizes, disguise, is_aligned, matrices, scalars, statistic, vectors
from axialformer.pattern import Pattern


def _masks(rows: Tensor | None, columns: Tensor | None, first: Tensor | None, end: Tensor | None) -> Masks:
    return Masks(
        scalars(rows), scalars(columns), scalars(first), scalars(end), tl.constexpr(first is not None)
    )


class Attention(NamedTuple):
    """One call's inputs. ``seed`` is None without dropout, and ``output_grad`` in the forward pass."""

    query: Tensor
    key: Tensor
    value: Tensor
    pattern: Pattern
    seed: Tensor | None
    dropout: float
    output_grad: Tensor | None = None

    def logits_shape(self) -> tuple[int, int, int, int, int]:
        batch, groups, queries, heads, _ = self.query.shape
        return batch, groups, heads, queries, self.key.shape[2]

    def tiles(self, rows: int, columns: int) -> Tiles:
        tensors = (self.query, self.key, self.value, self.output_grad)
        pressure = register_pressure(
            self.query.shape[-1],
            half=self.query.element_size() == 2,
            aligned=all(is_aligned(tensor) for tensor in tensors if tensor is not None),
            bias=self.pattern.bias is not None,
            dropout=self.seed is not None,
        )
        return choose_tiles(rows, columns, pressure)

    def scoring(self) -> Scoring:
        dropout = None
        if self.seed is not None:
            gain = 1 / (1 - self.dropout) if self.dropout < 1 else 0.0
            dropout = Dropout(self.seed, round(self.dropout * 2**RANDOM_BITS.value), gain)
        tf32 = self.query.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        precision = tl.constexpr("tf32" if tf32 else "ieee")
        return Scoring(self.query.shape[-1] ** -0.5, matrices(self.pattern.bias), dropout, precision)

    def masks_by_query(self) -> Masks:
        pattern = self.pattern
        return _masks(pattern.query_mask, pattern.key_mask, pattern.first, pattern.end)

    def masks_by_key(self) -> Masks:
        """Turn the windows round: they never fall, so the queries that read a key are a range too."""
        pattern, first, end = self.pattern, None, None
        if pattern.first is not None and pattern.end is not None:
            first, end = self._queries_past(pattern.end), self._queries_past(pattern.first)
        return _masks(pattern.key_mask, pattern.query_mask, first, end)

    def _queries_past(self, bounds: Tensor) -> Tensor:
        """For each key, count the queries whose bound is at or before it."""
        keys = torch.arange(self.key.shape[2], device=bounds.device).repeat(*bounds.shape[:2], 1)
        return torch.searchsorted(bounds.contiguous(), keys, right=True)


class Grid(NamedTuple):
    """Programs: ``splits`` for each of the ``tile_count`` tiles in each matrix of a 5-D ``shape``."""

    shape: tuple[int, ...]
    tiles: Tiles
    tile_count: int
    splits: int = 1


def run(kernel: Any, grid: tuple[int, int], tiles: Tiles, *arguments: object) -> Any:
    # Unless told that it may use every register, the assembler spills a few to fit one more program.
    return kernel[grid](*arguments, num_warps=tiles.warps, num_stages=2, maxnreg=255, enable_fp_fusion=True)


def _launch(kernel: Any, call: Attention, grid: Grid, saved: Statistics, masks: Masks, *own: object) -> None:
    sizes = Sizes(*disguise((*grid.shape[1:], grid.tile_count)))
    tile_shape = tl.constexpr(grid.tiles.rows), tl.constexpr(grid.tiles.columns)
    query, key, value = map(vectors, (call.query, call.key, call.value))
    output_grad = None if call.output_grad is None else vectors(call.output_grad)
    job = Job(query, key, value, output_grad, saved, masks, call.scoring(), sizes, *tile_shape)
    with torch.cuda.device_of(call.query):
        run(kernel, (math.prod(grid.shape[:3]) * grid.tile_count, grid.splits), grid.tiles, job, *own)


def _over_queries(kernel: Any, call: Attention, saved: Statistics, *tensors: Tensor) -> None:
    *_, queries, keys = shape = call.logits_shape()
    tiles = call.tiles(queries, keys)
    grid = Grid(shape, tiles, triton.cdiv(queries, tiles.rows))
    _launch(kernel, call, grid, saved, call.masks_by_query(), *map(vectors, tensors))


def _partial_sums(result: Tensor, splits: int) -> Tensor:
    """Return where a kernel whose loop is split writes: ``result`` itself if it is not."""
    if splits == 1:
        return result
    return result.new_empty(len(result) * splits, *result.shape[1:], dtype=torch.float32)


def _add_up(partial_sums: Tensor, result: Tensor) -> None:
    if partial_sums is not result:
        result.copy_(partial_sums.unflatten(0, (len(result), -1)).sum(1))


def forward(call: Attention, output: Tensor, peak: Tensor, inverse_total: Tensor) -> None:
    """Fill the output and the two ``(batch, group, heads, queries)`` statistics."""
    saved = Statistics(statistic(peak), statistic(inverse_total), None)
    _over_queries(forward_kernel, call, saved, output)


def backward(call: Attention, results: list[Tensor], grads: list[Tensor]) -> None:
    """Fill the gradients of the query, key and value, and of the bias if there is a fourth."""
    output, peak, inverse_total = results
    saved = Statistics(statistic(peak), statistic(inverse_total), statistic(torch.empty_like(peak)))
    _over_queries(query_grad_kernel, call, saved, output, grads[0])
    _key_value_grads(call, saved, grads[1:3])
    if len(grads) == 4:
        _bias_grad(call, saved, grads[3])


def _key_value_grads(call: Attention, saved: Statistics, grads: list[Tensor]) -> None:
    *_, queries, keys = shape = call.logits_shape()
    tiles = call.tiles(keys, queries)
    key_tiles = triton.cdiv(keys, tiles.rows)
    splits = choose_splits(math.prod(shape[:3]) * key_tiles, triton.cdiv(queries, tiles.columns))
    sums = [_partial_sums(grad, splits) for grad in grads]
    grid = Grid(shape, tiles, key_tiles, splits)
    _launch(key_value_grad_kernel, call, grid, saved, call.masks_by_key(), *map(vectors, sums))
    for partial_sums, grad in zip(sums, grads, strict=True):
        _add_up(partial_sums, grad)


def _bias_grad(call: Attention, saved: Statistics, grad: Tensor) -> None:
    if grad.shape[-1] == 1:  # The softmax ignores what is added to all of a query's logits alike.
        grad.zero_()
        return
    *_, queries, keys = shape = call.logits_shape()
    tiles = call.tiles(queries, keys)
    batches, groups, heads, rows = (full // own for full, own in zip(shape[:4], grad.shape, strict=False))
    copied_tiles = triton.cdiv(rows, tiles.rows)
    copy_count = batches * groups * heads * copied_tiles
    own_tiles = triton.cdiv(grad.shape[3], tiles.rows) * triton.cdiv(keys, tiles.columns)
    splits = choose_splits(math.prod(grad.shape[:3]) * own_tiles, copy_count)
    sums = _partial_sums(grad, splits)
    copies = Sizes(*disguise((groups, heads, queries, keys, copied_tiles)))
    grid = Grid(grad.shape, tiles, own_tiles, splits)
    own = matrices(sums), copies, *disguise([copy_count])
    _launch(bias_grad_kernel, call, grid, saved, call.masks_by_query(), *own)
    _add_up(sums, grad)
