"""From rows of (time, agent, features) to a grid, and from clips of unequal size to a batch."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from axialformer.plan.checks import check_clock

Clip = TypeVar("Clip")

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch can do little more than cast these
# A result is refused if it passes both limits.
_MOST_BYTES, _MOST_PADDING = 2 * 2**30, 0.95
_MOST_MERGED = 0.1  # the share of a feature's changes, or of its values, that rounding may erase


class Grid(NamedTuple):
    """One clip, from :func:`to_grid`. :func:`collate` puts a batch axis in front of each field.

    Attributes:
        x: ``(time, agents, features)``, with 0 where the table has no row.
        mask: ``(time, agents)``, True where it has one.
        times: ``(time,)``, the distinct times in increasing order.
        agents: A list of the distinct ids, sorted. Column ``i`` belongs to ``agents[i]``.
    """

    x: Tensor
    mask: Tensor
    times: Tensor
    agents: list[Any]


def to_grid(times: Any, agents: Any, features: Any, *, dtype: torch.dtype | None = None) -> Grid:
    """Lay out a table with one row for each agent at each time. The rows may come in any order.

    Each argument is a tensor, a numpy array, a pandas column or a list. Rows share a frame only if their
    times are equal. A grid of over 2 GiB that would be over 95% padding is refused.

    Args:
        times: ``(rows,)`` numbers. They keep their dtype, and Python's become float64 or int64.
        agents: ``(rows,)`` ids, all numbers or all strings.
        features: ``(rows, features)``, or ``(rows,)`` for one. A tensor keeps its device and gradient.
        dtype: The floating-point dtype of ``x``. By default, a floating-point tensor keeps its own, and
            anything else becomes torch's default, to suit a new model. A feature that is too far from 0
            for that default to resolve is then refused.

    Example:
        >>> grid = to_grid([0.5, 0.0, 0.0], ["bo", "bo", "al"], [[1, 2], [3, 4], [5, 6]])
        >>> grid.agents, grid.times.tolist(), grid.mask.tolist()
        (['al', 'bo'], [0.0, 0.5], [[True, True], [False, True]])
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
    exact = _feature_rows(features)
    keeps = isinstance(features, Tensor) and features.is_floating_point()
    values = _rounded(exact, dtype or (exact.dtype if keeps else torch.get_default_dtype()))
    clock = _clock(times).to(values.device)
    ids, column = _columns(agents)
    if not len(clock) == len(column) == len(values):
        raise ValueError(
            "times, agents and features must have one entry for each row, "
            f"got lengths {len(clock)}, {len(column)} and {len(values)}"
        )
    frame_times, frame = clock.unique(return_inverse=True)
    _check_size(
        f"{len(values):,} rows with {len(frame_times):,} distinct times and {len(ids):,} distinct agents",
        (len(frame_times), len(ids), values.shape[1]),
        values.itemsize,
        values.numel(),
        "Round the times to a shared clock, give each agent one id, or cut the table into clips",
    )
    cells = (frame, column.to(values.device))
    mask = values.new_zeros(len(frame_times), len(ids), dtype=torch.bool)
    mask[cells] = True
    if mask.count_nonzero() < len(values):
        rows = _first_repeat(cells[0] * len(ids) + cells[1])
        listed = ", ".join(map(str, rows[:5])) + (", ..." if len(rows) > 5 else "")
        raise ValueError(
            f"agent {ids[column[rows[0]]]!r} has {len(rows)} rows at time {clock[rows[0]].item()}: "
            f"rows {listed}, counting from 0. Keep one row for each agent at each time"
        )
    if dtype is None and values.dtype != exact.dtype:
        _check_resolution(exact, values, cells[1] * len(frame_times) + frame)
    x = values.new_zeros(*mask.shape, values.shape[1]).index_put_(cells, values)
    return Grid(x, mask, frame_times, ids)


