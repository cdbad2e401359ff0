"""A task's rows on their way through a sublayer, forward and backward, without leaving the cache."""

from typing import Any

import numpy as np

from axialformer.backends.cpu.attention import attend, attend_backward
from axialformer.backends.cpu.compiling import inlined, kernel
from axialformer.backends.cpu.job import CROSS, NOTHING, SELF, TASK_ROWS
from axialformer.backends.cpu.keys import find_keys, open_sequence
from axialformer.backends.cpu.lone import attend_one
from axialformer.backends.cpu.products import multiply, project, project_back
from axialformer.backends.cpu.rowwise import activate, copy, normalise, normalise_backward
from axialformer.backends.cpu.vectors import (
    LANES,
    entry,
    kept,
    load,
    load_some,
    prefetch,
    read,
    splat,
    store,
    store_some,
    turned,
)

_AHEAD = 4  # rows between asking for one and using it
_LINE = 16  # floats in a line of the cache


@kernel
def _ask_ahead(room: Any, index: int, matrix: int, stride: int, width: int) -> None:
    row = matrix + entry(room.rows, index + _AHEAD) * stride  # past the last it is rubbish, which is harmless
    for address in range(row, row + width, _LINE):
        prefetch(address)


@kernel
def _turn(job: Any, room: Any, projected: int, start: int, stop: int, sign: float) -> None:
    """Rotate the queries, and the keys if they are the rows' own."""
    size = job.head_size
    for index in range(start, stop):
        row, turns = projected + index * job.projected_row, job.turns + entry(room.rows, index) * size
        for column in range(0, size, LANES):
            turn = load_some(turns + column, size - column)
            for head in range(row + column, row + job.projected_width, job.query_head):
                store_some(head, size - column, turned(load(head), turn, sign))
                if job.own_keys:
                    store_some(head + size, size - column, turned(load(head + size), turn, sign))


@kernel
def _enter(job: Any, room: Any, start: int, stop: int) -> None:
    """Gather rows, normalise them, and project them."""
    x, layer, size = job.x, job.inward, job.head_size
    for index in range(start, stop):
        source, target = x.at + entry(room.rows, index) * x.row, room.normed + index * job.normed_row
        _ask_ahead(room, index, x.at, x.row, job.width)
        if job.norm_weight:
            normalise(job, target, source)
        else:
            for head in range(job.heads):
                copy(target + head * size, source + head * x.head, size)
    if layer.weight and not (job.backwards and job.core == NOTHING):
        normed, projected = room.normed + start * job.normed_row, room.projected + start * job.projected_row
        project(job, room, layer, projected, job.projected_row, normed, job.normed_row, stop - start)
    if job.turns:
        _turn(job, room, room.projected, start, stop, np.float32(1))
    if job.own_keys and job.core == CROSS:
        for index in range(start, stop):
            source = room.projected + index * job.projected_row + size
            target = job.key.at + (job.first_own_key + entry(room.rows, index)) * job.key.row
            for head in range(job.heads):
                copy(target + head * job.key.head, source + head * job.query_head, 2 * size)


@kernel
def _thinned(job: Any, room: Any, target: int, source: int, added: int, row: int) -> None:
    """Copy a row through dropout, onto the row at ``added``. One that had nothing to read is 0."""
    width, threshold = job.result_width, job.update_threshold
    reads = not job.reads or read(job.reads + row) != 0
    for column in range(0, width, LANES):
        value = load_some(source + column, width - column) if reads else splat(0)
        if threshold:
            value *= kept(load(room.column_draws + column), row, threshold, job.update_gain)
        if added:
            value += load_some(added + column, width - column)
        store_some(target + column, width - column, value)


@inlined
def forward(job: Any, room: Any, rows: int) -> None:
    layer, width = job.outward, job.result_width
    start = 0
    if job.core >= SELF:
        for block in range(0, rows, TASK_ROWS):
            _enter(job, room, block, min(block + TASK_ROWS, rows))
        while start < rows:
            count = open_sequence(job, room, start, rows)
            if count == 1 and job.lone:
                attend_one(job, room, start)
            else:
                find_keys(job, room, start, count)
                attend(job, room, start, count)
            start += count
    for block in range(0, rows, TASK_ROWS):
        count, mixed = min(TASK_ROWS, rows - block), room.mixed + block * job.mixed_row
        if job.core < SELF:
            _enter(job, room, block, block + count)
        if NOTHING < job.core < SELF:
            activate(job, mixed, room.projected + block * job.projected_row, count * job.mixed_row, False)
        update = mixed
        if layer.weight:
            update = room.update
            project(job, room, layer, update, job.normed_row, mixed, job.mixed_row, count)
        for index in range(count):
            row = entry(room.rows, block + index)
            _ask_ahead(room, block + index, job.result, width, width)
            added = job.x.at + row * job.x.row if job.residual else 0
            _thinned(job, room, job.result + row * width, update + index * job.result_row, added, row)
            if job.mixed:
                copy(job.mixed + row * job.mixed_width, mixed + index * job.mixed_row, job.mixed_width)


