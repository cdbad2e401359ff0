"""Strided tensors as kernel arguments, read and written in place with 64-bit offsets."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# Half-precision elements in the widest load, 16 bytes.
VECTOR = 8


class View(NamedTuple):
    """A ``(batch, group, heads, rows, columns)`` tensor, whose axes of size 1 broadcast.

    Attributes:
        outer_strides: Those of the first four axes, in multiples of ``unit``, and disguised.
        unit: A factor of the outer strides that the compiler knows, so that it can widen loads.
        head_dim: The number of columns, where they are the features of a head.
        width: ``head_dim`` rounded up to a power of two.
    """

    data: Tensor
    outer_strides: tuple[int, ...]
    column_stride: int
    unit: tl.constexpr
    head_dim: tl.constexpr
    width: tl.constexpr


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


def _strides(tensor: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _view(tensor: Tensor, unit: int = 1, head_dim: int = 1) -> View:
    *outer, column = _strides(tensor)
    constants = map(tl.constexpr, (unit, head_dim, 1 << (head_dim - 1).bit_length()))
    return View(tensor, disguise(stride // unit for stride in outer), column, *constants)


def is_aligned(tensor: Tensor) -> bool:
    """Say whether every head of ``(batch, group, length, heads, head_dim)`` is made of whole wide loads."""
    *outer, feature = _strides(tensor)
    whole = all(count % VECTOR == 0 for count in (*outer, tensor.shape[-1]))
    return whole and feature == 1 and tensor.data_ptr() % 16 == 0


def vectors(tensor: Tensor) -> View:
    """View ``(batch, group, length, heads, head_dim)``: a row for each position."""
    return _view(tensor.transpose(2, 3), VECTOR if is_aligned(tensor) else 1, tensor.shape[-1])


def matrices(tensor: Tensor | None) -> View | None:
    """View ``(batch, group, heads, queries, keys)``."""
    return None if tensor is None else _view(tensor)


def scalars(tensor: Tensor | None) -> View | None:
    """View ``(batch, group, length)``: one number for each position, the same for every head."""
    return None if tensor is None else _view(tensor[:, :, None, :, None])


def statistic(tensor: Tensor) -> View:
    """View a contiguous ``(batch, group, heads, queries)`` as single rows with a stride known to be 1."""
    return _view(tensor[:, :, :, None])._replace(column_stride=1)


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
def pointers(view: View, site: Site, rows: tl.tensor, columns: tl.tensor = None) -> tl.tensor:
    strides = view.outer_strides
    matrix = site.batch * (strides[0] >> 2) + site.group * (strides[1] >> 2) + site.head * (strides[2] >> 2)
    result = view.data + matrix * view.unit
    if rows is not None:
        result += rows.to(tl.int64) * (strides[3] >> 2) * view.unit
    if columns is not None:
        result += columns.to(tl.int64) * view.column_stride
    return result


@triton.jit
def load_vectors(view: View, site: Site, rows: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Load a ``(rows, width)`` tile: 0 in unwanted rows and past the end of the head."""
    features = tl.arange(0, view.width)[None, :]
    inside = wanted[:, None] & (features < view.head_dim)
    return tl.load(pointers(view, site, rows[:, None], features), inside, 0.0)


@triton.jit
def store_vectors(view: View, site: Site, rows: tl.tensor, count: tl.tensor, tile: tl.tensor) -> None:
    features = tl.arange(0, view.width)[None, :]
    inside = (rows[:, None] < count) & (features < view.head_dim)
    tl.store(pointers(view, site, rows[:, None], features), tile, inside)