def collate(clips: Sequence[Clip]) -> Clip:
    """Batch clips of unequal size: a ``collate_fn`` for a ``DataLoader``.

    Each tensor is padded with 0 or False at the end of every axis, then stacked. Padding is thus absent
    under any mask that the clips hold. Whatever is not a tensor, a list included, is gathered in a list.

    Features are never padded. The last axis of a floating-point tensor with two or more axes holds features,
    unless a boolean mask in the clips has an axis of the same sizes. A tensor of over 2 GiB that would be
    over 95% padding is refused.

    Args:
        clips: Grids, or any named tuples, dicts or tuples of tensors, nested alike. The result is one more
            of the same kind.

    Example:
        >>> batch = collate([to_grid([0, 1], [7, 7], [0.1, 0.2]), to_grid([5, 5], [1, 2], [0.3, 0.4])])
        >>> batch.x.shape, batch.agents
        (torch.Size([2, 2, 2, 1]), [[7], [1, 2]])
    """
    if isinstance(clips, Mapping | Tensor) or hasattr(clips, "_fields"):
        raise TypeError(f"clips must be a list of clips, got one {type(clips).__name__}")
    if not len(clips):
        raise ValueError("clips must hold at least one clip, got none")
    masked: set[tuple[int, ...]] = set()  # each axis of a mask, as its size in every clip

    def note_axes(tensors: Sequence[Tensor], path: str, is_x: bool) -> Tensor:
        if any(tensor.dtype == torch.bool for tensor in tensors):
            masked.update(zip(*(tensor.shape for tensor in tensors), strict=True))
        return tensors[0]

    def stack(tensors: Sequence[Tensor], path: str, is_x: bool) -> Tensor:
        return _pad_and_stack(tensors, path, set() if is_x else masked)

    _collate(clips, "clip", note_axes)
    return _collate(clips, "clip", stack)


def _check_size(source: str, shape: Sequence[int], itemsize: int, filled: int, advice: str) -> None:
    count = math.prod(shape)
    if count * itemsize > _MOST_BYTES and count - filled > _MOST_PADDING * count:
        raise ValueError(
            f"{source} would make a tensor of shape {tuple(shape)}, {count * itemsize / 2**30:,.1f} GiB. "
            f"The limit is {_MOST_BYTES / 2**30:g} GiB when over {_MOST_PADDING:.0%} is padding. {advice}"
        )


def _check_unmasked(name: str, column: Any) -> None:
    """Converting a masked array would bare the values that it hides."""
    ma = sys.modules.get("numpy.ma")  # there are no masked arrays until it is imported
    if ma is None:
        return

    def hides(entry: Any) -> bool:
        if isinstance(entry, list | tuple):
            holders = (list, tuple, ma.MaskedArray)
            return any(issubclass(kind, holders) for kind in set(map(type, entry))) and any(map(hides, entry))
        return isinstance(entry, ma.MaskedArray) and entry.dtype.names is None and ma.is_masked(entry)

    if hides(column):
        if isinstance(column, ma.MaskedArray):
            row = ma.getmaskarray(ma.atleast_1d(column)).nonzero()[0][0]
        else:
            row = list(map(hides, column)).index(True)
        raise ValueError(
            f"{name} must have no masked entries, got one in row {row}. "
            "Drop the rows of absent agents, or fill the entries in"
        )


def _plain(name: str, column: Any) -> Any:
    """Return a tensor for a tensor or a numeric array, and a list for anything else."""
    if isinstance(column, Tensor):
        return column
    _check_unmasked(name, column)
    if hasattr(column, "__array__"):
        array = column.__array__()
        if array.dtype.kind in "mM":
            raise TypeError(
                f"{name} must be numbers, got {array.dtype}. Choose a unit, "
                "as with (column - column.min()).dt.total_seconds()"
            )
        if array.dtype.kind in "biuf":  # the copy is writable, with positive strides and native bytes
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        column = array.tolist()
    if isinstance(column, str) or not isinstance(column, Sequence):
        raise TypeError(f"{name} must be a tensor, an array, a column or a list, got {type(column).__name__}")
    return list(column)


def _numbers(name: str, entries: list[Any], dtype: torch.dtype | None) -> Tensor:
    try:
        return torch.tensor(entries, dtype=dtype)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        for row, entry in enumerate(entries):
            for cell in entry if isinstance(entry, list | tuple) else [entry]:
                if not hasattr(cell, "__float__"):
                    raise TypeError(f"{name} must be numbers, got {cell!r} in row {row}") from None
        raise ValueError(f"{name} must be numbers, as many in every row: {error}") from None


def _check_column(name: str, column: Tensor) -> None:
    if column.dim() != 1:
        raise ValueError(f"{name} must have shape (rows,), got {tuple(column.shape)}")
    if column.is_floating_point() and not column.isfinite().all():
        row = int((~column.isfinite()).nonzero()[0])
        raise ValueError(f"{name} must be finite, got {column[row].item()} in row {row}")


