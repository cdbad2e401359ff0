"""Strided tensors as kernel arguments, read and written in place with 64-bit offsets."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from axialformer.plan.patterns import broadcast_strides

# Half-precision elements in the widest load, 16 bytes.
VECTOR = 8


class Vectors(NamedTuple):
    """A ``(rows, heads, head_dim)`` tensor.

    Attributes:
        outer_strides: Those of rows and heads, in multiples of ``unit``, and disguised.
        unit: A factor of the outer strides that the compiler knows, so that it can widen loads.
        width: ``head_dim`` rounded up to a power of two.
    """

    data: Tensor
    outer_strides: tuple[int, ...]
    feature_stride: int
    unit: tl.constexpr
    head_dim: tl.constexpr
    width: tl.constexpr


class View(NamedTuple):
    """A tensor by position, ``(batch, group, heads, lines, columns)``, whose axes of size 1 broadcast."""

    data: Tensor
    outer_strides: tuple[int, ...]  # disguised
    column_stride: int


class Sizes(NamedTuple):
    """What a grid runs over, disguised. ``tiles`` is the number for each matrix."""

    groups: int
    heads: int
    queries: int
    keys: int
    tiles: int


class Site(NamedTuple):
    """The attention matrix that a program works on: its 64-bit indices and its size."""

    batch: Any
    group: Any
    head: Any
    query_count: Any
    key_count: Any


def disguise(numbers: Iterable[int]) -> tuple[int, ...]:
    """Encode sizes or strides so that a new length compiles nothing. A kernel decodes with ``>> 2``.

    Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16, whatever
    ``do_not_specialize`` says. These numbers are never either.
    """
    return tuple(4 * number + 2 for number in numbers)


def is_aligned(tensor: Tensor) -> bool:
    """Say whether every head of ``(rows, heads, head_dim)`` is made of whole wide loads."""
    *outer, feature = broadcast_strides(tensor)
    whole = all(count % VECTOR == 0 for count in (*outer, tensor.shape[-1]))
    return whole and feature == 1 and tensor.data_ptr() % 16 == 0


def vectors(tensor: Tensor) -> Vectors:
    *outer, feature = broadcast_strides(tensor)
    unit, head_dim = VECTOR if is_aligned(tensor) else 1, tensor.shape[-1]
    constants = map(tl.constexpr, (unit, head_dim, 1 << (head_dim - 1).bit_length()))
    return Vectors(tensor, disguise(stride // unit for stride in outer), feature, *constants)


def matrices(tensor: Tensor) -> View:
    """View ``(batch, group, heads, queries, keys)``."""
    *outer, column = broadcast_strides(tensor)
    return View(tensor, disguise(outer), column)


def scalars(tensor: Tensor) -> View:
    """View ``(batch, group, length)``: one number for each position, the same for every head."""
    batch, group, position = broadcast_strides(tensor)
    return View(tensor, disguise((batch, group, 0, position)), 0)


def statistic(tensor: Tensor) -> View:
    """View a contiguous ``(batch, group, heads, queries)`` as single lines with a stride known to be 1."""
    return View(tensor, disguise((*tensor.stride()[:3], 0)), 1)


@triton.jit
def site_at(matrix: tl.tensor, sizes: Sizes) -> Site:
    """Unfold an index over batch, group and heads."""
    groups, heads, queries, keys = sizes.groups >> 2, sizes.heads >> 2, sizes.queries >> 2, sizes.keys >> 2
    batch, group, head = matrix // heads // groups, matrix // heads % groups, matrix % heads
    return Site(batch.to(tl.int64), group.to(tl.int64), head.to(tl.int64), queries, keys)


@triton.jit
def locate(sizes: Sizes) -> tuple[Site, tl.tensor]:
    """Return this program's matrix, and which of its tiles it takes.

    Both are folded into the grid's first axis, the only one that may pass 65,535.
    """
    tiles = sizes.tiles >> 2
    return site_at(tl.program_id(0) // tiles, sizes), tl.program_id(0) % tiles


@triton.jit
def pointers(view: View, site: Site, lines: tl.tensor, columns: tl.tensor = None) -> tl.tensor:
    strides = view.outer_strides
    matrix = site.batch * (strides[0] >> 2) + site.group * (strides[1] >> 2) + site.head * (strides[2] >> 2)
    result = view.data + matrix
    if lines is not None:
        result += lines.to(tl.int64) * (strides[3] >> 2)
    if columns is not None:
        result += columns.to(tl.int64) * view.column_stride
    return result


@triton.jit
def _features(
    view: Vectors, head: tl.tensor, rows: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers of a ``(rows, width)`` tile, and which of them count. Both indices are int64."""
    features = tl.arange(0, view.width)[None, :]
    start = view.data + head * (view.outer_strides[1] >> 2) * view.unit
    start += rows[:, None] * (view.outer_strides[0] >> 2) * view.unit
    return start + features.to(tl.int64) * view.feature_stride, wanted[:, None] & (features < view.head_dim)


@triton.jit
def load_vectors(view: Vectors, head: tl.tensor, rows: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Load a ``(rows, width)`` tile: 0 in unwanted rows and past the end of the head."""
    addresses, inside = _features(view, head, rows, wanted)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def store_vectors(
    view: Vectors, head: tl.tensor, rows: tl.tensor, wanted: tl.tensor, tile: tl.tensor
) -> None:
    addresses, inside = _features(view, head, rows, wanted)
    tl.store(addresses, tile, inside)
