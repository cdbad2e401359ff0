"""Dates and timedeltas as seconds. NumPy, pandas, Arrow and polars are recognised without importing them."""

from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import torch
from torch import Tensor

NAIVE, AWARE, DURATIONS = "dates without a time zone", "dates with a time zone", "timedeltas"
_NANOS = 10**9  # in a second
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def duration(name: str, value: Any) -> Any:
    """Return the seconds in a timedelta, and anything else as it is."""
    if _kind(value) != DURATIONS or value != value:
        return value
    whole, nanos = _split(name, value)
    return (whole * _NANOS + nanos) / _NANOS


def seconds(name: str, column: Any) -> tuple[Tensor, str] | None:
    """Return float64 seconds, since 1970 UTC for dates, and what the column holds. None if it has neither."""
    if hasattr(column, "__array__") and not isinstance(column, Tensor):
        dtype: Any = getattr(column, "dtype", getattr(column, "type", None))
        dtype = getattr(dtype, "pyarrow_dtype", dtype)
        aware = any(getattr(dtype, each, None) is not None for each in ("tz", "time_zone"))
        # Asked for no dtype, pandas would make an object of each date that has a zone.
        array = column.__array__(f"M8[{dtype.unit}]" if aware and hasattr(dtype, "unit") else None)
        if array.dtype.kind in "mM":
            if array.ndim != 1:
                raise ValueError(f"{name} must have shape (rows,), got {array.shape}")
            if len(missing := (array != array).nonzero()[0]):
                raise ValueError(f"{name} must have no missing entries, got NaT in row {missing[0]}")
            whole, nanos = map(torch.from_numpy, _split_array(name, array))
            return _joined(name, whole, nanos), AWARE if aware else _kind(array)
        column = array.tolist() if array.dtype.kind == "O" else None
    if not isinstance(column, list | tuple):
        return None
    samples = dict(zip(map(type, column), column, strict=True))
    if not any(map(_kind, samples.values())):
        return None
    for row, entry in enumerate(column):
        if entry is None or (_kind(entry) and entry != entry):
            raise ValueError(f"{name} must have no missing entries, got {entry} in row {row}")
        if _kind(entry) != _kind(column[0]):
            raise TypeError(
                f"{name} must be all numbers, all {DURATIONS}, all {NAIVE} or all with one, "
                f"got {entry!r} in row {row}, after {column[0]!r} in row 0"
            )
    whole, nanos = torch.tensor([_split(name, entry) for entry in column]).unbind(1)
    return _joined(name, whole, nanos), _kind(column[0])


def _kind(value: Any) -> str:
    if isinstance(value, datetime):
        return NAIVE if value.tzinfo is None else AWARE
    code = getattr(getattr(value, "dtype", None), "kind", None)
    if isinstance(value, timedelta) or code == "m":
        return DURATIONS
    return NAIVE if isinstance(value, date) or code == "M" else ""


def _split(name: str, value: Any) -> tuple[int, int]:
    """Return whole seconds, rounded down, and the nanoseconds left."""
    if hasattr(value, "to_numpy"):  # pandas has nanoseconds
        value = value.to_numpy()
    if hasattr(value, "dtype"):
        whole, nanos = _split_array(name, value)
        return int(whole), int(nanos)
    if isinstance(value, date):
        value = value if isinstance(value, datetime) else datetime.combine(value, time())
        value = value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH
    return value.days * 86_400 + value.seconds, value.microseconds * 1000


def _split_array(name: str, array: Any) -> tuple[Any, Any]:
    unit = array.dtype.name.partition("[")[2].rstrip("]").lstrip("0123456789")
    if unit in ("ps", "fs", "as") or (array.dtype.kind == "m" and unit in ("", "Y", "M")):
        raise TypeError(f"{name} must have a unit from weeks to nanoseconds, got {array.dtype}")
    whole = array.astype(f"{array.dtype.kind}8[s]")
    return whole.astype("int64"), (array - whole).astype("m8[ns]").astype("int64")


def _joined(name: str, whole: Tensor, nanos: Tensor) -> Tensor:
    """One instant gives one float, whatever unit it came in. Two must never give the same."""
    small = whole.abs() < 2**53 // _NANOS  # here one division rounds correctly, so that 1.1 s is 1.1
    clock = torch.where(small, (whole * _NANOS + nanos).double() / _NANOS, whole + nanos.double() / _NANOS)
    order = clock.argsort(stable=True)
    this, following = order[:-1], order[1:]
    differ = (whole[this] != whole[following]) | (nanos[this] != nanos[following])
    if (merged := differ & (clock[this] == clock[following])).any():
        first, second = int(this[merged][0]), int(following[merged][0])
        raise ValueError(
            f"{name} in rows {first} and {second} differ, but both become {clock[first].item()} as float64 "
            "seconds. Round them to microseconds, or subtract the first"
        )
    return clock