def _clock(times: Any) -> Tensor:
    clock = _plain("times", times)
    if isinstance(clock, list):
        clock = _numbers("times", clock, torch.float64 if float in set(map(type, clock)) else None)
    if clock.dtype in _UNSIGNED:
        clock = clock.long()
        if (clock < 0).any():
            raise ValueError("times must fit in int64, got larger ones. Subtract the first")
    check_clock("times", clock)
    _check_column("times", clock)
    return clock.detach()


def _feature_rows(features: Any) -> Tensor:
    """Return ``(rows, features)``, in a dtype that holds the values as they came."""
    values = _plain("features", features)
    if isinstance(values, list):
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in values]
        cells = (cell for row in rows for cell in (row if isinstance(row, list | tuple) else [row]))
        whole = all(isinstance(cell, int) and abs(cell) < 2**63 for cell in cells)
        values = _numbers("features", rows, torch.int64 if whole else torch.float64)
    if values.is_complex():
        raise TypeError(f"features must be real, got {values.dtype}. Split them, as with torch.view_as_real")
    if values.dim() not in (1, 2):
        raise ValueError(f"features must have shape (rows, features) or (rows,), got {tuple(values.shape)}")
    return values if values.dim() == 2 else values[:, None]


def _rounded(exact: Tensor, dtype: torch.dtype) -> Tensor:
    values = exact.to(dtype)
    if dtype != exact.dtype and (overflows := values.isinf() & ~exact.isinf()).any():
        row, feature = overflows.nonzero()[0].tolist()
        raise ValueError(
            f"features must fit in {dtype}, got {exact[row, feature].item()} in row {row}. "
            "Scale them, or pass a wider dtype"
        )
    return values


