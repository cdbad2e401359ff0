"""Find the keys and values that a sequence reads, and put them in a thread's room."""

import math
from typing import Any

from axialformer.backends.cpu.compiling import kernel
from axialformer.backends.cpu.job import SELF
from axialformer.backends.cpu.rowwise import copy
from axialformer.backends.cpu.vectors import (
    LANES,
    entry,
    load_some,
    read,
    set_entry,
    splat,
    summed,
    write,
)


@kernel
def lookup(table: Any, room: Any, position: int) -> int:
    return entry(table.at, room.batch * table.batch + room.group * table.group + position * table.row)


@kernel
def _own_keys(job: Any, room: Any, start: int, count: int) -> None:
    room.key = room.projected + start * job.key_row + job.head_size
    room.key_grad = room.key - room.projected + room.projected_grad
    room.key_count = count
    for index in range(count):
        position = entry(room.positions, start + index)
        row = lookup(job.key_rows, room, position)
        set_entry(room.key_positions, index, position)
        set_entry(room.key_rows, index, row)
        room.hides |= row < 0


@kernel
def _gather_keys(job: Any, room: Any, start: int, count: int) -> None:
    """Copy the keys and values that these queries' windows span."""
    low, high, held, size = 0, job.key_length, 0, job.head_size
    if job.first.at:
        low = lookup(job.first, room, entry(room.positions, start))
        high = lookup(job.end, room, entry(room.positions, start + count - 1))
    key, value = job.key, job.value
    for position in range(low, high):
        row = lookup(job.key_rows, room, position)
        if row >= 0:
            set_entry(room.key_positions, held, position)
            set_entry(room.key_rows, held, row)
            for head in range(job.heads):
                target = room.keys + held * job.key_row + head * job.key_head
                copy(target, key.at + row * key.row + head * key.head, size)
                copy(target + size, value.at + row * value.row + head * value.head, size)
            held += 1
    room.key, room.key_grad, room.key_count = room.keys, room.keys_grad, held


@kernel
def _disarm(job: Any, room: Any) -> None:
    """A weight of 0 does not hide NaN, so move it from the keys and values to the scores."""
    size, heads = 2 * job.head_size, job.heads
    for index in range(room.key_count):
        row, poison = room.key + index * job.key_row, splat(0)
        for head in range(heads):
            write(room.spoiled + index * heads + head, 0)
            for column in range(0, size, LANES):
                poison += load_some(row + head * job.key_head + column, size - column) * 0.0
        if summed(poison) != 0:
            room.spoils = 1
            for head in range(heads):
                for at in range(row + head * job.key_head, row + head * job.key_head + size):
                    if not math.isfinite(read(at)):
                        write(at, 0)
                        write(room.spoiled + index * heads + head, math.nan)


@kernel
def open_sequence(job: Any, room: Any, start: int, stop: int) -> int:
    """Turn to the sequence that starts at this row of the task, and return its number of rows."""
    sequence, count = entry(room.sequences, start), 1
    while start + count < stop and entry(room.sequences, start + count) == sequence:
        count += 1
    room.batch, room.group = sequence // job.groups, sequence % job.groups
    room.hides = room.spoils = 0
    return count


@kernel
def find_keys(job: Any, room: Any, start: int, count: int) -> None:
    if job.core == SELF:
        _own_keys(job, room, start, count)
    else:
        _gather_keys(job, room, start, count)
    if room.hides or job.first.at or job.bias.at:
        _disarm(job, room)
