"""Attention for one sequence's rows in a thread's room, forward and backward.

A tile's queries lie along the lanes, and its keys down the rows. So the softmax needs no sum across a vector,
and a window is one comparison for each key.
"""

import math
from typing import Any

import numpy as np

from axialformer.backends.cpu.compiling import kernel
from axialformer.backends.cpu.keys import lookup
from axialformer.backends.cpu.products import PANEL, multiply, padded, transpose
from axialformer.backends.cpu.vectors import (
    LANES,
    at_least,
    entry,
    exp2,
    hashed,
    if_above,
    kept,
    load,
    load_some,
    read,
    splat,
    store,
    store_some,
    summed,
    within,
    write,
    write_lane,
)

BLOCK = 96  # keys whose scores for one tile stay in the nearest cache
LOG2_E = math.log2(math.e)
LOWEST = float(np.finfo(np.float32).min)  # as a peak, it gives a row of -inf weights of 0, and not NaN


@kernel
def _keys_before(room: Any, position: int) -> int:
    low, high = 0, room.key_count
    while low < high:
        middle = (low + high) >> 1
        if entry(room.key_positions, middle) < position:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _open_tile(job: Any, room: Any, start: int, count: int) -> tuple[int, int]:
    """Set each lane's window, and return the range of keys that any of them spans."""
    room.latest_first, room.earliest_end = 0, job.key_length
    if not job.first.at:
        return 0, room.key_count
    for lane in range(count):
        position = entry(room.positions, start + lane)
        write_lane(room.first + lane, lookup(job.first, room, position))
        write_lane(room.end + lane, lookup(job.end, room, position))
    oldest, newest = entry(room.positions, start), entry(room.positions, start + count - 1)
    room.latest_first, room.earliest_end = lookup(job.first, room, newest), lookup(job.end, room, oldest)
    return _keys_before(room, lookup(job.first, room, oldest)), _keys_before(
        room, lookup(job.end, room, newest)
    )


@kernel
def _restrict(room: Any, scores: int, lanes: int, low: int, high: int) -> None:
    """Put ``-inf`` where a lane may not read a key."""
    for index in range(low, high):
        position, row = entry(room.key_positions, index), scores + (index - low) * PANEL
        if entry(room.key_rows, index) < 0:
            position = -1
        if position < room.latest_first or position >= room.earliest_end:
            for lane in range(0, lanes, LANES):
                store(
                    row + lane,
                    within(load(row + lane), position, load(room.first + lane), load(room.end + lane)),
                )


@kernel
def _bias_row(bias: Any, room: Any, head: int, index: int) -> int:
    position = entry(room.positions, index)
    return (
        bias.at + room.batch * bias.batch + room.group * bias.group + head * bias.head + position * bias.row
    )


@kernel
def _gather_bias(job: Any, room: Any, head: int, start: int, count: int, low: int, high: int) -> None:
    """Lay out a tile's bias, less each query's largest, which could round its logits away."""
    tile, positions, stride = room.bias, room.key_positions, job.bias.column
    for lane in range(count):
        row = _bias_row(job.bias, room, head, start + lane)
        for index in range(low, high):
            write(tile + index * PANEL + lane, read(row + entry(positions, index) * stride))
    _restrict(room, tile + low * PANEL, count, low, high)
    for lane in range(tile, tile + count, LANES):
        largest = splat(LOWEST)
        for index in range(low, high):
            largest = at_least(largest, load(lane + index * PANEL))
        for index in range(low, high):
            store(lane + index * PANEL, load(lane + index * PANEL) - largest)


@kernel
def _open_head(job: Any, room: Any, head: int, start: int, count: int, low: int, high: int) -> None:
    query = room.projected + start * job.projected_row + head * job.query_head
    transpose(room.queries, PANEL, query, job.projected_row, count, job.head_size, job.scale)
    if job.bias.at and (head == 0 or job.bias.head):
        _gather_bias(job, room, head, start, count, low, high)
    if job.weight_threshold:
        seed = hashed(job.seed, entry(room.sequences, start) * job.heads + head + 1)
        for lane in range(count):
            write_lane(room.draws + lane, hashed(seed, entry(room.positions, start + lane)))


