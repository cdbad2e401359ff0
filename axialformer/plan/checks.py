"""Refuse bad arguments by name, saying what came and what was wanted."""

from numbers import Integral, Real

import torch
from torch import Tensor

Shape = dict[str, int | None]  # axis name -> size, or None for any size

_CLOCK_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or isinstance(size, bool) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def check_dropout(dropout: float) -> None:
    if not isinstance(dropout, Real) or not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout!r}")


def check_optional(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__} or None, got {value!r}")


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def check_floating(name: str, tensor: Tensor) -> None:
    _check_tensor(name, tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")


def check_boolean(name: str, mask: Tensor) -> None:
    _check_tensor(name, mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} must have dtype torch.bool, with True for what is there, got {mask.dtype}")


def check_clock(name: str, times: Tensor) -> None:
    _check_tensor(name, times)
    if times.dtype not in _CLOCK_DTYPES:
        raise TypeError(f"{name} must be float32, float64 or integer, got {times.dtype}")


def returned(module: object, result: Tensor, given: Tensor, whole: bool = False) -> Tensor:
    """Kernels trust their tables, so a module must keep the number of rows, or the ``whole`` shape."""
    fits = isinstance(result, Tensor) and result.dim() == given.dim() and result.device == given.device
    if not (fits and (result.shape == given.shape if whole else result.shape[0] == given.shape[0])):
        got = (
            f"{tuple(result.shape)} on {result.device}"
            if isinstance(result, Tensor)
            else type(result).__name__
        )
        raise ValueError(
            f"{type(module).__name__} must return a result for each token that it got, in "
            f"{tuple(given.shape)} on {given.device}, but returned {got}"
        )
    return result


def check_shape(name: str, tensor: Tensor, device: torch.device, *shapes: Shape) -> None:
    """Accept any one of ``shapes``. An axis of size 1 broadcasts, unless it holds features."""
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, like x, got {tensor.device}")
    for shape in shapes:
        if _fits(tensor, shape):
            return
    wanted = " or ".join(
        "(" + ", ".join(axis if size is None else f"{axis}={size}" for axis, size in shape.items()) + ")"
        for shape in shapes
    )
    raise ValueError(f"{name} must have shape {wanted}, got {tuple(tensor.shape)}")


def _fits(tensor: Tensor, shape: Shape) -> bool:
    if tensor.dim() != len(shape):
        return False
    for got, (axis, size) in zip(tensor.shape, shape.items(), strict=True):
        if size is not None and got != size and (got != 1 or axis.endswith("dim")):
            return False
    return True
