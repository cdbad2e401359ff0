"""From tensors to kernel launches: allocation, views, tiles and grids. Nothing here waits on the device."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from axialformer.backends.triton.backward import (
    PARTS,
    bias_grad_kernel,
    key_value_grad_kernel,
    query_grad_kernel,
    shared_grad_kernel,
)
from axialformer.backends.triton.forward import forward_kernel
from axialformer.backends.triton.job import Job
from axialformer.backends.triton.masks import Tables
from axialformer.backends.triton.scores import RANDOM_BITS, Draws, Scoring, Statistics
from axialformer.backends.triton.tiles import Tiles, choose_splits, choose_tiles, register_pressure
from axialformer.backends.triton.views import (
    Sizes,
    disguise,
    is_aligned,
    matrices,
    scalars,
    statistic,
    vectors,
)
from axialformer.dropout import Dropout
from axialformer.plan.patterns import Pattern, Sequences


def _tables(own: Sequences, walked: Sequences, first: Tensor | None, end: Tensor | None) -> Tables:
    starts, stops = (None if bound is None else scalars(bound) for bound in (first, end))
    return Tables(scalars(own.rows), scalars(walked.rows), starts, stops, tl.constexpr(walked.gaps))


def draws(rate: float, seed: Tensor) -> Draws:
    return Draws(seed, round(rate * 2**RANDOM_BITS.value), 1 / (1 - rate))


class Attention(NamedTuple):
    """One call's inputs. ``output_grad`` is None in the forward pass."""

    query: Tensor
    key: Tensor
    value: Tensor
    pattern: Pattern
    dropout: Dropout | None
    output_grad: Tensor | None = None

    def logits_shape(self) -> tuple[int, int, int, int, int]:
        batch, groups, queries = self.pattern.queries.rows.shape
        return batch, groups, self.query.shape[1], queries, self.pattern.keys.rows.shape[2]

    def tiles(self, own: int, walked: int) -> Tiles:
        tensors = (self.query, self.key, self.value, self.output_grad)
        queries, keys, first, _, bias = self.pattern
        pressure = register_pressure(
            self.query.shape[-1],
            half=self.query.element_size() == 2,
            aligned=all(is_aligned(tensor) for tensor in tensors if tensor is not None),
            bias_bytes=0 if bias is None else bias.element_size(),
            dropout=self.dropout is not None,
            pipelined_window=first is not None and not (queries.gaps and keys.gaps),
        )
        return choose_tiles(own, walked, pressure)

    def scoring(self) -> Scoring:
        dropout = None if self.dropout is None else draws(*self.dropout)
        bias = None if self.pattern.bias is None else matrices(self.pattern.bias)
        guarded = tl.constexpr(bias is not None or self.pattern.first is not None)
        tf32 = self.query.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        precision = tl.constexpr("tf32" if tf32 else "ieee")
        return Scoring(self.query.shape[-1] ** -0.5, bias, dropout, guarded, precision)

    def tables_by_query(self) -> Tables:
        return _tables(*self.pattern[:4])

    def tables_by_key(self) -> Tables:
        """Turn the windows round: they never fall, so the queries that read a key are a range too."""
        queries, keys, first, end, _ = self.pattern
        if first is not None and end is not None:
            first, end = self._queries_past(end), self._queries_past(first)
        return _tables(keys, queries, first, end)

    def _queries_past(self, bounds: Tensor) -> Tensor:
        """For each key, count the queries whose bound is at or before it."""
        keys = torch.arange(self.logits_shape()[4], device=bounds.device).repeat(*bounds.shape[:2], 1)
        return torch.searchsorted(bounds.contiguous(), keys, right=True)


class Grid(NamedTuple):
    """Programs: ``splits`` for each of the ``tile_count`` tiles in each matrix of a 5-D ``shape``."""

    shape: tuple[int, ...]
    tiles: Tiles
    tile_count: int
    splits: int = 1


def run(kernel: Any, grid: tuple[int, int], tiles: Tiles, *arguments: object) -> Any:
    # Unless told that it may use every register, the assembler spills a few to fit one more program.
    options = {"num_warps": tiles.warps, "num_stages": 2, "maxnreg": 255, "enable_fp_fusion": True}
    with np.errstate(all="ignore"):  # The interpreter would warn of each intended overflow to -inf.
        return kernel[grid](*arguments, **options)


def _launch(
    kernel: Any, call: Attention, grid: Grid, saved: Statistics, tables: Tables, *own: object
) -> None:
    sizes = Sizes(*disguise((*grid.shape[1:], grid.tile_count)))
    tile_shape = tl.constexpr(grid.tiles.own), tl.constexpr(grid.tiles.walked)
    query, key, value = map(vectors, (call.query, call.key, call.value))
    output_grad = None if call.output_grad is None else vectors(call.output_grad)
    job = Job(query, key, value, output_grad, saved, tables, call.scoring(), sizes, *tile_shape)
    run(kernel, (math.prod(grid.shape[:3]) * grid.tile_count, grid.splits), grid.tiles, job, *own)


def _over_queries(kernel: Any, call: Attention, saved: Statistics, *tensors: Tensor) -> None:
    *_, queries, keys = shape = call.logits_shape()
    tiles = call.tiles(queries, keys)
    grid = Grid(shape, tiles, triton.cdiv(queries, tiles.own))
    _launch(kernel, call, grid, saved, call.tables_by_query(), *map(vectors, tensors))