@kernel
def _score(job: Any, room: Any, head: int, lanes: int, low: int, high: int) -> None:
    key, scores = room.key + low * job.key_row + head * job.key_head, room.scores
    multiply(scores, PANEL, key, job.key_row, 1, room.queries, PANEL, 0, 0, high - low, lanes, job.head_size)
    for index in range(low, high if room.spoils else low):
        for at in range(scores + (index - low) * PANEL, scores + (index - low) * PANEL + lanes, LANES):
            store(at, load(at) + read(room.spoiled + index * job.heads + head))
    if job.bias.at:
        biases, lowest = room.bias + low * PANEL, splat(LOWEST)
        for row in range(0, (high - low) * PANEL, PANEL):
            for offset in range(row, row + lanes, LANES):
                bias = load(biases + offset)
                store(scores + offset, if_above(lowest, bias, bias, load(scores + offset) + bias))
    elif room.hides or job.first.at:
        _restrict(room, scores, lanes, low, high)


@kernel
def exponentiate(job: Any, room: Any, lanes: int, low: int, high: int) -> None:
    """One step of a running softmax: scores become weights, which have yet to be divided by the total."""
    size, threshold, gain = (high - low) * PANEL, job.weight_threshold, job.weight_gain
    for lane in range(0, lanes, LANES):
        scores, before = room.scores + lane, load(room.peak + lane)
        peak, total = before, splat(0)
        for score in range(scores, scores + size, PANEL):
            peak = at_least(peak, load(score))
        for score in range(scores, scores + size, PANEL):
            weight = exp2((load(score) - peak) * LOG2_E)
            total += weight
            store(score, weight)
        decay = exp2((before - peak) * LOG2_E)
        store(room.peak + lane, peak)
        store(room.decay + lane, decay)
        store(room.total + lane, load(room.total + lane) * decay + total)
        if threshold:
            seeds, positions = load(room.draws + lane), room.key_positions
            for index in range(low, high):
                score = scores + (index - low) * PANEL
                store(score, load(score) * kept(seeds, entry(positions, index), threshold, gain))


@kernel
def scale_rows(rows: int, stride: int, count: int, size: int, factors: int) -> None:
    for column in range(0, size, LANES):
        for index in range(count):
            at = rows + index * stride + column
            store_some(at, size - column, load(at) * read(factors + index))


@kernel
def attend(job: Any, room: Any, start: int, rows: int) -> None:
    size, mixed_row, key_row = job.head_size, job.mixed_row, job.key_row
    for tile in range(start, start + rows, PANEL):
        count = min(PANEL, start + rows - tile)
        lanes = padded(count)
        low, high = _open_tile(job, room, tile, count)
        for head in range(job.heads):
            _open_head(job, room, head, tile, count, low, high)
            mixed = room.mixed + tile * mixed_row + head * size
            for lane in range(0, lanes, LANES):
                store(room.peak + lane, splat(LOWEST))
                store(room.total + lane, splat(0))
            for block in range(low, max(high, low + 1), BLOCK):  # with no keys, it writes 0
                stop, so_far = min(block + BLOCK, high), 0
                _score(job, room, head, lanes, block, stop)
                exponentiate(job, room, lanes, block, stop)
                if block > low:
                    so_far = mixed
                    scale_rows(mixed, mixed_row, count, size, room.decay)
                value = room.key + block * key_row + head * job.key_head + size
                multiply(
                    mixed,
                    mixed_row,
                    room.scores,
                    1,
                    PANEL,
                    value,
                    key_row,
                    so_far,
                    mixed_row,
                    count,
                    size,
                    stop - block,
                )
            for lane in range(0, lanes, LANES):
                store(room.total + lane, 1.0 / at_least(load(room.total + lane), splat(1)))
            scale_rows(mixed, mixed_row, count, size, room.total)
            if job.statistics:
                for lane in range(count):
                    saved = job.statistics + 2 * (entry(room.rows, tile + lane) * job.heads + head)
                    write(saved, read(room.peak + lane))
                    write(saved + 1, read(room.total + lane))


