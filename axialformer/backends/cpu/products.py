"""Matrix products and transposes, in tiles that fill the registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from axialformer.backends.cpu.compiling import kernel, linked
from axialformer.backends.cpu.vectors import (
    FLOATS,
    I64,
    INTEGERS,
    LANES,
    REGISTERS,
    fetched,
    instruction,
    integer,
    load_some,
    loaded,
    multiply_add,
    nothing,
    pointer,
    single,
    spread,
    store,
    stored,
)

# Each width of tile in vectors, with its heights. The sums, a row of vectors and one factor must all fit.
_TILES = (
    {4: (6, 4, 1), 3: (8, 4, 1), 2: (8, 4, 1), 1: (8, 4, 1)} if REGISTERS == 32 else {2: (6, 4, 1), 1: (8, 1)}
)
PANEL = max(_TILES) * LANES  # columns of weights that lie together


@contextmanager
def _stepping(builder: ir.IRBuilder, counter: ir.Value, step: int, last: ir.Value) -> Iterator[ir.Value]:
    """Loop while the counter is at most ``last``."""
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    value = builder.load(counter)
    builder.cbranch(builder.icmp_signed("<=", value, last), body, done)
    builder.position_at_end(body)
    yield value
    builder.store(builder.add(value, I64(step)), counter)
    builder.branch(test)
    builder.position_at_end(done)


def _write_multiply(builder: ir.IRBuilder, *values: ir.Value) -> None:
    (
        result,
        result_row,
        left,
        left_row,
        left_step,
        right,
        right_row,
        start,
        start_row,
        rows,
        columns,
        depth,
    ) = values
    starts = builder.icmp_signed("!=", start, I64(0))
    result, left, right, start = (pointer(builder, each) for each in (result, left, right, start))

    def at(base: ir.Value, row: ir.Value, stride: ir.Value, column: ir.Value | int = 0) -> ir.Value:
        column = I64(column) if isinstance(column, int) else column
        return builder.gep(base, [builder.add(builder.mul(row, stride), column)])

    def tile(row: ir.Value, column: ir.Value, height: int, width: int, last: ir.Value) -> None:
        """Only ``last`` lanes of the last vector in each row are read or written."""
        counts = [None] * (width - 1) + [last]
        cells = list(product(range(height), range(width)))
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
        added = at(start, row, start_row, column)
        with builder.if_then(starts):  # it is added last, by when it will have come
            for i, j in cells:
                fetched(builder, at(added, I64(i), start_row, j * LANES))
        corner = at(left, row, left_row)
        with cgutils.for_range(builder, depth) as loop:
            across, down = at(right, loop.index, right_row, column), at(corner, loop.index, left_step)
            vectors = [
                loaded(builder, builder.gep(across, [I64(j * LANES)]), counts[j]) for j in range(width)
            ]
            for i in range(height):
                factor = spread(builder, builder.load(at(down, I64(i), left_row)))
                for j in range(width):
                    total = multiply_add(builder, factor, vectors[j], builder.load(sums[i, j]))
                    builder.store(total, sums[i, j])
        with builder.if_then(starts):
            for i, j in cells:
                before = loaded(builder, at(added, I64(i), start_row, j * LANES), counts[j])
                builder.store(builder.fadd(before, builder.load(sums[i, j])), sums[i, j])
        corner = at(result, row, result_row, column)
        for i, j in cells:
            stored(builder, at(corner, I64(i), result_row, j * LANES), builder.load(sums[i, j]), counts[j])

    column_counter = cgutils.alloca_once_value(builder, I64(0))
    for width, heights in _TILES.items():
        with _stepping(
            builder, column_counter, width * LANES, builder.sub(columns, I64((width - 1) * LANES + 1))
        ) as column:
            row_counter = cgutils.alloca_once_value(builder, I64(0))
            left_over = builder.sub(builder.sub(columns, column), I64((width - 1) * LANES))
            for height in heights:
                with _stepping(builder, row_counter, height, builder.sub(rows, I64(height))) as row:
                    tile(row, column, height, width, left_over)


_multiply = instruction(nothing(*[integer] * 12))(_write_multiply)


@linked
def multiply(
    result: int,
    result_row: int,
    left: int,
    left_row: int,
    left_step: int,
    right: int,
    right_row: int,
    start: int,
    start_row: int,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """``result = start + left @ right``."""
    _multiply(
        result,
        result_row,
        left,
        left_row,
        left_step,
        right,
        right_row,
        start,
        start_row,
        rows,
        columns,
        depth,
    )


@instruction(nothing(*[integer] * 6, single))
def _transpose_square(builder: ir.IRBuilder, *values: ir.Value) -> None:
    target, target_row, source, source_row, rows, columns, scale = values
    target, source = pointer(builder, target), pointer(builder, source)
    vectors = []
    for row in map(I64, range(LANES)):
        count = builder.select(builder.icmp_signed("<", row, rows), columns, I64(0))
        vectors.append(loaded(builder, builder.gep(source, [builder.mul(row, source_row)]), count))
    half = LANES // 2
    zips = [INTEGERS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [
            builder.shuffle_vector(vectors[i], vectors[i + half], by) for i in range(half) for by in zips
        ]
    for row, vector in enumerate(vectors):
        scaled = builder.fmul(vector, spread(builder, scale))
        stored(builder, builder.gep(target, [builder.mul(I64(row), target_row)]), scaled)


@linked
def transpose(
    target: int, target_row: int, source: int, source_row: int, rows: int, columns: int, scale: float
) -> None:
    """The target is padded both ways to whole vectors, with 0."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            corner = source + row * source_row + column
            _transpose_square(
                target + column * target_row + row,
                target_row,
                corner,
                source_row,
                rows - row,
                columns - column,
                scale,
            )


