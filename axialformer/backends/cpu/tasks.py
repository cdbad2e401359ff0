"""What each thread runs: cut the rows into tasks and pack the weights, then take tasks until none is left."""

from functools import cache
from typing import Any

from axialformer.backends.cpu import sublayer
from axialformer.backends.cpu.compiling import compiled, kernel
from axialformer.backends.cpu.job import ADD_UP, PREPARE, Job, Room
from axialformer.backends.cpu.keys import lookup
from axialformer.backends.cpu.products import PANEL, pack
from axialformer.backends.cpu.rowwise import place_buffers
from axialformer.backends.cpu.vectors import (
    claim,
    entry,
    hashed,
    job_at,
    room_at,
    set_entry,
    write,
    write_lane,
)

_ROOM, _CLAIMED_ROOMS, _CLAIMED_WORK = (
    each.offset // 4 for each in (Job.room, Job.claimed_rooms, Job.claimed_work)
)
_STRETCH = 8192  # floats of the weights' gradients that a thread adds up at a time
_BUFFERS = Room.batch.offset // 8


@kernel
def _row_at(job: Any, room: Any, position: int) -> int:
    return lookup(job.query_rows, room, position) if job.query_rows.at else position


@kernel
def _schedule(job: Any, room: Any) -> None:
    """Note where each task starts, as ``sequence * length + position``, and the cost of all before it."""
    tasks = held = cost = 0
    set_entry(job.memory + job.task_starts, 0, 0)
    set_entry(job.memory + job.task_costs, 0, 0)
    for sequence in range(job.sequences):
        room.batch, room.group, own = sequence // job.groups, sequence % job.groups, 0
        for position in range(job.length):
            own += _row_at(job, room, position) >= 0
            ends = position == job.length - 1
            if ends or (job.splits and own == job.task_rows):
                held, cost, own = held + own, cost + own * (job.width + job.pair_cost * own), 0
                if held >= job.task_rows or (ends and sequence == job.sequences - 1):
                    tasks, held = tasks + 1, 0
                    set_entry(job.memory + job.task_starts, tasks, sequence * job.length + position + 1)
                    set_entry(job.memory + job.task_costs, tasks, cost)
    job.task_count = tasks


@kernel
def _new_room(job: Any, address: int) -> Any:
    base = job.memory + job.rooms + claim(address + _CLAIMED_ROOMS) * job.room_size
    place_buffers(base, address + _ROOM, _BUFFERS)
    room = room_at(base)
    write(room.ones, 1)
    for lane in range(PANEL):  # with no window, a lane reads every position
        write_lane(room.first + lane, 0)
        write_lane(room.end + lane, job.key_length)
    if job.update_threshold:
        for column in range(job.width):
            write_lane(room.column_draws + column, hashed(hashed(job.seed, 0), column))
    return room


@kernel
def _list_rows(job: Any, room: Any, task: int) -> int:
    start, stop, rows = (
        entry(job.memory + job.task_starts, task),
        entry(job.memory + job.task_starts, task + 1),
        0,
    )
    for sequence in range(start // job.length, (stop - 1) // job.length + 1):
        room.batch, room.group, offset = sequence // job.groups, sequence % job.groups, sequence * job.length
        for position in range(max(start - offset, 0), min(stop - offset, job.length)):
            row = _row_at(job, room, position)
            if row >= 0:
                set_entry(room.rows, rows, row)
                set_entry(room.sequences, rows, sequence)
                set_entry(room.positions, rows, position)
                rows += 1
    return rows


@kernel
def _prepare(job: Any, room: Any, address: int) -> None:
    panels = (max(job.width, job.projected_width) + PANEL - 1) // PANEL
    work = claim(address + _CLAIMED_WORK)
    while work <= 4 * panels:
        layer, backwards = job.inward if work & 1 else job.outward, work & 2 != 0
        if work == 0:
            _schedule(job, room)
        elif job.packs and layer.weight and (backwards == job.backwards or (job.backwards and work & 1)):
            pack(layer, job.memory, backwards, (work - 1) // 4 * PANEL)
        work = claim(address + _CLAIMED_WORK)


@kernel
def _sums_of(job: Any, part: int) -> int:
    return job.memory + job.other_sums + (part - 1) * job.weights_part if part else job.sums


@kernel
def _add_up(job: Any, address: int) -> None:
    start = claim(address + _CLAIMED_WORK) * _STRETCH
    while start < job.weights_size:
        for part in range(1, job.parts):
            total = job.sums + start
            sublayer.add(total, total, _sums_of(job, part) + start, min(_STRETCH, job.weights_size - start))
        start = claim(address + _CLAIMED_WORK) * _STRETCH


def _forward(pointer: int) -> None:
    address = pointer >> 2
    job = job_at(address)
    room = _new_room(job, address)
    if job.phase == PREPARE:
        _prepare(job, room, address)
        return
    task = claim(address + _CLAIMED_WORK)
    while task < job.task_count:
        sublayer.forward(job, room, _list_rows(job, room, task))
        task = claim(address + _CLAIMED_WORK)


def _backward(pointer: int) -> None:
    """Each part is a fixed run of tasks with sums of its own, so the result does not depend on timing."""
    address = pointer >> 2
    job = job_at(address)
    if job.phase == ADD_UP:
        _add_up(job, address)
        return
    room, total = _new_room(job, address), entry(job.memory + job.task_costs, job.task_count)
    room.part = claim(address + _CLAIMED_WORK)
    while room.part < job.parts:
        room.sums = _sums_of(job, room.part)
        sublayer.clear(room.sums, job.weights_size)
        for task in range(job.task_count):
            middle = (
                entry(job.memory + job.task_costs, task) + entry(job.memory + job.task_costs, task + 1)
            ) // 2
            if middle * job.parts // (total + 1) == room.part:
                sublayer.backward(job, room, _list_rows(job, room, task))
        room.part = claim(address + _CLAIMED_WORK)


@cache
def entry_point(backwards: bool) -> Any:
    """Return a C function of a job's byte address, for every thread to call."""
    return compiled(_backward if backwards else _forward)
