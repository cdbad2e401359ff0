"""All of a job that follows from its sizes: strides, tasks, and where each buffer lies in its memory."""

import ctypes
import math
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from axialformer.backends.cpu import threads
from axialformer.backends.cpu.attention import BLOCK
from axialformer.backends.cpu.job import CROSS, NOTHING, SELF, TASK_ROWS, Job, Room
from axialformer.backends.cpu.memory import copies, lines
from axialformer.backends.cpu.products import PANEL, padded
from axialformer.backends.cpu.vectors import LANES

_FEW_ROWS = PANEL  # that are quicker to transpose than the weights


class Sizes(NamedTuple):
    core: int
    rows: int
    width: int
    heads: int
    projected: int  # the first product's outputs, or 0 if there are no products
    grid: tuple[int, ...]  # batch, groups and length of the queries
    key_length: int
    windowed: bool
    biased: bool
    threads: int


class Sums(NamedTuple):
    """What backward adds up over rows, in floats."""

    weights: tuple[int, ...]
    keys: int
    bias: int
    shares_keys: bool  # whether sequences have them in common
    shares_bias: bool


@lru_cache(maxsize=256)
def blank_job(sizes: Sizes, sums: Sums | None) -> Job:
    """Return a job with no tensors in it, to be copied. With ``sums``, it is for backward."""
    core, count, width, heads, projected, (batch, groups, length), key_length, windowed, _, _ = sizes
    job = Job(core=core, heads=heads, width=width, groups=groups, length=length, key_length=key_length)
    job.head_size = size = width // heads
    job.sequences, job.scale, job.pair_cost = batch * groups, size**-0.5, core == SELF and not windowed
    job.projected_width, job.mixed_width = (
        projected or width,
        projected if projected and core < SELF else width,
    )
    job.normed_row, job.projected_row, job.mixed_row = map(
        _stride, (width, job.projected_width, job.mixed_width)
    )
    job.result_width = job.mixed_width if core == NOTHING else width
    job.result_row = _stride(job.result_width)
    job.query_head = job.projected_width // heads
    job.key_head, job.key_row = (
        (3 * size, job.projected_row) if core == SELF else (2 * size, _stride(2 * width))
    )
    job.inward.inputs, job.inward.outputs = width, job.projected_width
    job.outward.inputs, job.outward.outputs = job.mixed_width, width
    job.own_keys = core >= SELF and job.query_head > size

    team = threads.worth(
        count * width * (job.projected_width + job.mixed_width + 2 * key_length), sizes.threads
    )
    job.splits = not job.own_keys
    if sums is not None:
        team = _share_sums(job, sums, team, count * width)
    job.task_rows = rows = max(1, math.ceil(count / (max(1, math.ceil(count / (TASK_ROWS * team))) * team)))
    if core >= SELF:  # a task may run on to the end of a sequence, or of a piece of one
        rows = min(count, rows + (min(rows, length) if job.splits else length))
    job.parts, job.team = team, team if job.splits else max(1, min(team, job.sequences))

    job.packs = bool(projected) and rows > _FEW_ROWS
    job.room, job.room_size = _room(job, sizes, sums is not None, padded(rows))
    table = lines(2 * (count // job.task_rows + 2))
    inward, outward = (
        job.packs * lines(width) * lines(each) for each in (job.projected_width, job.mixed_width)
    )
    regions = table, table, inward, outward, inward * (sums is not None), job.weights_part * (team - 1)
    starts = accumulate((*regions, job.team * job.room_size), initial=0)
    job.task_starts, job.task_costs, job.inward.packed, job.outward.packed, job.inward.packed_back = (
        next(starts) for _ in range(5)
    )
    job.outward.packed_back = job.outward.packed  # each pass needs only one of the two
    job.other_sums, job.rooms, job.memory_size = starts
    return job


def _share_sums(job: Job, sums: Sums, team: int, tokens: int) -> int:
    """A thread needs its own copy of a gradient, unless it has whole sequences that own their part of it."""
    job.backwards = True
    job.splits = job.core != SELF and (
        sums.shares_keys or job.sequences < 2 * team or team * sums.keys <= 2 * tokens
    )
    job.keys_part, job.bias_part = job.splits * sums.keys, (job.splits or sums.shares_bias) * sums.bias
    *starts, job.weights_size = accumulate(sums.weights, initial=0)
    job.norm_weight_grad, job.norm_bias_grad, job.inward.weight_grad, job.inward.bias_grad = starts[:4]
    job.outward.weight_grad, job.outward.bias_grad, job.weights_part = *starts[4:], lines(job.weights_size)
    return copies(team, job.weights_part + job.keys_part + job.bias_part)


def _stride(width: int) -> int:
    """Whole vectors, and an odd number of them, so that rows spread over the cache's sets."""
    return padded(width) | LANES


def _room(job: Job, given: Sizes, backwards: bool, rows: int) -> tuple[Room, int]:
    """Return where each of a thread's buffers starts, and the size of them all."""
    core, keys = job.core, job.key_length
    sizes = dict.fromkeys(("rows", "sequences", "positions"), 2 * rows)
    sizes |= dict.fromkeys(("key_rows", "key_positions"), 2 * keys)
    sizes |= dict.fromkeys(("first", "end", "peak", "total", "decay", "baseline", "draws", "ones"), PANEL)
    sizes |= dict.fromkeys(("queries", "gradients"), (core >= SELF) * padded(job.head_size) * PANEL)
    sizes |= dict.fromkeys(("scores", "scores_grad"), BLOCK * PANEL)
    sizes["few"] = (not job.packs) * padded(max(job.width, job.mixed_width)) * PANEL
    sizes |= {
        "normed": rows * job.normed_row,
        "projected": rows * job.projected_row,
        "mixed": rows * job.mixed_row,
    }
    sizes |= {"update": min(rows, TASK_ROWS) * job.normed_row, "column_draws": job.width}
    sizes |= {"keys": (core == CROSS) * keys * job.key_row, "bias": given.biased * keys * PANEL}
    sizes["spoiled"] = keys * job.heads
    if backwards:
        sizes |= {f"{name}_grad": sizes[name] for name in ("projected", "mixed", "keys")}
    same = {} if given.projected else {"projected": "normed"}
    if core == NOTHING or (core < SELF and not backwards):
        same["mixed"] = "projected"
    elif given.projected and not backwards:
        same["mixed"] = "normed"
    if core < SELF and backwards:
        same["projected_grad"] = "mixed_grad"
    own = {name: lines(size + 64) for name, size in sizes.items() if name not in same}  # reads may overshoot
    *starts, end = accumulate(own.values(), initial=lines(ctypes.sizeof(Room)))
    room = Room(**dict(zip(own, starts, strict=True)))
    for name, other in same.items():
        setattr(room, name, getattr(room, other))
    return room, end