@kernel
def padded(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@kernel
def pack(layer: Any, memory: int, backwards: bool, column: int) -> None:
    """Lay out the panel of a layer's weights, or their transpose, that gives the result from ``column``."""
    inputs, outputs = layer.inputs, layer.outputs
    if backwards and column < inputs:
        panel = memory + layer.packed_back + column * padded(outputs)
        for row in range(outputs):
            for lane in range(0, min(PANEL, inputs - column), LANES):
                weights = load_some(layer.weight + row * inputs + column + lane, inputs - column - lane)
                store(panel + row * PANEL + lane, weights)
    elif not backwards and column < outputs:
        panel = memory + layer.packed + column * padded(inputs)
        transpose(
            panel, PANEL, layer.weight + column * inputs, inputs, min(PANEL, outputs - column), inputs, 1
        )


@kernel
def project(
    job: Any, room: Any, layer: Any, result: int, result_row: int, x: int, x_row: int, rows: int
) -> None:
    """With few rows, it is they that are transposed, and the weights are read where they are."""
    inputs, outputs, bias = layer.inputs, layer.outputs, layer.bias
    if not job.packs:
        transpose(room.few, PANEL, x, x_row, rows, inputs, 1)
    for column in range(0, outputs, PANEL):
        columns, start = min(PANEL, outputs - column), bias + column if bias else 0
        if job.packs:
            panel = job.memory + layer.packed + column * padded(inputs)
            multiply(result + column, result_row, x, x_row, 1, panel, PANEL, start, 0, rows, columns, inputs)
        else:
            weights = layer.weight + column * inputs
            multiply(
                room.scores, PANEL, weights, inputs, 1, room.few, PANEL, 0, 0, columns, padded(rows), inputs
            )
            transpose(result + column, result_row, room.scores, PANEL, columns, rows, 1)
            if bias:
                at = result + column
                multiply(at, result_row, room.ones, 0, 0, start, 0, at, result_row, rows, columns, 1)


@kernel
def project_back(job: Any, layer: Any, result: int, result_row: int, x: int, x_row: int, rows: int) -> None:
    inputs, outputs = layer.inputs, layer.outputs
    for column in range(0, inputs, PANEL):
        panel, stride = layer.weight + column, inputs
        if job.packs:
            panel, stride = job.memory + layer.packed_back + column * padded(outputs), PANEL
        multiply(
            result + column,
            result_row,
            x,
            x_row,
            1,
            panel,
            stride,
            0,
            0,
            rows,
            min(PANEL, inputs - column),
            outputs,
        )
