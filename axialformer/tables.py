"""From rows of (time, agent, features) to a grid and back, and from clips of unequal size to a batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from axialformer import columns
from axialformer.plan.checks import check_boolean

Clip = TypeVar("Clip")

# A result is refused if it passes both limits.
_MOST_BYTES, _MOST_PADDING = 2 * 2**30, 0.95


class Table(NamedTuple):
    """Rows in order of time, then of column, from :meth:`Grid.to_rows`.

    Attributes:
        times: ``(rows,)``: a tensor, or entries of ``dates``.
        agents: A list of each row's id.
        features: ``(rows, features)``.
    """

    times: Any
    agents: list[Any]
    features: Tensor


class Grid(NamedTuple):
    """One clip, from :func:`to_grid`. :func:`collate` puts a batch axis in front of each field.

    Attributes:
        x: ``(time, agents, features)``, with 0 where the table has no row.
        mask: ``(time, agents)``, True where it has one.
        times: ``(time,)``, the distinct times in increasing order.
        agents: A list of the ids, sorted or as in ``all_agents``. Column ``i`` belongs to ``agents[i]``.
    """

    x: Tensor
    mask: Tensor
    times: Tensor
    agents: list[Any]

    def to(self, *args: Any, **kwargs: Any) -> "Grid":
        """Like ``Tensor.to``. A dtype applies to ``x`` alone, so that times keep their precision."""
        x = self.x.to(*args, **kwargs)
        if not x.is_floating_point():
            raise TypeError(f"dtype must be a floating-point torch.dtype, got {x.dtype}")
        moving = {name: kwargs[name] for name in ("non_blocking", "copy") if name in kwargs}
        return Grid(x, self.mask.to(x.device, **moving), self.times.to(x.device, **moving), self.agents)

    def to_rows(self, values: Tensor | None = None, *, mask: Tensor | None = None, dates: Any = None) -> Any:
        """Return a :class:`Table` with a row for each token. A batch gives a list, with one for each clip.

        Args:
            values: What the rows hold, such as a model's output. Its first axes are those of the mask, and it
                keeps its device and gradient. By default, ``x``.
            mask: The cells that become rows. By default, the grid's mask.
            dates: A column that holds the date of every row's frame, as the one given to :func:`to_grid`
                does. The rows' times are then taken from it, with their zone and precision.

        Example:
            >>> grid = to_grid([0.5, 0.0], ["bo", "al"], [1, 2])
            >>> times, agents, features = grid.to_rows(10 * grid.x)
            >>> times.tolist(), agents, features.tolist()
            ([0.0, 0.5], ['al', 'bo'], [[20.0], [10.0]])
        """
        values, mask = self.x if values is None else values, self.mask if mask is None else mask
        check_boolean("mask", mask)
        if not isinstance(values, Tensor):
            raise TypeError(f"values must be a tensor, got {type(values).__name__}")
        shape = tuple(self.mask.shape)
        if mask.shape != shape:
            raise ValueError(f"mask must have the grid's shape {shape}, got {tuple(mask.shape)}")
        if values.shape[: len(shape)] != shape:
            raise ValueError(f"values must start with the grid's axes {shape}, got {tuple(values.shape)}")
        restore = _restorer(dates)
        if mask.dim() == 2:
            return _table(values, mask, self.times, self.agents, restore)
        return [_table(*clip, restore) for clip in zip(values, mask, self.times, self.agents, strict=True)]


def to_grid(
    times: Any,
    agents: Any,
    features: Any,
    *,
    all_times: Any = None,
    all_agents: Any = None,
    dtype: torch.dtype | None = None,
) -> Grid:
    """Lay out a table with one row for each agent at each time. The rows may come in any order.

    Each argument is a tensor, a numpy array, a pandas column or a list. Rows share a frame only if their
    times are equal. A grid of over 2 GiB that would be over 95% padding is refused.

    Args:
        times: ``(rows,)`` numbers. They keep their dtype, and Python's become float64 or int64. Or
            timedeltas or dates, which become float64 seconds, counted from 1970 UTC for dates.
        agents: ``(rows,)`` ids, all numbers or all strings.
        features: ``(rows, features)``, or ``(rows,)`` for one. A tensor keeps its device and gradient.
        all_times: The time of every frame, in any order. By default, those that the rows have.
        all_agents: The id of every column, in order. By default, those that the rows have, sorted.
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
    exact = columns.read_features(features)
    keeps = isinstance(features, Tensor) and features.is_floating_point()
    values = columns.rounded(exact, dtype or (exact.dtype if keeps else torch.get_default_dtype()))
    clock, kind = columns.read_times("times", times)
    clock = clock.to(values.device)
    ids, column = columns.read_agents("agents", agents)
    if not len(clock) == len(column) == len(values):
        raise ValueError(
            "times, agents and features must have one entry for each row, "
            f"got lengths {len(clock)}, {len(column)} and {len(values)}"
        )
    if all_times is None:
        frame_times, frame = clock.unique(return_inverse=True)
    else:
        frame_times, frame = _among_times(all_times, times, clock, kind)
    if all_agents is not None:
        ids, column = _among_agents(all_agents, ids, column)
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
            f"agent {ids[column[rows[0]]]!r} has {len(rows)} rows at time {_entry(times, rows[0])}: "
            f"rows {listed}, counting from 0. Keep one row for each agent at each time"
        )
    if dtype is None and values.dtype != exact.dtype:
        columns.check_resolution(exact, values, cells[1] * len(frame_times) + frame)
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


