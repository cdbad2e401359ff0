"""Clocks: refuse those that cannot give the right result, and turn windows into ranges of keys."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from axialformer.plan.modes import is_blind, is_eager, is_exporting, opaque

_INT64 = torch.iinfo(torch.int64)
_EXACT_IN_FLOAT32 = 2**24
COARSE = "float32 is too coarse there to tell nearby times apart. Keep the clock in float64 or integers"


class Reach(NamedTuple):
    """A window that excludes something."""

    past: float
    future: float

    def limits(self) -> list[float]:
        sides = self[:1] if self.past == self.future else self
        return [float(each) for each in sides if 0 < each < math.inf]


def extremes(dtype: torch.dtype) -> tuple[float, float]:
    """Return stand-ins for "before everything" and "after everything" on a clock."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max


def frame_clock(times: Tensor, exists: Tensor | None, scales: list[float], blind: bool = False) -> Tensor:
    """Check ``(batch, time)`` times, and keep them sorted by giving an empty frame the time before it."""
    if exists is not None:
        times = times.where(exists, extremes(times.dtype)[0])
    return checked(times.detach(), exists, "times", scales, True, blind)


def context_clock(times: Tensor, readable: Tensor | None, scales: list[float], blind: bool) -> Tensor:
    """Check ``(batch, length)`` times, and date masked context after everything else."""
    if readable is not None:
        times = times.where(readable, extremes(times.dtype)[1])
    return checked(times.detach(), readable, "context_times", scales, False, blind)


def rotation_clock(times: Tensor, real: Tensor | None, name: str, min_period: float, blind: bool) -> Tensor:
    """Check times that will become angles, and put 0 where they are masked."""
    times = times if real is None else times.where(real, 0)
    if not times.is_floating_point():
        return times
    fixed = times.detach()
    return checked(fixed, real, name, [float(min_period)], False, blind) + (times - fixed)


def in_range(times: Tensor) -> Tensor:
    """Refuse float32 times of any shape that are too large to hold whole units, as Unix times are."""
    if times.dtype != torch.float32:
        return times
    fixed = times.detach()
    return checked(
        fixed.nan_to_num(0, 0, 0).reshape(1, -1), None, "times", [], False, is_blind(times)
    ).view_as(times) + (times - fixed)


def edge(times: Tensor, sign: int, reach: float, key_dtype: torch.dtype) -> Tensor:
    """Return the earliest (``sign`` -1) or latest key time that a query at each of ``times`` reads."""
    dtypes = (times.dtype, key_dtype)
    whole = not (times.is_floating_point() or key_dtype.is_floating_point)
    if reach == math.inf:
        dtype = torch.int64 if whole else torch.float64
        return torch.full_like(times, extremes(dtype)[1 if sign > 0 else 0], dtype=dtype)
    if whole:
        ticks = _ticks(reach)
        return (
            times.clamp(max=_INT64.max - ticks) + ticks
            if sign > 0
            else times.clamp(min=_INT64.min + ticks) - ticks
        )
    if reach > 0:
        times = times.double()
        exact: Any = times.new_tensor(reach) if is_exporting() else reach  # ONNX rounds a number to float32
        return times + sign * (exact + _slack(times, reach, torch.float32 in dtypes))
    # A reach of 0 involves no arithmetic, so it gets no slack. Two float dtypes compare as the coarser.
    if dtypes == (torch.float64, torch.float32):
        return times.float()  # and not back again: a compiler would drop both casts
    if dtypes == (torch.float32, torch.float64):
        return (times.double() + times.nextafter(torch.full_like(times, sign * math.inf))) / 2
    return times.double()


def spans(times: Tensor, keys: Tensor, reach: Reach) -> tuple[Tensor, Tensor]:
    """Return, for each query, the first of the sorted ``keys`` in its window and one past the last."""

    def search(bound: Tensor, right: bool) -> Tensor:
        among = keys.to(bound.dtype).contiguous()
        if len(keys) == 1:
            return torch.searchsorted(among[0], bound.contiguous(), right=right)
        return torch.searchsorted(among, bound.expand(keys.shape[0], -1).contiguous(), right=right)

    return search(edge(times, -1, reach.past, keys.dtype), False), search(
        edge(times, 1, reach.future, keys.dtype), True
    )


def dense_window(times: Tensor, keys: Tensor, reach: Reach) -> Tensor:
    """The same for keys in any order, as a ``(batch, queries, keys)`` bias, with NaN for a refused time."""
    earliest, latest = (
        edge(times, sign, each, keys.dtype)[..., None] for sign, each in ((-1, reach.past), (1, reach.future))
    )
    keys = keys[:, None]
    bias = torch.where(
        (keys.to(earliest.dtype) >= earliest) & (keys.to(latest.dtype) <= latest), 0.0, -math.inf
    )
    for clock in (times[..., None], keys):
        bias = bias.where(clock == clock, math.nan) if clock.is_floating_point() else bias
    return bias


def _slack(times: Any, reach: float, single: bool) -> Any:
    """Bound the rounding in a difference of times: from storing them, and from the sums that made them."""
    eps, sums = (2**-23, 2**-17) if single else (2**-52, 2**-34)
    return abs(times) * (1.5 * eps) + reach * sums


def _ticks(reach: float) -> int:
    if reach >= _INT64.max:
        return _INT64.max
    return int(reach) if reach == int(reach) else int(reach * (1 + 2**-50))  # 0.29 * 100 is 29