def _clear_unheld(result: Tensor, sequences: Sequences, splits: int = 1) -> Tensor:
    """Zero a result, unless a kernel is sure to write every row."""
    return result.zero_() if sequences.gaps or sequences.rows.numel() * splits != len(result) else result


def _partial_sums(result: Tensor, splits: int) -> Tensor:
    """Return where a kernel whose loop is split writes: ``result`` itself if it is not."""
    if splits == 1:
        return result
    return result.new_empty(len(result) * splits, *result.shape[1:], dtype=torch.float32)


def _add_up(partial_sums: Tensor, result: Tensor) -> None:
    if partial_sums is not result:
        result.copy_(partial_sums.unflatten(0, (len(result), -1)).sum(1))


def _saved(statistics: list[Tensor], baseline: Tensor | None = None) -> Statistics:
    """The peak stands in for what goes unused: Triton 3.6 garbles a tuple of views and None."""
    peak, inverse_total, *shift = map(statistic, statistics)
    third = peak if baseline is None else statistic(baseline)
    return Statistics(peak, inverse_total, third, shift[0] if shift else peak)


def forward(call: Attention, results: list[Tensor]) -> None:
    """Fill the output and the ``(batch, group, heads, queries)`` statistics."""
    output, *statistics = results
    if len(call.query) == 0 or len(call.key) == 0:
        for result in results:
            result.zero_()
        return
    with torch.cuda.device_of(output):
        _over_queries(forward_kernel, call, _saved(statistics), _clear_unheld(output, call.pattern.queries))


def backward(call: Attention, results: list[Tensor], grads: list[Tensor]) -> None:
    """Fill the gradients of the query, key and value, and of the bias if there is a fourth."""
    if len(call.query) == 0 or len(call.key) == 0:
        for grad in grads:
            grad.zero_()
        return
    output, *statistics = results
    saved = _saved(statistics, torch.empty_like(statistics[0]))
    with torch.cuda.device_of(output):
        _over_queries(query_grad_kernel, call, saved, output, _clear_unheld(grads[0], call.pattern.queries))
        _key_value_grads(call, saved, grads[1:3])
        if len(grads) == 4:
            _bias_grad(call, saved, grads[3])


def _key_value_grads(call: Attention, saved: Statistics, grads: list[Tensor]) -> None:
    *_, queries, keys = shape = call.logits_shape()
    tiles, sequences = call.tiles(keys, queries), call.pattern.keys
    key_tiles = triton.cdiv(keys, tiles.own)
    splits = choose_splits(math.prod(shape[:3]) * key_tiles, triton.cdiv(queries, tiles.walked))
    if sequences.shared:
        slots, offsets = _slots_by_row(sequences.rows, len(call.key))
        sums = [
            grad.new_empty(slots.numel() * splits, *grad.shape[1:], dtype=torch.float32) for grad in grads
        ]
    else:
        slots = sequences.rows
        sums = [_clear_unheld(_partial_sums(grad, splits), sequences, splits) for grad in grads]
    grid = Grid(shape, tiles, key_tiles, splits)
    _launch(
        key_value_grad_kernel, call, grid, saved, call.tables_by_key(), scalars(slots), *map(vectors, sums)
    )
    for parts, grad in zip(sums, grads, strict=True):
        if sequences.shared:
            arguments = vectors(parts), offsets * splits, vectors(grad)
            run(shared_grad_kernel, (len(grad), shape[2]), Tiles(1, PARTS.value, 2), *arguments)
        else:
            _add_up(parts, grad)


def sorted_by_row(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the flat positions with a row's side by side, and where each row's begin."""
    ordered, positions = rows.flatten().sort(stable=True)
    return positions, torch.searchsorted(ordered, torch.arange(count + 1, device=rows.device))


def _slots_by_row(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give each position a slot of its own, a row's side by side, and say where each row's begin."""
    positions, offsets = sorted_by_row(rows, count)
    slots = torch.empty_like(positions).scatter_(0, positions, torch.arange(rows.numel(), device=rows.device))
    return slots.view(rows.shape), offsets


def _bias_grad(call: Attention, saved: Statistics, grad: Tensor) -> None:
    if grad.shape[-1] == 1:  # The softmax ignores what is added to all of a query's logits alike.
        grad.zero_()
        return
    *_, queries, keys = shape = call.logits_shape()
    tiles = call.tiles(queries, keys)
    batches, groups, heads, lines = (full // own for full, own in zip(shape[:4], grad.shape, strict=False))
    copied_tiles = triton.cdiv(lines, tiles.own)
    copy_count = batches * groups * heads * copied_tiles
    own_tiles = triton.cdiv(grad.shape[3], tiles.own) * triton.cdiv(keys, tiles.walked)
    splits = choose_splits(math.prod(grad.shape[:3]) * own_tiles, copy_count)
    sums = _partial_sums(grad, splits)
    copies = Sizes(*disguise((groups, heads, queries, keys, copied_tiles)))
    grid = Grid(grad.shape, tiles, own_tiles, splits)
    own = matrices(sums), copies, *disguise([copy_count])
    _launch(bias_grad_kernel, call, grid, saved, call.tables_by_query(), *own)
    _add_up(sums, grad)
