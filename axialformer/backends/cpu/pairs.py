"""Attention over listed pairs, forward and backward.

No pair is projected. ``q . (W r)`` is ``(q W) . r``, and a weighted sum of ``W r`` is ``W`` times that of
``r``. Two roles mirror each other: queries meet keys, and in backward the result's gradient meets values.
"""

from functools import cache
from typing import Any

from axialformer.backends.cpu.attention import LOG2_E, LOWEST
from axialformer.backends.cpu.compiling import compiled, kernel
from axialformer.backends.cpu.job import PairJob, PairRoom
from axialformer.backends.cpu.products import multiply
from axialformer.backends.cpu.rowwise import copy, place_buffers
from axialformer.backends.cpu.vectors import (
    LANES,
    at_least,
    claim,
    entry,
    exp2,
    hashed,
    kept,
    load,
    load_some,
    prefetch,
    read,
    record_at,
    set_entry,
    splat,
    store,
    store_some,
    summed,
    write,
    write_lane,
)

CHUNK = 24  # queries whose products with the weights are done together
_ROOM, _CLAIMED_ROOMS, _CLAIMED_WORK = (
    each.offset // 4 for each in (PairJob.room, PairJob.claimed_rooms, PairJob.claimed_work)
)
_BUFFERS = PairRoom.count.offset // 8
_job_at, _room_at = record_at(PairJob), record_at(PairRoom)


@kernel
def _new_room(job: Any, address: int) -> Any:
    base = job.rooms + claim(address + _CLAIMED_ROOMS) * job.room_size
    place_buffers(base, address + _ROOM, _BUFFERS)
    room = _room_at(base)
    for head in range(job.heads):
        write_lane(room.draws + head, hashed(job.seed, head))
    return room


@kernel
def _absorb(job: Any, role: Any, absorbed: int, start: int, rows: int) -> None:
    """Take a chunk's queries, or gradients, through the weights into the features' space."""
    x, width, size = role.reader, job.feature_row, job.head_size
    for head in range(job.heads if width else 0):
        left, weight = x.at + start * x.row + head * x.head, role.weight + 2 * head * size * width
        multiply(
            absorbed + head * width, job.heads * width, left, x.row, 1, weight, width, 0, 0, rows, width, size
        )


@kernel
def _release(job: Any, role: Any, target: int, pooled: int, rows: int) -> None:
    """Add a chunk's pooled features to its heads."""
    width, size, heads = job.feature_row, job.head_size, job.heads
    for head in range(heads if width else 0):
        at, weight = target + head * size, role.transposed + 2 * head * job.pair_dim * job.transposed_row
        left, row = pooled + head * width, heads * size
        multiply(
            at, row, left, heads * width, 1, weight, job.transposed_row, at, row, rows, size, job.pair_dim
        )


@kernel
def _gather(job: Any, room: Any, row: int) -> None:
    """List a query's links, and copy their features."""
    count, pair_dim = 0, job.pair_dim
    for link in range(entry(job.offsets, row), entry(job.offsets, row + 1)):
        if entry(job.keys, link) >= 0:
            set_entry(room.links, count, link)
            source = job.features + entry(job.order, link) * pair_dim
            for column in range(0, pair_dim, LANES):
                prefetch(source + 8 * pair_dim + column)  # pairs usually come in order
                store(
                    room.features + count * job.feature_row + column,
                    load_some(source + column, pair_dim - column),
                )
            count += 1
    room.count = count


@kernel
def _match(job: Any, room: Any, role: Any, row: int, absorbed: int, scores: int) -> None:
    """For each link and head, the product of what reads with what is read, features included."""
    size, width, heads = job.head_size, job.feature_row, job.heads
    own, own_head, held_head = role.reader.at + row * role.reader.row, role.reader.head, role.held.head
    for index in range(room.count):
        held = role.held.at + entry(job.keys, entry(room.links, index)) * role.held.row
        features, target = room.features + index * width, scores + index * job.head_row
        for head in range(heads):
            total = splat(0)
            for column in range(0, size, LANES):
                left = load_some(own + head * own_head + column, size - column)
                total += left * load_some(held + head * held_head + column, size - column)
            for column in range(0, width, LANES):
                total += load(absorbed + head * width + column) * load(features + column)
            write(target + head, summed(total))


