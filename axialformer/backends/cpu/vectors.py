"""A vector of floats for Numba, as wide as the processor's registers, in LLVM's portable operations."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from axialformer.backends.cpu.job import Job, Room

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_HAS = set(_FEATURES.split(","))
LANES = 16 if "+avx512f" in _HAS else 8 if "+avx" in _HAS else 4
REGISTERS = 16 if _TRIPLE.startswith("x86") and LANES < 16 else 32

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_FUSED = ("contract",)  # a * b + c may be one operation. Nothing is reordered, and NaN stays NaN.


class Vector(types.Type):
    """``LANES`` float32s. It takes ``+``, ``-``, ``*`` and ``/``, with another or with a number."""

    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, FLOATS)


vector, integer, single, nothing = Vector(), types.int64, types.float32, types.none


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that writes LLVM, given a builder and values, into one that kernels can call."""

    def decorate(write: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: object, values: list[ir.Value]) -> ir.Value:
            result = write(builder, *values)
            return context.get_dummy_value() if signature.return_type == nothing else result

        def declared() -> None: ...

        typing = type(write.__name__, (ConcreteTemplate,), {"key": declared, "cases": [signature]})
        infer_global(declared, types.Function(typing))
        lower_builtin(declared, *signature.args)(generate)
        return declared

    return decorate


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value, **options: Any) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


def pointer(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type = F32) -> ir.Value:
    return builder.inttoptr(builder.shl(address, I64(2)), kind.as_pointer())


def spread(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if isinstance(value.type, ir.VectorType):
        return value
    blank = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, value, I32(0)), blank, INTEGERS(None))


def multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, added: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, added)


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", INTEGERS(list(range(LANES))), spread(builder, builder.trunc(count, I32)))


def loaded(builder: ir.IRBuilder, at: ir.Value, count: ir.Value | None = None) -> ir.Value:
    """Load from a pointer: with a ``count``, only that many floats, and 0 in the other lanes."""
    at = builder.bitcast(at, FLOATS.as_pointer())
    if count is None:
        return builder.load(at, align=4)
    mask = _first_lanes(builder, count)
    return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, at, I32(4), mask, FLOATS(None))


def stored(builder: ir.IRBuilder, at: ir.Value, value: ir.Value, count: ir.Value | None = None) -> None:
    at = builder.bitcast(at, FLOATS.as_pointer())
    if count is None:
        builder.store(value, at, align=4)
    else:
        mask = _first_lanes(builder, count)
        call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, at, I32(4), mask)


def fetched(builder: ir.IRBuilder, at: ir.Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), at, I32(0), I32(3), I32(1))


def _add_operator(function: Callable[..., Any], name: str) -> None:
    def generate(_: object, builder: ir.IRBuilder, __: object, values: list[ir.Value]) -> ir.Value:
        return getattr(builder, name)(*(spread(builder, value) for value in values), flags=_FUSED)

    cases = [vector(vector, vector), vector(vector, single), vector(single, vector)]
    infer_global(function)(type("Typing", (ConcreteTemplate,), {"cases": cases}))
    for case in cases:
        lower_builtin(function, *case.args)(generate)


for _name, _llvm in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _add_operator(getattr(operator, _name), _llvm)
    _add_operator(getattr(operator, f"i{_name}"), _llvm)

# Memory.


@instruction(vector(integer))
def load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return loaded(builder, pointer(builder, address))


@instruction(nothing(integer, vector))
def store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    stored(builder, pointer(builder, address), value)


@instruction(vector(integer, integer))
def load_some(builder: ir.IRBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
    """Load no more than ``count`` floats."""
    return loaded(builder, pointer(builder, address), count)


@instruction(nothing(integer, integer, vector))
def store_some(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, value: ir.Value) -> None:
    at = pointer(builder, address)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:  # some processors are slow to store under a mask
            stored(builder, at, value)
        with partial:
            stored(builder, at, value, count)


@instruction(single(integer))
def read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(pointer(builder, address))


@instruction(nothing(integer, single))
def write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, pointer(builder, address))


@instruction(integer(integer, integer))
def entry(builder: ir.IRBuilder, table: ir.Value, index: ir.Value) -> ir.Value:
    """Read from a table of int64."""
    return builder.load(builder.gep(pointer(builder, table, I64), [index]))


@instruction(nothing(integer, integer, integer))
def set_entry(builder: ir.IRBuilder, table: ir.Value, index: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.gep(pointer(builder, table, I64), [index]))


@instruction(nothing(integer, integer))
def write_lane(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    """Write an int32, to be loaded as the bits of a lane."""
    builder.store(builder.trunc(value, I32), pointer(builder, address, I32))


@instruction(nothing(integer))
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    fetched(builder, pointer(builder, address))


@instruction(integer(integer))
def claim(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    """Return a counter that threads share, and add 1 to it."""
    return builder.atomic_rmw("add", pointer(builder, counter, I64), I64(1), "monotonic")


def record_at(structure: type) -> Any:
    kind = from_dtype(np.dtype(structure))

    @intrinsic
    def at(_: object, address: object) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: object, values: list[ir.Value]) -> ir.Value:
            return builder.inttoptr(builder.shl(values[0], I64(2)), context.get_value_type(kind))

        return kind(integer), generate

    return at


job_at, room_at = record_at(Job), record_at(Room)

# Arithmetic.


@instruction(vector(single))
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return spread(builder, value)


@instruction(vector(vector, vector, vector, vector))
def if_above(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, yes: ir.Value, no: ir.Value) -> ir.Value:
    """``yes`` where ``left > right``, which NaN never is, and else ``no``."""
    return builder.select(builder.fcmp_ordered(">", left, right), yes, no)


@instruction(vector(vector, vector))
def at_least(builder: ir.IRBuilder, value: ir.Value, floor: ir.Value) -> ir.Value:
    """The larger of the two. It is NaN only where ``value`` is."""
    return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)


