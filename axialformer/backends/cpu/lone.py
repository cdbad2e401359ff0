"""Inference for a sequence with one query, as in a live frame, which would leave all other lanes idle."""

from typing import Any

from axialformer.backends.cpu.attention import LOWEST, exponentiate, scale_rows
from axialformer.backends.cpu.compiling import kernel
from axialformer.backends.cpu.keys import lookup
from axialformer.backends.cpu.products import PANEL
from axialformer.backends.cpu.vectors import (
    LANES,
    at_least,
    entry,
    load,
    load_some,
    prefetch,
    read,
    set_entry,
    splat,
    store,
    store_some,
    summed,
    write,
)

_AHEAD = 8  # keys between asking for one and using it


@kernel
def attend_one(job: Any, room: Any, index: int) -> None:
    """The keys are read where they are, and the heads lie along the lanes."""
    size, heads, key, value, scale = job.head_size, job.heads, job.key, job.value, job.scale
    query, mixed = room.projected + index * job.projected_row, room.mixed + index * job.mixed_row
    position, end, query_head, rows, scores = 0, job.key_length, job.query_head, room.key_rows, room.scores
    if job.first.at:
        position, end = (
            lookup(job.first, room, entry(room.positions, index)),
            lookup(job.end, room, entry(room.positions, index)),
        )
    held = 0
    for each in range(position, end):
        set_entry(rows, held, lookup(job.key_rows, room, each))
        held += entry(rows, held) >= 0
    for lane in range(0, heads, LANES):
        store(room.peak + lane, splat(LOWEST))
        store(room.total + lane, splat(0))
    for column in range(0, heads * size, LANES):
        store(mixed + column, splat(0))
    key_at, key_row, key_head, value_at, value_row, value_head = (
        key.at,
        key.row,
        key.head,
        value.at,
        value.row,
        value.head,
    )
    for block in range(0, held, _AHEAD * 2):
        stop = min(block + _AHEAD * 2, held)
        for number in range(block, stop):
            row, later = key_at + entry(rows, number) * key_row, entry(rows, min(number + _AHEAD, held - 1))
            for head in range(heads):
                total = splat(0)
                for column in range(0, size, LANES):
                    prefetch(key_at + later * key_row + head * key_head + column)
                    prefetch(value_at + later * value_row + head * value_head + column)
                    own = load_some(query + head * query_head + column, size - column)
                    total += own * load_some(row + head * key_head + column, size - column)
                write(scores + (number - block) * PANEL + head, summed(total) * scale)
        exponentiate(job, room, heads, block, stop)
        for head in range(heads):
            for column in range(0, size, LANES):
                at, source = mixed + head * size + column, value_at + head * value_head + column
                total = load(at) * read(room.decay + head)
                for number in range(block, stop):
                    weight = read(scores + (number - block) * PANEL + head)
                    total += load_some(source + entry(rows, number) * value_row, size - column) * weight
                store_some(at, size - column, total)
    for lane in range(0, heads, LANES):
        store(room.total + lane, 1.0 / at_least(load(room.total + lane), splat(1)))
    scale_rows(mixed, size, heads, size, room.total)