@kernel
def _softmax(job: Any, room: Any) -> None:
    """Scores become shares, and weights are the shares after dropout."""
    step, scale, bias = job.head_row, job.scale, job.bias
    for lane in range(0, job.heads, LANES):
        peak, total, left = splat(LOWEST), splat(0), job.heads - lane
        for index in range(room.count):
            at = room.shares + index * step + lane
            score = load_some(at, left) * scale
            if bias.at:
                added = bias.at + entry(room.links, index) * bias.row
                score += load_some(added + lane, left) if bias.head else splat(read(added))
            store(at, score)
            peak = at_least(peak, score)
        for at in range(room.shares + lane, room.shares + room.count * step, step):
            store(at, exp2((load(at) - peak) * LOG2_E))
            total += load(at)
        inverse, seeds = 1.0 / at_least(total, splat(1)), load(room.draws + lane)
        for index in range(room.count):
            offset = index * step + lane
            share = load(room.shares + offset) * inverse
            store(room.shares + offset, share)
            store(
                room.weights + offset, share * kept(seeds, entry(room.links, index), job.threshold, job.gain)
            )


@kernel
def _mix(job: Any, room: Any, held: Any, weights: int, target: int, pooled: int) -> None:
    """Write the weighted sums of the linked rows, unless there is no ``target``, and of their features."""
    size, step, width = job.head_size, job.head_row, job.feature_row
    keys, links, stride = job.keys, room.links, held.row
    for head in range(job.heads if target else 0):
        for column in range(0, size, LANES):
            total, source = splat(0), held.at + head * held.head + column
            for index in range(room.count):
                row = load_some(source + entry(keys, entry(links, index)) * stride, size - column)
                total += row * read(weights + index * step + head)
            store_some(target + head * size + column, size - column, total)
    multiply(pooled, width, weights, 1, step, room.features, width, 0, 0, job.heads, width, room.count)


def _forward(pointer: int) -> None:
    job = _job_at(pointer >> 2)
    room, size, dim = _new_room(job, pointer >> 2), job.heads * job.feature_row, job.heads * job.head_size
    start = claim((pointer >> 2) + _CLAIMED_WORK) * CHUNK
    while start < job.rows:
        rows = min(CHUNK, job.rows - start)
        _absorb(job, job.asking, room.absorbed, start, rows)
        for index in range(rows):
            _gather(job, room, start + index)
            _match(job, room, job.asking, start + index, room.absorbed + index * size, room.shares)
            _softmax(job, room)
            _mix(
                job,
                room,
                job.giving.held,
                room.weights,
                job.result + (start + index) * dim,
                room.pooled + index * size,
            )
        _release(job, job.giving, job.result + start * dim, room.pooled, rows)
        start = claim((pointer >> 2) + _CLAIMED_WORK) * CHUNK


@kernel
def _softmax_backward(job: Any, room: Any) -> None:
    """The weights' gradient becomes that of the unscaled scores."""
    step, size = job.head_row, room.count * job.head_row
    for lane in range(0, job.heads, LANES):
        baseline, left = splat(0), job.heads - lane
        for offset in range(lane, size, step):
            weighted = load_some(room.scores_grad + offset, left) * load(room.weights + offset)
            store(room.scores_grad + offset, weighted)
            baseline += weighted
        for index in range(room.count):
            offset = index * step + lane
            gradient = load(room.scores_grad + offset) - load(room.shares + offset) * baseline
            store(room.scores_grad + offset, gradient * job.scale)
            if job.bias_grad:
                store_some(job.bias_grad + entry(room.links, index) * job.heads + lane, left, gradient)