def _entry(column: Any, row: int) -> Any:
    """An entry as its owner wrote it, for a message."""
    entry = getattr(column, "iloc", column)[row]
    return entry.item() if isinstance(entry, Tensor) else entry


def _find(clock: Tensor, among: Tensor) -> tuple[Tensor, int | None]:
    """Return each time's place ``among`` sorted ones, and the first row that has none."""
    cast = clock.to(among.dtype).contiguous()
    places = torch.searchsorted(among, cast)
    if not len(among):
        return places, 0 if len(clock) else None
    lost = (among[places.clamp(max=len(among) - 1)] != cast) | (cast.to(clock.dtype) != clock)
    return places, int(lost.nonzero()[0]) if lost.any() else None


def _among_times(all_times: Any, times: Any, clock: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    given, given_kind = columns.read_times("all_times", all_times)
    if given_kind != kind and len(clock) and len(given):
        raise TypeError(f"all_times must be {kind}, like times, got {given_kind}")
    given = given.to(clock.device)
    frame_times = given.unique()
    frame, row = _find(clock, frame_times)
    if row is None:
        return frame_times, frame
    message = f"time {_entry(times, row)} in row {row} is not in all_times"
    if len(given):
        message += (
            f", whose nearest is {_entry(all_times, int((given.double() - clock[row]).abs().argmin()))}"
        )
        if given.dtype != clock.dtype:
            message += f" ({given.dtype}, while times are {clock.dtype})"
    raise ValueError(f"{message}. Round the times to the frames, or drop the row")


def _among_agents(all_agents: Any, ids: list[Any], column: Tensor) -> tuple[list[Any], Tensor]:
    distinct, order = columns.read_agents("all_agents", all_agents)
    if len(distinct) < len(order):
        first, second, *_ = _first_repeat(order)
        raise ValueError(
            f"all_agents must name each agent once, got {distinct[order[first]]!r} at {first} and at {second}"
        )
    places = {distinct[each]: place for place, each in enumerate(order.tolist())}
    moved = column.new_tensor([places.get(each, -1) for each in ids])[column]
    if (moved < 0).any():
        row = int((moved < 0).nonzero()[0])
        raise ValueError(
            f"agent {ids[column[row]]!r} in row {row} is not in all_agents. Add it, or drop the row"
        )
    return list(places), moved


def _restorer(dates: Any) -> Callable[[Tensor], Any]:
    """Return a function from times to the entries of ``dates`` that they were made from."""
    if dates is None:
        return lambda clock: clock
    known, order = columns.read_times("dates", dates)[0].cpu().sort()
    entries = getattr(dates, "array", dates)  # a pandas column without its index

    def restore(clock: Tensor) -> Any:
        places, row = _find(clock.cpu(), known)
        if row is not None:
            raise ValueError(
                f"dates must hold the time of every row, but has none at {clock[row].item()} s. "
                "Pass the column that was times, or all_times"
            )
        if hasattr(entries, "take") and not isinstance(entries, Tensor):
            return entries.take(order[places].numpy())
        return [entries[each] for each in order[places].tolist()]

    return restore


def _table(
    values: Tensor, mask: Tensor, times: Tensor, ids: list[Any], restore: Callable[[Tensor], Any]
) -> Table:
    frame, column = mask.nonzero().cpu().unbind(1)
    padded = ((times[1:] == 0) & (times[:-1] >= 0)).cpu()  # a clip's own times increase
    if (column >= len(ids)).any() or padded[frame[frame > 0] - 1].any():
        raise ValueError("mask must be False in a batch's padding, which has no time or no agent")
    return Table(restore(times[frame]), [ids[each] for each in column.tolist()], values[frame, column])


def _check_size(source: str, shape: Sequence[int], itemsize: int, filled: int, advice: str) -> None:
    count = math.prod(shape)
    if count * itemsize > _MOST_BYTES and count - filled > _MOST_PADDING * count:
        raise ValueError(
            f"{source} would make a tensor of shape {tuple(shape)}, {count * itemsize / 2**30:,.1f} GiB. "
            f"The limit is {_MOST_BYTES / 2**30:g} GiB when over {_MOST_PADDING:.0%} is padding. {advice}"
        )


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