def _check_resolution(exact: Tensor, values: Tensor, order: Tensor) -> None:
    """Refuse a feature that rounding has coarsened. Sorting by ``order`` gives each agent's rows in turn."""
    if not exact.numel():
        return
    # Near 0, rounding is as fine as centring could make it, and values meet only by chance.
    sample = exact[:: len(exact) // 4096 + 1].cpu().double()
    sample = sample.where(sample.isfinite(), torch.nan)
    middle, size = sample.nanmedian(0).values, sample.nan_to_num().abs().amax(0)
    spread = (sample - middle).abs().nanmedian(0).values
    suspect = (middle.abs() > 500 * spread) | (size > 1e6) | (size < torch.finfo(values.dtype).tiny)
    rows = None
    for feature in suspect.nonzero()[:, 0].tolist():
        before, after = exact[:, feature].cpu(), values[:, feature].cpu()
        if torch.equal(after.to(before.dtype), before):
            continue
        rows = order.argsort().cpu() if rows is None else rows
        finite = rows[after[rows].isfinite()]
        if pair := _merged_pair(before, after, finite):
            first, second = (before[row].item() for row in pair)
            raise ValueError(
                f"feature {feature} loses its detail in {values.dtype}: {first} in row {pair[0]} and "
                f"{second} in row {pair[1]} both become {after[pair[0]].item()}. "
                "Centre or scale it first, or pass dtype=torch.float64"
            )


def _merged_pair(exact: Tensor, values: Tensor, rows: Tensor) -> list[int]:
    """Return two of ``rows`` that rounding makes equal, if it erases much of what the feature says."""
    wide = exact.double()
    noise = 1e-13 * wide.abs()  # of float64 arithmetic, as between 0.1 + 0.2 and 0.3

    def among_neighbours(rows: Tensor) -> list[int]:
        this, following = rows[:-1], rows[1:]
        if exact.is_floating_point():
            differ = (wide[this] - wide[following]).abs() > noise[this]
        else:
            differ = exact.long()[this] != exact.long()[following]
        merged = differ & (values[this] == values[following])
        if merged.sum() <= _MOST_MERGED * differ.sum():
            return []
        return [int(this[merged][0]), int(following[merged][0])]

    if len(rows) < 2:
        return []
    if pair := among_neighbours(rows):
        return pair
    # Many values on a fine scale must meet, so compare them all only if the scale is coarse.
    coarse = (values - wide)[rows].abs().max() > (wide[rows].max() - wide[rows].min()) / 1000
    return among_neighbours(rows[wide[rows].argsort()]) if coarse else []


def _columns(agents: Any) -> tuple[list[Any], Tensor]:
    """Return the sorted ids, and each row's place among them."""
    ids = _plain("agents", agents)
    if isinstance(ids, Tensor):
        _check_column("agents", ids)
        if ids.dtype not in _UNSIGNED:
            distinct, column = ids.unique(return_inverse=True)
            return distinct.tolist(), column
        ids = ids.tolist()
    kinds = set(map(type, ids))
    if any(hasattr(kind, "tolist") for kind in kinds):  # tensors hash by identity
        ids = [each.tolist() if hasattr(each, "tolist") else each for each in ids]
    if kinds not in ({str}, {int}):
        for row, each in enumerate(ids):
            if not isinstance(each, str if isinstance(ids[0], str) else int | float) or each != each:
                first = f", after {ids[0]!r} in row 0" if row else ""
                raise ValueError(
                    f"agents must be all numbers or all strings, got {each!r} in row {row}{first}"
                )
    places = {each: place for place, each in enumerate(sorted(set(ids)))}
    return list(places), torch.tensor(list(map(places.__getitem__, ids)), dtype=torch.int64)


def _first_repeat(cells: Tensor) -> list[int]:
    _, which, counts = cells.unique(return_inverse=True, return_counts=True)
    return (cells == cells[counts[which] > 1][0]).nonzero()[:, 0].tolist()


def _collate(
    parts: Sequence[Any], path: str, join: Callable[[Sequence[Tensor], str, bool], Tensor], is_x: bool = False
) -> Any:
    """Call ``join`` on the tensors at each place in the clips. ``is_x`` marks the features of a grid."""
    first = parts[0]
    for number, part in enumerate(parts):
        if _structure(part) != _structure(first):
            raise ValueError(
                f"{path} must be alike in every clip, "
                f"got {_structure(first)} in clip 0 and {_structure(part)} in clip {number}"
            )
    if isinstance(first, Tensor):
        return join(parts, path, is_x)
    if isinstance(first, Mapping):
        return {key: _collate([part[key] for part in parts], f"{path}[{key!r}]", join) for key in first}
    if not isinstance(first, tuple):
        return list(parts)
    names = getattr(first, "_fields", None)
    fields = [
        _collate(
            field,
            f"{path}.{names[index]}" if names else f"{path}[{index}]",
            join,
            isinstance(first, Grid) and index == 0,
        )
        for index, field in enumerate(zip(*parts, strict=True))
    ]
    return type(first)(*fields) if names else tuple(fields)


def _structure(part: Any) -> str:
    if isinstance(part, Tensor):
        return f"a {part.dim()}-D tensor"
    if isinstance(part, Mapping):
        return f"a dict of {sorted(part, key=repr)}"
    if isinstance(part, tuple):
        return f"a tuple of {getattr(part, '_fields', len(part))}"
    return "no tensor"


def _feature_count(tensors: Sequence[Tensor], path: str) -> int:
    """Return the size of the last axis. A clip with no rows has no say in it."""
    counts = [(number, each.shape[-1]) for number, each in enumerate(tensors) if each.shape[:-1].numel()]
    first, count = counts[0] if counts else (0, max(each.shape[-1] for each in tensors))
    for number, other in counts:
        if other != count:
            raise ValueError(
                f"{path} must have as many features in every clip, got {count} in clip {first} and {other} "
                f"in clip {number}. If its last axis is not features, add a boolean mask with that axis"
            )
    return count


def _pad_and_stack(tensors: Sequence[Tensor], path: str, masked: set[tuple[int, ...]]) -> Tensor:
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors[:1]  # an empty one's dtype is moot
    dtypes = sorted({str(tensor.dtype) for tensor in filled})
    if len(dtypes) > 1:  # promoting int64 times to float32 would lose them
        raise TypeError(f"{path} must have one dtype in every clip, got {' and '.join(dtypes)}")
    axes = list(zip(*(tensor.shape for tensor in tensors), strict=True))
    shape = [len(tensors), *map(max, axes)]
    if len(axes) > 1 and filled[0].is_floating_point() and axes[-1] not in masked:
        shape[-1] = _feature_count(tensors, path)
    _check_size(
        f"{path} of {len(tensors):,} clips",
        shape,
        filled[0].itemsize,
        sum(tensor.numel() for tensor in filled),
        "Batch clips of like sizes, or cut the largest",
    )
    batch = filled[0].new_zeros(shape)
    for number, tensor in enumerate(tensors):
        if tensor.numel() or tensor.shape[-1] <= shape[-1]:
            batch[number][tuple(map(slice, tensor.shape))] = tensor
    return batch