def too_coarse(times: Tensor, real: Tensor | None, scales: Sequence[float], frames: bool) -> Tensor:
    """Where float32's slack could pass a tenth of one of the ``scales`` or, among ``frames``, half of one."""
    coarse = times.abs() > _EXACT_IN_FLOAT32
    for scale in scales:
        coarse = coarse | (_slack(times, scale, True) > scale / 10)
    if not frames:
        return coarse
    marked = times if real is None else times.where(real, math.nan)
    before = (torch.arange(times.shape[1], device=times.device) - 1).clamp(min=0)
    gaps = marked - marked.index_select(1, before)
    gaps = gaps.where(gaps > 0, 0)
    span, counted = gaps.sum(1, keepdim=True), (gaps > 0).sum(1, keepdim=True)
    for scale in (0.0, *scales):  # a reach adds its own slack only if its edge falls among the frames
        slack = _slack(times, scale, True)
        most = (slack if real is None else slack.where(real, 0)).amax(1, keepdim=True)
        close = ((gaps > 0) & (gaps < 2 * most)).sum(1, keepdim=True)  # half of them, and so the median
        coarse = coarse | ((2 * close >= counted) & (span > scale) & (slack == most))
    return coarse


def _is_plainly_fine(times: Tensor, real: Tensor | None, scales: Sequence[float], frames: bool) -> bool:
    """Whether even twice the largest time, and the closest frames, would pass. Most clocks end here."""
    marked = times if real is None else times.where(real, 0)
    largest = 2 * torch.linalg.vector_norm(marked, math.inf).item()
    if not largest < _EXACT_IN_FLOAT32 or any(_slack(largest, each, True) > each / 10 for each in scales):
        return False
    gaps, slack = marked.diff(), _slack(largest, max(scales, default=0), True)
    return not (frames and ((gaps > 0) & (gaps < 4 * slack)).any())


def refuse(name: str, times: Tensor, wrong: Tensor, real: Tensor | None, problem: str = COARSE) -> None:
    wrong = wrong if real is None else wrong & real
    if wrong.any():
        clip, index = wrong.nonzero()[0].tolist()
        value = times.expand_as(wrong)[clip, index].item()
        raise ValueError(f"{name} is {value} at index {index} of clip {clip}: {problem}")


def _check(times: Tensor, real: Tensor | None, name: str, scales: Sequence[float], in_order: bool) -> Tensor:
    single, frames = times.dtype == torch.float32 and times.numel() > 0, name == "times"
    if times.is_floating_point() and not (single and _is_plainly_fine(times, real, scales, frames)):
        refuse(name, times, ~times.isfinite(), real, "times must be finite, except where they are masked")
        if single:
            refuse(name, times, too_coarse(times, real, scales, frames), real)
    if not in_order:
        return times.clone(memory_format=torch.contiguous_format)
    latest = times.contiguous().cummax(1).values
    problem = (
        "earlier than a frame before it, and a window needs frames in time order. If the clock restarts, as "
        "between periods, make each period a clip or offset it by more than the window. Mask padded frames"
    )
    refuse(name, times, times < latest, real, problem)
    return latest


def _warn_if_apart(
    frames: Tensor,
    exists: Tensor | None,
    events: Tensor,
    readable: Tensor | None,
    scales: Sequence[float],
    live: bool,
) -> Tensor:
    """Warn when no event is anywhere near the frames. Returns the events' times, so that a graph keeps it."""
    real = [
        (times if kept is None else times.expand_as(kept)[kept]).double()
        for times, kept in ((frames, exists), (events, readable))
    ]
    if all(each.numel() for each in real):
        start, stop = map(float, real[0].aminmax())
        distances = (real[1] - real[1].clamp(start, stop)).abs()
        near = distances <= 3 * max([stop - start, *scales])
        if live or start == stop:  # a moment has no length to compare with, but another unit or origin shows
            smaller = real[1].abs().clamp(max=max(abs(start), abs(stop)))
            near |= (distances <= 500 * smaller) | (smaller == 0)
        if not near.any():
            low, high = map(float, real[1].aminmax())
            warnings.warn(
                f"context_times run from {low:.12g} to {high:.12g}, far from times, which run from "
                f"{start:.12g} to {stop:.12g}. Both must have the same unit and origin",
                stacklevel=2,
            )
    return events.clone()


_check_op = opaque("check_clock", _check, lambda times, *_: times.new_empty(times.shape))
_warn_op = opaque(
    "compare_clocks", _warn_if_apart, lambda frames, exists, events, *_: torch.empty_like(events)
)


def checked(
    times: Tensor, real: Tensor | None, name: str, scales: list[float], in_order: bool, blind: bool
) -> Tensor:
    """Raise an error or, where none can be raised, return NaN for each time that is refused."""
    if not blind:
        return (_check if is_eager(times) else _check_op)(times, real, name, scales, in_order)
    if not times.is_floating_point():
        return times
    wrong = ~(times.abs() < math.inf)
    if times.dtype == torch.float32:
        wrong = wrong | too_coarse(times, real, scales, name == "times")
    return times.where(~(wrong if real is None else wrong & real), math.nan)


def compared(
    frames: Tensor,
    exists: Tensor | None,
    events: Tensor,
    readable: Tensor | None,
    scales: list[float],
    live: bool,
) -> Tensor:
    """Return the events' times, with a warning if they seem to be on another clock."""
    fixed = events.detach()
    same = (_warn_if_apart if is_eager(events) else _warn_op)(
        frames.detach(), exists, fixed, readable, scales, live
    )
    return same + (events - fixed) if events.requires_grad else same