@kernel
def _project_backward(
    job: Any, room: Any, layer: Any, x: int, x_grad: int, x_row: int, gradient: int, row: int, count: int
) -> None:
    inputs, outputs = layer.inputs, layer.outputs
    if layer.learns_weight:
        total = room.sums + layer.weight_grad
        multiply(total, inputs, gradient, 1, row, x, x_row, total, inputs, outputs, inputs, count)
    if layer.learns_bias:
        total = room.sums + layer.bias_grad
        multiply(total, 0, room.ones, 0, 0, gradient, row, total, 0, 1, outputs, count)
    project_back(job, layer, x_grad, x_row, gradient, row, count)


@kernel
def _leave_backward(job: Any, room: Any, start: int, stop: int) -> None:
    """From the result's gradient to that of the core's output."""
    width, mixed_row = job.result_width, job.mixed_row
    mixed, mixed_grad = room.mixed + start * mixed_row, room.mixed_grad + start * mixed_row
    update = room.update if job.outward.weight else mixed_grad
    for index in range(start, stop):
        row = entry(room.rows, index)
        _ask_ahead(room, index, job.result_grad, width, width)
        _thinned(job, room, update + (index - start) * job.result_row, job.result_grad + row * width, 0, row)
        if job.mixed:
            _ask_ahead(room, index, job.mixed, job.mixed_width, job.mixed_width)
            copy(room.mixed + index * mixed_row, job.mixed + row * job.mixed_width, job.mixed_width)
    if NOTHING < job.core < SELF:
        activate(job, mixed, room.projected + start * mixed_row, (stop - start) * mixed_row, True)
    if job.outward.weight:
        _project_backward(
            job, room, job.outward, mixed, mixed_grad, mixed_row, update, job.normed_row, stop - start
        )
    if NOTHING < job.core < SELF:
        for offset in range(start * mixed_row, stop * mixed_row, LANES):
            store(room.mixed_grad + offset, load(room.mixed_grad + offset) * load(room.projected + offset))


@kernel
def add(target: int, left: int, right: int, width: int) -> None:
    for column in range(0, width, LANES):
        total = load_some(left + column, width - column) + load_some(right + column, width - column)
        store_some(target + column, width - column, total)


@kernel
def _enter_backward(job: Any, room: Any, start: int, stop: int) -> None:
    width, normed_row = job.width, job.normed_row
    normed_grad = projected_grad = room.projected_grad + start * job.projected_row
    if job.turns:
        _turn(job, room, room.projected_grad, start, stop, np.float32(-1))
    if job.inward.weight:
        normed, normed_grad = room.normed + start * normed_row, room.update
        _project_backward(
            job,
            room,
            job.inward,
            normed,
            normed_grad,
            normed_row,
            projected_grad,
            job.projected_row,
            stop - start,
        )
    for index in range(start, stop):
        row, gradient = entry(room.rows, index), normed_grad + (index - start) * normed_row
        _ask_ahead(room, index, job.x_grad, width, width)
        if job.norm_weight:
            normalise_backward(job, gradient, job.x.at + row * job.x.row, room.sums)
        if job.residual:
            add(job.x_grad + row * width, gradient, job.result_grad + row * width, width)
        else:
            copy(job.x_grad + row * width, gradient, width)


@kernel
def clear(start: int, size: int) -> None:
    for address in range(start, start + size, LANES):
        store_some(address, start + size - address, splat(0))


@inlined
def backward(job: Any, room: Any, rows: int) -> None:
    """The norm and the first product are done again, which costs less than storing and fetching them."""
    for block in range(0, rows, TASK_ROWS):
        stop = min(block + TASK_ROWS, rows)
        _enter(job, room, block, stop)
        _leave_backward(job, room, block, stop)
    start = 0
    while job.core >= SELF and start < rows:
        count = open_sequence(job, room, start, rows)
        find_keys(job, room, start, count)
        clear(room.projected_grad + start * job.projected_row, count * job.projected_row)
        if job.core == CROSS:
            clear(room.keys_grad, room.key_count * job.key_row)
        attend_backward(job, room, start, count)
        if job.core == CROSS:
            width = 2 * job.mixed_width
            for index in range(room.key_count):
                total = job.keys_grad + room.part * job.keys_part + entry(room.key_rows, index) * width
                add(total, total, room.keys_grad + index * job.key_row, width)
        start += count
    for block in range(0, rows, TASK_ROWS):
        _enter_backward(job, room, block, min(block + TASK_ROWS, rows))