@instruction(vector(vector))
def magnitude(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, value)


@instruction(single(vector))
def summed(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", F32, F32(-0.0), value, fastmath=("reassoc",))


@instruction(vector(vector, integer))
def first_of(builder: ir.IRBuilder, value: ir.Value, count: ir.Value) -> ir.Value:
    """Zero all but the first ``count`` lanes."""
    return builder.select(_first_lanes(builder, count), value, FLOATS(None))


def _polynomial(builder: ir.IRBuilder, x: ir.Value, rising: tuple[float, ...]) -> ir.Value:
    result = FLOATS(rising[-1])
    for coefficient in reversed(rising[:-1]):
        result = multiply_add(builder, result, x, FLOATS(coefficient))
    return result


@instruction(vector(vector))
def exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """For ``x`` up to 127, within 2e-7. Below -126.5 it is exactly 0."""
    x = builder.select(builder.fcmp_ordered(">", FLOATS(-127.0), x), FLOATS(-127.0), x)
    rounder = FLOATS(1.5 * 2**23 + 127)  # the sum's low bits are the nearest integer, as a biased exponent
    rounded = builder.fadd(x, rounder)
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, INTEGERS), INTEGERS(23)), FLOATS)
    minimax = (1.0, 0.69314700, 0.24022242, 0.055507336, 0.0096715167, 0.0013264739)
    return builder.fmul(_polynomial(builder, builder.fsub(x, builder.fsub(rounded, rounder)), minimax), power)


@instruction(vector(vector))
def log2_normal_tail(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """For ``x`` from 0 to 8, fitted so that the tail, and ``x`` times it, are within 2e-7."""
    minimax = (-1.0, -1.1511219, -0.45904154, -0.053027656, 0.0078234989, -0.00068933977, 2.3861436e-5)
    return _polynomial(builder, x, minimax)


@instruction(vector(vector, vector, single))
def turned(builder: ir.IRBuilder, x: ir.Value, turns: ir.Value, sign: ir.Value) -> ir.Value:
    """Rotate each pair of lanes by its cosine and sine in ``turns``: backwards, if ``sign`` is -1."""

    def picked(value: ir.Value, source: Callable[[int], int]) -> ir.Value:
        return builder.shuffle_vector(value, value, INTEGERS([source(lane) for lane in range(LANES)]))

    signs = builder.fmul(spread(builder, sign), FLOATS([-1.0, 1.0] * (LANES // 2)))
    sines = builder.fmul(picked(turns, lambda lane: lane | 1), signs)
    crossed = builder.fmul(picked(x, lambda lane: lane ^ 1), sines)
    return multiply_add(builder, x, picked(turns, lambda lane: lane & ~1), crossed)


@instruction(vector(vector, integer, vector, vector))
def within(
    builder: ir.IRBuilder, x: ir.Value, position: ir.Value, first: ir.Value, end: ir.Value
) -> ir.Value:
    """``x`` in the lanes whose int32 range holds ``position``, and ``-inf`` in the others."""
    position = spread(builder, builder.trunc(position, I32))
    after = builder.icmp_signed(">=", position, builder.bitcast(first, INTEGERS))
    before = builder.icmp_signed("<", position, builder.bitcast(end, INTEGERS))
    return builder.select(builder.and_(after, before), x, FLOATS(-np.inf))


# Random numbers from a seed and counters, so that backward can draw them again in any order.


def _scrambled(
    builder: ir.IRBuilder, bits: ir.Value, shifts: tuple[int, ...], odd: tuple[int, ...]
) -> ir.Value:
    for shift, factor in zip(shifts, (*odd, 1), strict=True):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, bits.type(shift))), bits.type(factor))
    return bits


@instruction(integer(integer, integer))
def hashed(builder: ir.IRBuilder, seed: ir.Value, counter: ir.Value) -> ir.Value:
    """SplitMix64."""
    state = builder.add(seed, builder.mul(counter, I64(0x9E3779B97F4A7C15)))
    return _scrambled(builder, state, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@instruction(vector(vector, integer, integer, single))
def kept(
    builder: ir.IRBuilder, seeds: ir.Value, counter: ir.Value, least: ir.Value, gain: ir.Value
) -> ir.Value:
    """``gain`` where a lane's 32-bit draw, by MurmurHash3's finaliser, is at least ``least``, and else 0."""
    step = spread(builder, builder.mul(builder.trunc(counter, I32), I32(0x9E3779B9)))
    state = builder.add(builder.bitcast(seeds, INTEGERS), step)
    draws = _scrambled(builder, state, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35))
    survives = builder.icmp_unsigned(">=", draws, spread(builder, builder.trunc(least, I32)))
    return builder.select(survives, spread(builder, gain), FLOATS(None))


def dropout_terms(rate: float) -> tuple[int, float]:
    """The last two arguments of ``kept``."""
    least = min(round(rate * 2**32), 2**32 - 1)
    return least, 2**32 / (2**32 - least)
