"""From tensors to a job: addresses, buffers, and how the work is shared."""

import ctypes
import math
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from axialformer.backends.cpu import threads
from axialformer.backends.cpu.attention import BLOCK
from axialformer.backends.cpu.job import CROSS, GELU, NOTHING, SELF, Job, Room, Weights
from axialformer.backends.cpu.memory import Holder, address, copies, lines, strides
from axialformer.backends.cpu.ops import Call
from axialformer.backends.cpu.products import PANEL, padded
from axialformer.backends.cpu.tasks import entry_point
from axialformer.backends.cpu.vectors import LANES, dropout_terms

_TASK_ROWS = 192


def forward(call: Call, result: Tensor, mixed: Tensor, statistics: Tensor) -> None:
    holder = Holder()
    job = _describe(call, holder)
    job.result, job.mixed, job.statistics = address(result), address(mixed), address(statistics)
    _run(job, len(call.x), _team(job, len(call.x)), call.core != SELF, backwards=False)


def backward(
    call: Call, gradient: Tensor, mixed: Tensor, statistics: Tensor, needs: list[bool]
) -> list[Tensor]:
    """Return the gradients of x, of the keys beside their values, of the bias, and of all weights in a row."""
    holder, count = Holder(), len(call.x)
    job = _describe(call, holder)
    job.result_grad, job.mixed, job.statistics = (
        holder.hold(gradient),
        holder.hold(mixed),
        address(statistics),
    )
    keys = (0,) if call.key is None else (len(call.key), call.heads, 2, job.head_size)
    bias = call.bias.shape if call.bias is not None and needs[0] else (0, 0)
    sizes = [0 if weight is None else weight.numel() for weight in call.weights()]

    # Each thread needs its own copy of a gradient, unless it has whole sequences that own their part of it.
    team = _team(job, count)
    splits = call.core != SELF and (call.shared or job.sequences < 2 * team or team * keys[0] <= count)
    shares_bias = splits or bias[0] * bias[1] < job.sequences
    team = copies(team, sum(sizes) + splits * math.prod(keys) + shares_bias * math.prod(bias))
    shapes = (team if splits else 1, *keys), (team if shares_bias else 1, *bias), (team, sum(sizes))
    x_grad, sums = statistics.new_empty(call.x.shape), [statistics.new_zeros(shape) for shape in shapes]
    job.x_grad, job.keys_grad = address(x_grad), address(sums[0])
    job.keys_part, job.bias_part, job.weights_part = (strides(each)[0] for each in sums)
    if needs[0]:
        job.bias_grad = address(sums[1]), *strides(sums[1])[1:]
    job.norm_weight_grad, job.norm_bias_grad, *starts = accumulate(sizes[:-1], initial=address(sums[2]))
    starts = [start * needed for start, needed in zip(starts, needs[3:], strict=True)]
    job.inward.weight_grad, job.inward.bias_grad, job.outward.weight_grad, job.outward.bias_grad = starts
    _run(job, count, team, splits, backwards=True)
    return [x_grad, *(each.sum(0) if len(each) > 1 else each[0] for each in sums)]


def _describe(call: Any, holder: Holder) -> Job:
    width = call.x.shape[1:].numel()
    size, projected, mixed = width // call.heads, width, width
    job = Job(core=call.core, residual=call.residual, heads=call.heads, head_size=size, epsilon=call.epsilon)
    job.x = holder.heads(call.x) if call.x.dim() == 3 else (holder.hold(call.x), 0, 0, size, width)
    job.norm_weight, job.norm_bias = holder.hold(call.norm_weight), holder.hold(call.norm_bias)
    if call.inward_weight is not None:
        projected, mixed = call.inward_weight.shape[0], call.outward_weight.shape[1]
        job.inward = Weights(holder.hold(call.inward_weight), holder.hold(call.inward_bias), width, projected)
        job.outward = Weights(holder.hold(call.outward_weight), holder.hold(call.outward_bias), mixed, width)
    job.width, job.projected_width, job.mixed_width = width, projected, mixed
    job.normed_row, job.projected_row, job.mixed_row = _stride(width), _stride(projected), _stride(mixed)
    if call.seed is not None:
        job.seed = int(call.seed)
        job.weight_threshold, job.weight_gain = dropout_terms(call.weight_dropout)
        job.update_threshold, job.update_gain = dropout_terms(call.update_dropout)
    if call.core < SELF:
        job.sequences, job.groups, job.length = 1, 1, len(call.x)
        return job

    batch, job.groups, job.length = call.query_rows.shape
    job.sequences, job.key_length, job.scale = batch * job.groups, call.key_rows.shape[2], size**-0.5
    job.query_rows, job.key_rows = _table(call.query_rows), _table(call.key_rows)
    if call.core == SELF:
        job.query_head, job.key_head, job.key_row = 3 * size, 3 * size, job.projected_row
    else:
        job.query_head, job.key_head, job.key_row = size, 2 * size, _stride(2 * width)
        job.key, job.value = holder.heads(call.key), holder.heads(call.value)
    if call.first is not None:
        job.first, job.end = _table(call.first), _table(call.end)
    if call.bias is not None:
        job.bias = holder.bias(call.bias)
    job.reads, job.turns = holder.hold(call.reads), holder.hold(call.turns)
    return job