@kernel
def _recall(job: Any, room: Any, head: int, start: int, count: int) -> None:
    """Fetch each lane's softmax statistics, and the mean of its weights' gradients."""
    size = job.head_size
    for lane in range(count):
        saved = job.statistics + 2 * (entry(room.rows, start + lane) * job.heads + head)
        write(room.peak + lane, read(saved))
        write(room.total + lane, read(saved + 1))
        offset, total = (start + lane) * job.mixed_row + head * size, splat(0)
        for column in range(0, size, LANES):
            mixed = load_some(room.mixed + offset + column, size - column)
            total += mixed * load_some(room.mixed_grad + offset + column, size - column)
        write(room.baseline + lane, summed(total))


@kernel
def _softmax_backward(job: Any, room: Any, lanes: int, low: int, high: int) -> None:
    """Scores become weights, and the weights' gradient becomes that of the unscaled scores."""
    threshold, gain, scale, positions = job.weight_threshold, job.weight_gain, job.scale, room.key_positions
    for lane in range(0, lanes, LANES):
        peak, inverse_total = load(room.peak + lane), load(room.total + lane)
        baseline, seeds = load(room.baseline + lane), load(room.draws + lane)
        scores, gradients = room.scores + lane, room.scores_grad + lane
        for index in range(low, high):
            offset = (index - low) * PANEL
            weight = exp2((load(scores + offset) - peak) * LOG2_E) * inverse_total
            factor = kept(seeds, entry(positions, index), threshold, gain) if threshold else splat(1)
            store(scores + offset, weight * factor)
            store(gradients + offset, weight * (load(gradients + offset) * factor - baseline) * scale)


@kernel
def _add_bias_grad(job: Any, room: Any, head: int, start: int, count: int, low: int, high: int) -> None:
    gradients, positions, stride = room.scores_grad, room.key_positions, job.bias_grad.column
    unscale = np.float32(1) / job.scale
    for lane in range(count):
        row = _bias_row(job.bias_grad, room, head, start + lane) + room.part * job.bias_part
        for index in range(low, high):
            at = row + entry(positions, index) * stride
            write(at, read(at) + read(gradients + (index - low) * PANEL + lane) * unscale)


@kernel
def attend_backward(job: Any, room: Any, start: int, rows: int) -> None:
    """Add to the gradients of the room's queries, keys and values."""
    size, mixed_row, key_row, query_row = job.head_size, job.mixed_row, job.key_row, job.projected_row
    weights, logits = room.scores, room.scores_grad
    for tile in range(start, start + rows, PANEL):
        count = min(PANEL, start + rows - tile)
        lanes = padded(count)
        low, high = _open_tile(job, room, tile, count)
        for head in range(job.heads):
            _open_head(job, room, head, tile, count, low, high)
            _recall(job, room, head, tile, count)
            mixed = room.mixed_grad + tile * mixed_row + head * size
            transpose(room.gradients, PANEL, mixed, mixed_row, count, size, 1)
            offset = tile * query_row + head * job.query_head
            query, query_grad = room.projected + offset, room.projected_grad + offset
            for block in range(low, high, BLOCK):
                keys, offset = min(BLOCK, high - block), block * key_row + head * job.key_head
                key, key_grad = room.key + offset, room.key_grad + offset
                value, value_grad = key + size, key_grad + size
                _score(job, room, head, lanes, block, block + keys)
                multiply(logits, PANEL, value, key_row, 1, room.gradients, PANEL, 0, 0, keys, lanes, size)
                _softmax_backward(job, room, lanes, block, block + keys)
                if job.bias_grad.at:
                    _add_bias_grad(job, room, head, tile, count, block, block + keys)
                multiply(
                    value_grad,
                    key_row,
                    weights,
                    PANEL,
                    1,
                    mixed,
                    mixed_row,
                    value_grad,
                    key_row,
                    keys,
                    size,
                    count,
                )
                multiply(
                    key_grad,
                    key_row,
                    logits,
                    PANEL,
                    1,
                    query,
                    query_row,
                    key_grad,
                    key_row,
                    keys,
                    size,
                    count,
                )
                multiply(
                    query_grad,
                    query_row,
                    logits,
                    1,
                    PANEL,
                    key,
                    key_row,
                    query_grad,
                    query_row,
                    count,
                    size,
                    keys,
                )
