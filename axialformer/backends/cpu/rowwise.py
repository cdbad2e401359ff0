"""What is done to one row at a time: copies, LayerNorm and activations."""

import math
from typing import Any

import numpy as np

from axialformer.backends.cpu.compiling import kernel
from axialformer.backends.cpu.job import GELU
from axialformer.backends.cpu.vectors import (
    LANES,
    at_least,
    entry,
    exp2,
    first_of,
    if_above,
    load,
    load_some,
    log2_normal_tail,
    magnitude,
    set_entry,
    splat,
    store,
    store_some,
    summed,
)

_HALF_LOG2_E = math.log2(math.e) / 2
_NORMAL_PEAK = (2 * math.pi) ** -0.5


@kernel
def place_buffers(room: int, offsets: int, count: int) -> None:
    """Fill a room's first fields with its buffers' addresses, from their offsets within it."""
    for field in range(count):
        set_entry(room, field, room + entry(offsets, field))


@kernel
def copy(target: int, source: int, width: int) -> None:
    for column in range(0, width, LANES):
        store_some(target + column, width - column, load_some(source + column, width - column))


@kernel
def _moments(x: int, width: int, epsilon: float) -> tuple[Any, Any]:
    """Return a row's mean, and one over its deviation."""
    total = splat(0)
    for column in range(0, width, LANES):
        total += load_some(x + column, width - column)
    mean, total = summed(total) / np.float32(width), splat(0)
    for column in range(0, width, LANES):
        centred = first_of(load_some(x + column, width - column) - mean, width - column)
        total += centred * centred
    return mean, np.float32(1) / math.sqrt(summed(total) / np.float32(width) + epsilon)


@kernel
def normalise(job: Any, target: int, x: int) -> None:
    width, weight, bias = job.width, job.norm_weight, job.norm_bias
    mean, scale = _moments(x, width, job.epsilon)
    for column in range(0, width, LANES):
        left = width - column
        standard = (load_some(x + column, left) - mean) * scale
        store(target + column, standard * load_some(weight + column, left) + load_some(bias + column, left))


@kernel
def normalise_backward(job: Any, gradient: int, x: int, sums: int) -> None:
    """Turn the gradient of the normed row into that of ``x``, in place, and add to the norm's own."""
    width, weight = job.width, job.norm_weight
    weight_grad, bias_grad = sums + job.norm_weight_grad, sums + job.norm_bias_grad
    mean, scale = _moments(x, width, job.epsilon)
    total = aligned = splat(0)
    for column in range(0, width, LANES):
        left = width - column
        standard, outer = (load_some(x + column, left) - mean) * scale, load_some(gradient + column, left)
        store_some(weight_grad + column, left, load_some(weight_grad + column, left) + outer * standard)
        store_some(bias_grad + column, left, load_some(bias_grad + column, left) + outer)
        inner = outer * load_some(weight + column, left)
        store(gradient + column, inner)
        total += inner
        aligned += inner * standard
    shift, tilt = summed(total) / np.float32(width), summed(aligned) / np.float32(width)
    for column in range(0, width, LANES):
        standard = (load_some(x + column, width - column) - mean) * scale
        store(gradient + column, (load(gradient + column) - shift - standard * tilt) * scale)


@kernel
def activate(job: Any, target: int, x: int, size: int, keeps_slope: bool) -> None:
    """Write GELU or ReLU of ``size`` floats. With ``keeps_slope``, ``x`` becomes its derivative."""
    zero, far, smooth = splat(0), splat(8), job.core == GELU
    for offset in range(0, size, LANES):
        value, distance, tail, slope = load(x + offset), zero, zero, zero
        if smooth:  # GELU is ReLU, less the distance from 0 times the normal tail beyond it
            distance = if_above(magnitude(value), far, far, magnitude(value))
            tail = exp2(log2_normal_tail(distance))
        if keeps_slope:
            if smooth:
                slope = tail - distance * exp2(distance * distance * -_HALF_LOG2_E) * _NORMAL_PEAK
            store(x + offset, if_above(value, zero, 1.0 - slope, slope))
        store(target + offset, at_least(value, zero) - distance * tail)
