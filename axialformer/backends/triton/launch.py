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
from axialformer.backends.triton.replay import Form, Launch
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
    turns: Tensor | None = None  # (batch or 1, frames, head_dim), for the queries
    turns_keys: bool = False
    output_grad: Tensor | None = None

    def form(self, *matrices: Tensor) -> tuple[Form, list[Tensor | None]]:
        """Return what is known of calls like this one, and its tensors. ``matrices`` are more of them."""
        queries, keys, first, end, bias, _ = self.pattern
        rate, seed = self.dropout or (None, None)
        given = [self.query, self.key, self.value, self.output_grad, *matrices]
        others = [queries.rows, keys.rows, first, end, bias, seed, self.turns]
        options = (
            queries.gaps,
            keys.gaps,
            keys.shared,
            rate,
            self.turns_keys,
            self.uses_tf32(),
            self.query.get_device(),
        )
        return Form.of(given, others, options), given + others

    def uses_tf32(self) -> bool:
        return self.query.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def logits_shape(self) -> tuple[int, int, int, int, int]:
        batch, groups, queries = self.pattern.queries.rows.shape
        return batch, groups, self.query.shape[1], queries, self.pattern.keys.rows.shape[2]

    def tiles(self, own: int, walked: int) -> Tiles:
        tensors = (self.query, self.key, self.value, self.output_grad)
        first, _, bias = self.pattern[2:5]
        pressure = register_pressure(
            self.query.shape[-1],
            half=self.query.element_size() == 2,
            aligned=all(is_aligned(tensor) for tensor in tensors if tensor is not None),
            bias_bytes=0 if bias is None else bias.element_size(),
            dropout=self.dropout is not None,
            window=first is not None,
            turns=self.turns is not None,
        )
        gaps, tiles = self.pattern.queries.gaps or self.pattern.keys.gaps, choose_tiles(own, walked, pressure)
        crowded = bias is not None or (self.turns is not None and self.dropout is not None)
        return tiles._replace(stages=1) if gaps and crowded else tiles  # or registers would spill

    def scoring(self) -> Scoring:
        dropout = None if self.dropout is None else draws(*self.dropout)
        bias = None if self.pattern.bias is None else matrices(self.pattern.bias)
        guarded = tl.constexpr(bias is not None or self.pattern.first is not None)
        precision = tl.constexpr("tf32" if self.uses_tf32() else "ieee")
        return Scoring(self.query.shape[-1] ** -0.5, bias, dropout, guarded, precision)

    def tables_by_query(self) -> Tables:
        return _tables(*self.pattern[:4])

    def windows_by_key(self) -> list[Tensor | None]:
        """Turn the windows round: they never fall, so the queries that read a key are a range too."""
        first, end = self.pattern[2:4]
        if first is None or end is None:
            return [None, None]
        keys = torch.arange(self.logits_shape()[4], device=end.device)
        return [
            torch.searchsorted(each.contiguous(), keys.repeat(*each.shape[:2], 1), right=True)
            for each in (end, first)
        ]


class Grid(NamedTuple):
    """Programs: ``splits`` for each of the ``tile_count`` tiles in each matrix of a 5-D ``shape``."""

    shape: tuple[int, ...]
    tiles: Tiles
    tile_count: int
    splits: int = 1


def run(kernel: Any, grid: tuple[int, int], tiles: Tiles, *arguments: object) -> Any:
    # Unless told that it may use every register, the assembler spills a few to fit one more program.
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": 255, "enable_fp_fusion": True}
    with np.errstate(all="ignore"):  # The interpreter would warn of each intended overflow to -inf.
        return kernel[grid](*arguments, **options)


