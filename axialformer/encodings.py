"""Timestamps as sinusoids: added to tokens, or as a rotation of queries and keys."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor, nn

from axialformer.plan.checks import check_clock, check_floating, check_sizes
from axialformer.plan.clocks import in_range
from axialformer.plan.modes import is_eager, is_watched


def _scales(shortest: float, bound: float, dim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    periods = shortest * (bound / shortest) ** (
        torch.arange(0, dim, 2, dtype=torch.float64, device=device) / dim
    )
    return periods, 2 * math.pi / periods


_remembered_scales = lru_cache(maxsize=32)(torch.inference_mode(False)(_scales))


class _Sinusoids(nn.Module):
    def __init__(self, *, min_period: float, max_period: float) -> None:
        super().__init__()
        if not 0 < min_period <= max_period < math.inf:
            raise ValueError(
                "periods must be finite with 0 < min_period <= max_period, "
                f"got min_period={min_period!r} and max_period={max_period!r}"
            )
        self.min_period = min_period
        self.max_period = max_period

    def _phases(self, times: Tensor, dim: int) -> Tensor:
        """Return ``(..., dim / 2)`` angles in float64. The module holds no table for a cast to round."""
        scales = _remembered_scales if is_eager(times) and not is_watched() else _scales
        periods, frequencies = scales(self.min_period, self.max_period, dim, times.device)
        times = times[..., None]
        if times.dtype == torch.int64:
            # float64 cannot hold Unix nanoseconds, but it holds both parts, and fmod is exact.
            low = times % 2**10
            times = (times - low).double().fmod(periods) + low
        return times * frequencies

    def extra_repr(self) -> str:
        return f"min_period={self.min_period:g}, max_period={self.max_period:g}"


class TimestampEncoding(_Sinusoids):
    """Sinusoids of a timestamp, to add to tokens.

    Sines and cosines are interleaved. Pair ``i`` has period
    ``min_period * (max_period / min_period) ** (2 * i / dim)``. With times in seconds, the defaults give
    the encoding of Vaswani et al. indexed by milliseconds.

    Args:
        dim: Size of the encoding, an even number.
        min_period: The shortest period, in the unit of the times.
        max_period: The bound on the longest period.

    Example:
        >>> times = 1.7e9 + torch.tensor([0.0, 0.04], dtype=torch.float64)
        >>> TimestampEncoding(16)(times).shape
        torch.Size([2, 16])
    """

    _like: Tensor

    def __init__(
        self, dim: int, *, min_period: float = 2 * math.pi * 1e-3, max_period: float = 2 * math.pi * 10
    ) -> None:
        super().__init__(min_period=min_period, max_period=max_period)
        check_sizes(dim=dim)
        if dim % 2:
            raise ValueError(f"dim must be even, to hold sine and cosine pairs, got {dim}")
        self.dim = dim
        self.register_buffer("_like", torch.empty(0), persistent=False)  # follows the module's dtype

    def forward(self, times: Tensor) -> Tensor:
        """Encode float32, float64 or integer ``times`` as ``(..., dim)``, in the module's dtype."""
        phases = self._phases(_checked(times), self.dim)
        return _interleaved(phases, (torch.sin, torch.cos), self._like.dtype)

    def extra_repr(self) -> str:
        return f"{self.dim}, {super().extra_repr()}"


class RotaryTime(_Sinusoids):
    """Rotate queries and keys by their own times, so that attention depends on time differences alone.

    Pass it to a layer as ``rotary=``. Channels ``2 * i`` and ``2 * i + 1`` of each head turn together,
    with period ``min_period * (max_period / min_period) ** (2 * i / head_dim)``.

    Args:
        min_period: The shortest period, in the unit of the times: a few frame intervals.
        max_period: The bound on the longest period: a few times the longest gap that matters.
    """

    def __init__(self, *, min_period: float, max_period: float) -> None:
        super().__init__(min_period=min_period, max_period=max_period)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        """Rotate ``x``, ``(..., head_dim)``, by ``times``, which broadcast to its leading axes."""
        check_floating("x", x)
        head_dim = x.shape[-1]
        if head_dim % 2:
            raise ValueError(f"x must have an even last axis, got shape {tuple(x.shape)}")
        return rotate(x, self._turns(_checked(times), head_dim, x.dtype))

    def _turns(self, times: Tensor, head_dim: int, dtype: torch.dtype) -> Tensor:
        """Return ``(..., head_dim)``: each pair's cosine and sine."""
        return _interleaved(self._phases(times, head_dim), (torch.cos, torch.sin), dtype)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    pairs, turns = x.unflatten(-1, (-1, 2)), turns.to(x.dtype).unflatten(-1, (-1, 2))
    if is_eager(x) and _is_complex_layout(pairs):  # one pass instead of two
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns)).flatten(-2)
    (real, imaginary), (cos, sin) = pairs.split(1, -1), turns.unbind(-1)
    return torch.addcmul(real * turns, imaginary, torch.stack((-sin, cos), -1)).flatten(-2)


def _is_complex_layout(pairs: Tensor) -> bool:
    *strides, last = pairs.stride()
    return pairs.itemsize >= 4 and last == 1 and math.gcd(pairs.storage_offset(), *strides) % 2 == 0


def _checked(times: Tensor) -> Tensor:
    check_clock("times", times)
    return in_range(times)


def _interleaved(phases: Tensor, waves: tuple[Callable[..., Tensor], ...], dtype: torch.dtype) -> Tensor:
    if not is_eager(phases) or phases.requires_grad:
        return torch.stack([wave(phases).to(dtype) for wave in waves], -1).flatten(-2)
    result = phases.new_empty((*phases.shape, 2), dtype=dtype)
    for target, wave in zip(result.unbind(-1), waves, strict=True):
        wave(phases, out=target)  # rounds and interleaves as it goes
    return result.flatten(-2)
