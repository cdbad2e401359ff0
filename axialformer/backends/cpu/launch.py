"""From tensors to a job: addresses, buffers, and how the work is shared."""

import ctypes
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from axialformer.backends.cpu import threads
from axialformer.backends.cpu.attention import BLOCK
from axialformer.backends.cpu.job import CROSS, GELU, NOTHING, SELF, Job, Room, Weights
from axialformer.backends.cpu.products import PANEL, padded
from axialformer.backends.cpu.tasks import compiled
from axialformer.backends.cpu.vectors import LANES

if TYPE_CHECKING:
    from axialformer.backends.cpu.ops import Call

_TASK_ROWS = 192
_LEAST_WORK = 2**18  # multiplications that are worth another thread
_MOST_COPIED = 2**26  # floats in the threads' copies of the gradients that they share


def _at(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr() >> 2


def _strides(tensor: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _table(table: Tensor) -> tuple[int, ...]:
    batch, group, position = _strides(table)
    return _at(table), batch, group, 0, position


def _heads(heads: Tensor) -> tuple[int, ...]:
    return _at(heads), 0, 0, heads.stride(1), heads.stride(0)


def _stride(width: int) -> int:
    """Whole vectors, and an odd number of them, so that rows spread over the cache's sets."""
    return padded(width) | LANES


def _lines(size: int) -> int:
    return -(-size // 64) * 64


@lru_cache(maxsize=256)
def _room(
    core: int, projects: bool, backwards: bool, rows: int, keys: int, biased: bool, *widths: int
) -> tuple[Room, int]:
    """Return where each buffer starts, and the size of them all."""
    normed, projected, mixed, update, key, head = widths
    sizes = dict.fromkeys(("rows", "sequences", "positions"), 2 * rows + 16)
    sizes |= dict.fromkeys(("key_rows", "key_positions"), 2 * keys)
    sizes |= dict.fromkeys(("first", "end", "peak", "total", "decay", "baseline", "draws", "ones"), PANEL)
    sizes |= dict.fromkeys(("queries", "gradients"), padded(head) * PANEL)
    sizes |= dict.fromkeys(("scores", "scores_grad"), BLOCK * PANEL)
    sizes |= {"column_draws": update, "bias": biased * keys * PANEL, "update": min(rows, _TASK_ROWS) * update}
    sizes |= {"normed": rows * normed, "projected": rows * projected, "mixed": rows * mixed}
    sizes["keys"] = keys * key * (core == CROSS)
    if backwards:
        sizes |= {f"{name}_grad": sizes[name] for name in ("projected", "mixed", "keys")}
        sizes["normed_grad"] = min(rows, _TASK_ROWS) * normed
    same = {} if projects else {"projected": "normed"}
    if core == NOTHING or (core == GELU and not backwards):
        same["mixed"] = "projected"
    elif projects and not backwards:
        same["mixed"] = "normed"
    if core < SELF and backwards:
        same["projected_grad"] = "mixed_grad"
    starts, end = {}, _lines(ctypes.sizeof(Room) // 4)
    for name, size in sizes.items():
        if name not in same:
            starts[name], end = end, end + _lines(size + LANES)
    for name, other in same.items():
        starts[name] = starts[other]
    return Room(**starts), end


class Launch:
    """A job, with the tensors that its addresses point into."""

    def __init__(self, call: "Call") -> None:
        self.call, self._held = call, []
        self.job = job = Job(core=call.core, residual=call.residual, heads=call.heads, epsilon=call.epsilon)
        self.count, job.width = len(call.x), call.x.shape[1:].numel()
        job.head_size = size = job.width // call.heads
        x = self.floats(call.x, strided=call.x.dim() == 3)
        job.x = _heads(x) if x.dim() == 3 else (_at(x), 0, 0, size, job.width)
        job.projected_width = job.mixed_width = job.result_width = job.width
        if call.norm_weight is not None:
            job.normalises = True
            job.norm_weight, job.norm_bias = (
                _at(self.floats(call.norm_weight)),
                _at(self.floats(call.norm_bias)),
            )
        if call.inward_weight is not None:
            job.inward = self._weights(call.inward_weight, call.inward_bias)
            job.outward = self._weights(call.outward_weight, call.outward_bias)
            job.projected_width, job.mixed_width = len(call.inward_weight), call.outward_weight.shape[1]
        job.normed_row = job.update_row = _stride(job.width)
        job.projected_row, job.mixed_row = _stride(job.projected_width), _stride(job.mixed_width)
        if call.query_rows is None:
            job.sequences, job.groups, job.length = 1, 1, self.count
        else:
            self._describe_attention()
        if call.seed is not None:
            job.seed = int(call.seed)
            job.weight_threshold, job.weight_gain = _dropout(call.weight_dropout)
            job.update_threshold, job.update_gain = _dropout(call.update_dropout)

    def floats(self, tensor: Tensor | None, strided: bool = False) -> Tensor | None:
        """Hold a tensor as float32: contiguous, or if ``strided`` only along its last axis."""
        if tensor is None:
            return None
        if tensor.dtype != torch.float32:
            tensor = tensor.float()
        if not strided or tensor.stride(-1) != 1:
            tensor = tensor.contiguous()
        self._held.append(tensor)
        return tensor

    def _weights(self, weight: Tensor, bias: Tensor | None) -> Weights:
        return Weights(_at(self.floats(weight)), _at(self.floats(bias)), weight.shape[1], weight.shape[0])

    def _describe_attention(self) -> None:
        call, job = self.call, self.job
        batch, job.groups, job.length = call.query_rows.shape
        job.sequences, job.key_length = batch * job.groups, call.key_rows.shape[2]
        job.query_rows, job.key_rows = _table(call.query_rows), _table(call.key_rows)
        size = job.head_size
        job.scale = size**-0.5
        if call.core == SELF:
            job.query_head, job.key_head, job.key_row = 3 * size, 3 * size, job.projected_row
        else:
            job.query_head, job.key_head, job.key_row = size, 2 * size, _stride(2 * job.width)
            job.key, job.value = _heads(self.floats(call.key, True)), _heads(self.floats(call.value, True))
        if call.first is not None:
            job.first, job.end = _table(call.first), _table(call.end)
        if call.bias is not None:
            bias = in_float32(call.bias)
            self._held.append(bias)
            job.bias = _at(bias), *_strides(bias)
        job.reads, job.turns = _at(self.floats(call.reads)), _at(self.floats(call.turns))

    def threads(self) -> int:
        job = self.job
        work = self.count * job.width * (job.projected_width + job.mixed_width + 2 * job.key_length)
        return max(1, min(torch.get_num_threads(), work // _LEAST_WORK))

    def run(self, team: int, splits: bool, backwards: bool) -> None:
        job, count = self.job, self.count
        if not count:
            return
        job.splits, job.parts, job.pair_cost = splits, team, job.core == SELF and not job.first.at
        job.task_rows = task_rows = -(-count // (-(-count // (_TASK_ROWS * team)) * team))
        team = team if splits else min(team, job.sequences)
        rows = min(
            count,
            task_rows
            + (min(task_rows, job.length) if splits and job.sequences > 1 else 0 if splits else job.length),
        )
        widths = job.normed_row, job.projected_row, job.mixed_row, job.update_row, job.key_row, job.head_size
        job.room, job.room_size = _room(
            job.core,
            bool(job.inward.weight),
            backwards,
            _lines(rows),
            _lines(job.key_length),
            bool(job.bias.at),
            *widths,
        )
        tasks = _lines(2 * (count // task_rows + 2))
        panels = 0
        if job.inward.weight:
            panels = (
                _lines(job.width) * (_lines(job.projected_width) + _lines(job.mixed_width)) * (1 + backwards)
            )
        memory = torch.empty(2 * tasks + panels + team * job.room_size, dtype=torch.float32, device="cpu")
        job.task_starts = start = _at(memory)
        job.task_costs, start = start + tasks, start + 2 * tasks
        job.rooms = start + panels
        if panels:
            inward, outward = (
                _lines(job.width) * _lines(each) for each in (job.projected_width, job.mixed_width)
            )
            job.inward.packed = start
            if backwards:
                job.inward.packed_back, job.outward.packed_back = start + inward, start + 2 * inward
            else:
                job.outward.packed = start + inward
        address = ctypes.addressof(job)
        threads.run(compiled(False), address, team)
        job.prepared, job.claimed_rooms, job.claimed_work = True, 0, 0
        threads.run(compiled(backwards), address, team)


def _dropout(rate: float) -> tuple[int, float]:
    threshold = min(round(rate * 2**32), 2**32 - 1)
    return threshold, 2**32 / (2**32 - threshold)


def in_float32(bias: Tensor) -> Tensor:
    """Keep a large finite bias finite: only ``-inf`` forbids a pair."""
    if bias.dtype == torch.float64:
        largest = torch.finfo(torch.float32).max
        bias = bias.where(bias.isinf(), bias.clamp(-largest, largest))
    return bias.float()


def forward(call: "Call", result: Tensor, mixed: Tensor, statistics: Tensor) -> None:
    launch = Launch(call)
    job = launch.job
    job.result, job.mixed, job.statistics = _at(result), _at(mixed), _at(statistics)
    launch.run(launch.threads(), call.core != SELF, backwards=False)


def backward(
    call: "Call", gradient: Tensor, mixed: Tensor, statistics: Tensor, needs: list[bool]
) -> list[Tensor]:
    """Return the gradients of x, of the keys beside their values, of the bias, and of all weights in a row."""
    launch = Launch(call)
    job, team, new = launch.job, launch.threads(), statistics.new_zeros
    job.result_grad, job.mixed, job.statistics = (
        _at(launch.floats(gradient)),
        _at(launch.floats(mixed)) if call.core >= SELF else 0,
        _at(statistics),
    )
    x_grad = statistics.new_empty(call.x.shape)
    keys_shape = (len(call.key), call.heads, 2, job.head_size) if call.core == CROSS else (0,)
    bias_shape = call.bias.shape if needs[0] else (0,)
    sizes = [0 if weight is None else weight.numel() for weight in call.weights()]

    # Threads need their own copy of a gradient unless each has whole sequences, which own their part of it.
    splits = call.core < SELF or (call.core == CROSS and (call.shared or job.sequences < 2 * team))
    copies_bias = needs[0] and (splits or bias_shape[0] * bias_shape[1] < job.sequences)
    copied = (
        sum(sizes) + splits * torch.Size(keys_shape).numel() + copies_bias * torch.Size(bias_shape).numel()
    )
    team = min(team, max(2, _MOST_COPIED // max(copied, 1)))
    weights, keys = new((team, sum(sizes))), new((team if splits else 1, *keys_shape))
    bias = new((team if copies_bias else 1, *bias_shape))
    job.x_grad, job.keys_grad = _at(x_grad), _at(keys)
    job.weights_part, job.keys_part, job.bias_part = (_strides(each)[0] for each in (weights, keys, bias))
    if needs[0]:
        job.bias_grad = _at(bias), *_strides(bias)[1:]
    starts = [_at(weights) + sum(sizes[:index]) for index in range(len(sizes))]
    job.norm_weight_grad, job.norm_bias_grad = starts[:2]
    job.inward.weight_grad, job.inward.bias_grad, job.outward.weight_grad, job.outward.bias_grad = (
        start * needed for start, needed in zip(starts[2:], needs[3:], strict=True)
    )
    launch.run(team, splits, backwards=True)
    return [x_grad, *(each.sum(0) if len(each) > 1 else each[0] for each in (keys, bias, weights))]