@kernel
def _spread(job: Any, room: Any, role: Any, row: int, weights: int) -> None:
    """Add to the gradients of the keys, or values, that a row read."""
    size, heads, own = job.head_size, job.heads, role.reader.at + row * role.reader.row
    base, own_head = role.held_grad + room.part * job.held_part, role.reader.head
    for index in range(room.count):
        target = base + entry(job.keys, entry(room.links, index)) * 2 * heads * size
        for head in range(heads):
            weight = read(weights + index * job.head_row + head)
            for column in range(0, size, LANES):
                at, left = target + 2 * head * size + column, size - column
                store_some(
                    at, left, load_some(at, left) + load_some(own + head * own_head + column, left) * weight
                )


@kernel
def _learn(job: Any, room: Any, role: Any, pooled: int, start: int, rows: int) -> None:
    x, width, size, pair_dim = role.reader, job.feature_row, job.head_size, job.pair_dim
    for head in range(job.heads if width else 0):
        total = role.weight_grad + room.part * job.weight_part + 2 * head * size * pair_dim
        left, right = x.at + start * x.row + head * x.head, pooled + head * width
        multiply(
            total, pair_dim, left, 1, x.row, right, job.heads * width, total, pair_dim, size, pair_dim, rows
        )


@kernel
def _row_backward(job: Any, room: Any, row: int, offset: int) -> None:
    width, step, heads, logits = job.feature_row, job.head_row, job.heads, room.scores_grad
    absorbed, absorbed_grad = room.absorbed + offset, room.absorbed_grad + offset
    _gather(job, room, row)
    _match(job, room, job.asking, row, absorbed, room.shares)
    _softmax(job, room)
    _match(job, room, job.giving, row, absorbed_grad, logits)
    _softmax_backward(job, room)
    _mix(
        job,
        room,
        job.asking.held,
        logits,
        job.result + row * heads * job.head_size,
        room.pooled_grad + offset,
    )
    _mix(job, room, job.giving.held, room.weights, 0, room.pooled + offset)
    _spread(job, room, job.asking, row, logits)
    _spread(job, room, job.giving, row, room.weights)
    if job.features_grad:
        at = room.features
        multiply(at, width, logits, step, 1, absorbed, width, 0, 0, room.count, width, heads)
        multiply(at, width, room.weights, step, 1, absorbed_grad, width, at, width, room.count, width, heads)
        for index in range(room.count):
            target = job.features_grad + entry(job.order, entry(room.links, index)) * job.pair_dim
            copy(target, at + index * width, job.pair_dim)


def _backward(pointer: int) -> None:
    """Each part is a fixed run of rows with sums of its own, so the result does not depend on timing."""
    job = _job_at(pointer >> 2)
    room, size, dim = _new_room(job, pointer >> 2), job.heads * job.feature_row, job.heads * job.head_size
    cost = entry(job.offsets, job.rows) + job.head_size * job.rows
    room.part = claim((pointer >> 2) + _CLAIMED_WORK)
    while room.part < job.parts:
        for start in range(0, job.rows, CHUNK):
            if (entry(job.offsets, start) + job.head_size * start) * job.parts // cost == room.part:
                rows = min(CHUNK, job.rows - start)
                _absorb(job, job.asking, room.absorbed, start, rows)
                _absorb(job, job.giving, room.absorbed_grad, start, rows)
                for index in range(rows):
                    _row_backward(job, room, start + index, index * size)
                _release(job, job.asking, job.result + start * dim, room.pooled_grad, rows)
                _learn(job, room, job.asking, room.pooled_grad, start, rows)
                _learn(job, room, job.giving, room.pooled, start, rows)
        room.part = claim((pointer >> 2) + _CLAIMED_WORK)


@cache
def entry_point(backwards: bool) -> Any:
    return compiled(_backward if backwards else _forward)
