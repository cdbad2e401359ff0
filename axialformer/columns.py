"""A table's columns, from any library, as checked tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from axialformer import dates
from axialformer.plan.checks import check_clock

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch can do little more than cast these
_MOST_MERGED = 0.1  # the share of a feature's changes, or of its values, that rounding may erase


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


def read_times(name: str, times: Any) -> tuple[Tensor, str]:
    """Return a clock, and what it was made of, in words."""
    _check_unmasked(name, times)
    if dated := dates.seconds(name, times):
        return dated
    clock = _plain(name, times)
    if isinstance(clock, list):
        clock = _numbers(name, clock, torch.float64 if float in set(map(type, clock)) else None)
    if clock.dtype in _UNSIGNED:
        clock = clock.long()
        if (clock < 0).any():
            raise ValueError(f"{name} must fit in int64, got larger ones. Subtract the first")
    check_clock(name, clock)
    _check_column(name, clock)
    return clock.detach(), "numbers"


def read_features(features: Any) -> Tensor:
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


def rounded(exact: Tensor, dtype: torch.dtype) -> Tensor:
    values = exact.to(dtype)
    if dtype != exact.dtype and (overflows := values.isinf() & ~exact.isinf()).any():
        row, feature = overflows.nonzero()[0].tolist()
        raise ValueError(
            f"features must fit in {dtype}, got {exact[row, feature].item()} in row {row}. "
            "Scale them, or pass a wider dtype"
        )
    return values


def check_resolution(exact: Tensor, values: Tensor, order: Tensor) -> None:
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


def read_agents(name: str, agents: Any) -> tuple[list[Any], Tensor]:
    """Return the sorted ids, and each row's place among them."""
    ids = _plain(name, agents)
    if isinstance(ids, Tensor):
        _check_column(name, ids)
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
                    f"{name} must be all numbers or all strings, got {each!r} in row {row}{first}"
                )
    places = {each: place for place, each in enumerate(sorted(set(ids)))}
    return list(places), torch.tensor(list(map(places.__getitem__, ids)), dtype=torch.int64)