def _table(table: Tensor) -> tuple[int, ...]:
    batch, group, position = strides(table)
    return address(table), batch, group, 0, position


def _stride(width: int) -> int:
    """Whole vectors, and an odd number of them, so that rows spread over the cache's sets."""
    return padded(width) | LANES


def _team(job: Job, count: int) -> int:
    return threads.worth(count * job.width * (job.projected_width + job.mixed_width + 2 * job.key_length))


def _run(job: Job, count: int, team: int, splits: bool, backwards: bool) -> None:
    if not count:
        return
    tasks = math.ceil(count / (_TASK_ROWS * team)) * team
    job.task_rows = rows = math.ceil(count / tasks)
    job.splits, job.parts, job.pair_cost = splits, team, job.core == SELF and not job.first.at
    if job.core >= SELF:  # a task may run on to the end of a sequence, or of a piece of one
        rows = min(count, rows + (min(rows, job.length) if splits else job.length))
    team = team if splits else min(team, job.sequences)
    projects = bool(job.inward.weight)
    widths = job.normed_row, job.projected_row, job.mixed_row, job.key_row, job.head_size
    job.room, job.room_size = _room(
        job.core, projects, backwards, bool(job.bias.at), lines(rows), lines(job.key_length), *widths
    )
    inward, outward = (
        projects * lines(job.width) * lines(each) for each in (job.projected_width, job.mixed_width)
    )
    table = lines(2 * (count // job.task_rows + 2))
    sizes = table, table, inward, outward, inward * backwards, team * job.room_size
    memory = torch.empty(sum(sizes), dtype=torch.float32, device="cpu")
    job.task_starts, job.task_costs, *panels, job.rooms = accumulate(sizes[:-1], initial=address(memory))
    if projects and backwards:
        job.inward.packed, job.outward.packed_back, job.inward.packed_back = panels
    elif projects:
        job.inward.packed, job.outward.packed, _ = panels
    threads.run(entry_point(False), job, team)
    job.prepared, job.claimed_rooms, job.claimed_work = True, 0, 0
    threads.run(entry_point(backwards), job, team)


@lru_cache(maxsize=256)
def _room(
    core: int, projects: bool, backwards: bool, biased: bool, rows: int, keys: int, *widths: int
) -> tuple[Room, int]:
    """Return where each of a thread's buffers starts, and the size of them all."""
    normed, projected, mixed, key, head = widths
    sizes = dict.fromkeys(("rows", "sequences", "positions"), 2 * rows)
    sizes |= dict.fromkeys(("key_rows", "key_positions"), 2 * keys)
    sizes |= dict.fromkeys(("first", "end", "peak", "total", "decay", "baseline", "draws", "ones"), PANEL)
    sizes |= dict.fromkeys(("queries", "gradients"), padded(head) * PANEL)
    sizes |= dict.fromkeys(("scores", "scores_grad"), BLOCK * PANEL)
    sizes |= {"normed": rows * normed, "projected": rows * projected, "mixed": rows * mixed}
    sizes |= {"update": min(rows, _TASK_ROWS) * normed, "column_draws": normed}
    sizes |= {"keys": keys * key * (core == CROSS), "bias": biased * keys * PANEL}
    if backwards:
        sizes |= {f"{name}_grad": sizes[name] for name in ("projected", "mixed", "keys")}
    same = {} if projects else {"projected": "normed"}
    if core == NOTHING or (core == GELU and not backwards):
        same["mixed"] = "projected"
    elif projects and not backwards:
        same["mixed"] = "normed"
    if core < SELF and backwards:
        same["projected_grad"] = "mixed_grad"
    own = {name: lines(size + 64) for name, size in sizes.items() if name not in same}  # reads may overshoot
    *starts, end = accumulate(own.values(), initial=lines(ctypes.sizeof(Room)))
    room = Room(**dict(zip(own, starts, strict=True)))
    for name, other in same.items():
        setattr(room, name, getattr(room, other))
    return room, end