def _launch(
    kernel: Any, call: Attention, grid: Grid, saved: list[Tensor], tables: Tables, *own: object
) -> Launch:
    sizes = Sizes(*disguise((*grid.shape[1:], grid.tile_count)))
    tile_shape = tl.constexpr(grid.tiles.own), tl.constexpr(grid.tiles.walked)
    inputs = [None if each is None else vectors(each) for each in (*call[:3], call.output_grad)]
    turns, frames = None, call.logits_shape()[3]
    if call.turns is not None:
        turns, frames = vectors(call.turns.transpose(0, 1))._replace(data=call.turns), call.turns.shape[1]
    turning = turns, turns if call.turns_keys else None, *disguise([call.logits_shape()[3] // frames])
    job = Job._make((*inputs, *turning, _statistics(call, saved), tables, call.scoring(), sizes, *tile_shape))
    programs = math.prod(grid.shape[:3]) * grid.tile_count, grid.splits
    return run(kernel, programs, grid.tiles, job, *own), programs, (job, *own)


def _over_queries(kernel: Any, call: Attention, saved: list[Tensor], *tensors: Tensor) -> Launch:
    *_, queries, keys = shape = call.logits_shape()
    tiles = call.tiles(queries, keys)
    grid = Grid(shape, tiles, triton.cdiv(queries, tiles.own))
    return _launch(kernel, call, grid, saved, call.tables_by_query(), *map(vectors, tensors))


def _clear_unheld(result: Tensor, sequences: Sequences, splits: int = 1) -> Tensor:
    """Zero a result, unless a kernel is sure to write every row."""
    sure = sequences.complete or (not sequences.gaps and sequences.rows.numel() * splits == result.shape[0])
    return result if sure else result.zero_()


def _partial_sums(result: Tensor, splits: int) -> Tensor:
    """Return where a kernel whose loop is split writes: ``result`` itself if it is not."""
    if splits == 1:
        return result
    return result.new_empty(len(result) * splits, *result.shape[1:], dtype=torch.float32)


def _add_up(partial_sums: Tensor, result: Tensor) -> None:
    if partial_sums is not result:
        result.copy_(partial_sums.unflatten(0, (len(result), -1)).sum(1))


def _statistics(call: Attention, saved: list[Tensor]) -> Statistics:
    """The peak stands in for what goes unused: Triton 3.6 garbles a tuple of views and None."""
    views = [statistic(each) for each in saved]
    baseline, shift = -1 if call.output_grad is not None else 0, 0 if call.pattern.bias is None else 2
    return Statistics(views[0], views[1], views[baseline], views[shift])


def forward(call: Attention, results: list[Tensor]) -> None:
    """Fill the output and the ``(batch, group, heads, queries)`` statistics, which are fresh."""
    output, *saved = results
    if output.shape[0] == 0 or call.key.shape[0] == 0:
        for result in results:
            result.zero_()
        return
    _clear_unheld(output, call.pattern.queries)
    form, tensors = call.form()
    with torch.cuda.device_of(output):
        form.launch("forward", tensors + results, lambda: _over_queries(forward_kernel, call, saved, output))


def backward(call: Attention, results: list[Tensor], grads: list[Tensor]) -> None:
    """Fill the gradients of the query, key and value, and of the bias if there is a fourth."""
    output, *saved = results
    if output.shape[0] == 0 or call.key.shape[0] == 0:
        for grad in grads:
            grad.zero_()
        return
    saved.append(torch.empty_like(saved[0]))  # the baseline
    form, tensors = call.form(output, _clear_unheld(grads[0], call.pattern.queries))
    tensors += saved
    with torch.cuda.device_of(output):
        form.launch("query", tensors, lambda: _over_queries(query_grad_kernel, call, saved, output, grads[0]))
        _key_value_grads(call, form, tensors, saved, grads[1:3])
        if len(grads) == 4:
            _bias_grad(call, form, tensors, saved, grads[3])


def _key_grid(call: Attention) -> Grid:
    *_, queries, keys = shape = call.logits_shape()
    tiles = call.tiles(keys, queries)
    count = triton.cdiv(keys, tiles.own)
    return Grid(
        shape, tiles, count, choose_splits(math.prod(shape[:3]) * count, triton.cdiv(queries, tiles.walked))
    )


def _key_value_grads(
    call: Attention, form: Form, tensors: list[Tensor | None], saved: list[Tensor], grads: list[Tensor]
) -> None:
    pattern, grid = call.pattern, form.once("key grid", lambda: _key_grid(call))
    sequences, splits, windows = pattern.keys, grid.splits, pattern.once("by key", call.windows_by_key)
    if sequences.shared:
        slots, offsets = pattern.once("slots", _slots_by_row, sequences.rows, len(call.key))
        sums = [
            grad.new_empty(slots.numel() * splits, *grad.shape[1:], dtype=torch.float32) for grad in grads
        ]
    else:
        slots = sequences.rows
        sums = [_clear_unheld(_partial_sums(grad, splits), sequences, splits) for grad in grads]

    def first() -> Launch:
        tables = _tables(sequences, pattern.queries, *windows)
        return _launch(key_value_grad_kernel, call, grid, saved, tables, scalars(slots), *map(vectors, sums))

    form.launch("key", [*tensors, *windows, slots, *sums], first)
    for parts, grad in zip(sums, grads, strict=True):
        if sequences.shared:
            arguments = vectors(parts), offsets * splits, vectors(grad)
            run(shared_grad_kernel, (len(grad), grid.shape[2]), Tiles(1, PARTS.value, 2), *arguments)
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


def _bias_grid(call: Attention, own_shape: torch.Size) -> tuple[Grid, Sizes, int]:
    """Return the grid over the bias, and the sizes and number of the tiles that each tile is broadcast to."""
    *_, queries, keys = shape = call.logits_shape()
    tiles = call.tiles(queries, keys)
    batches, groups, heads, lines = (full // own for full, own in zip(shape[:4], own_shape, strict=False))
    copied_tiles = triton.cdiv(lines, tiles.own)
    copy_count = batches * groups * heads * copied_tiles
    own_tiles = triton.cdiv(own_shape[3], tiles.own) * triton.cdiv(keys, tiles.walked)
    splits = choose_splits(math.prod(own_shape[:3]) * own_tiles, copy_count)
    copies = Sizes(*disguise((groups, heads, queries, keys, copied_tiles)))
    return Grid(own_shape, tiles, own_tiles, splits), copies, disguise([copy_count])[0]


def _bias_grad(
    call: Attention, form: Form, tensors: list[Tensor | None], saved: list[Tensor], grad: Tensor
) -> None:
    if grad.shape[-1] == 1:  # The softmax ignores what is added to all of a query's logits alike.
        grad.zero_()
        return
    grid, *copies = form.once("bias grid", lambda: _bias_grid(call, grad.shape))
    sums = _partial_sums(grad, grid.splits)
    form.launch(
        "bias",
        [*tensors, sums],
        lambda: _launch(bias_grad_kernel, call, grid, saved, call.tables_by_query(), matrices(sums), *copies),
    )
    _add_up(sums, grad)
