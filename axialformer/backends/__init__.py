"""The seam between layers and kernels.

A back end is a module with two functions of ``(batch, group, length, heads, head_dim)`` tensors:

- ``refusals(query, pattern, dropout)`` lists its reasons not to run an input.
- ``attend(query, key, value, pattern, dropout)`` runs the rest. Inputs are finite, none is empty, and they
  share their batch and group sizes. A query that is masked or has nothing to read may get any finite result:
  the layer discards it.
"""

import math
from types import ModuleType

import torch
from torch import Tensor

from axialformer.backends import matmul, reference, sdpa, triton, xformers
from axialformer.pattern import Pattern

_BACKENDS = {"reference": reference, "sdpa": sdpa, "matmul": matmul, "xformers": xformers, "triton": triton}


def check_name(name: str) -> None:
    if name != "auto" and name not in _BACKENDS:
        raise ValueError(f"backend must be one of {('auto', *_BACKENDS)}, got {name!r}")


def attend(name: str, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    if pattern.bias is not None and pattern.bias.dtype != query.dtype:
        pattern = pattern._replace(bias=_cast(pattern.bias, query.dtype))
    key, value = _like(key, query), _like(value, query)
    if name == "auto":
        backend = matmul if matmul.beats_sdpa(query, key, pattern, dropout) else sdpa
    else:
        backend = _named(name, query, pattern, dropout)
    if query.numel() == 0 or key.numel() == 0:
        backend = reference  # no arithmetic is left, but every parameter must still get a gradient
    return backend.attend(query, key, value, pattern, dropout)


def _like(keys: Tensor, query: Tensor) -> Tensor:
    keys = keys if keys.dtype == query.dtype else keys.to(query.dtype)
    return keys if keys.shape[:2] == query.shape[:2] else keys.expand(*query.shape[:2], -1, -1, -1)


def _cast(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Keep a large finite bias finite: only ``-inf`` forbids a pair."""
    largest = min(torch.finfo(dtype).max, torch.finfo(bias.dtype).max)
    return bias.where(bias == -math.inf, bias.clamp(-largest, largest)).to(dtype)


def _named(name: str, query: Tensor, pattern: Pattern, dropout: float) -> ModuleType:
    check_name(name)
    reasons = _BACKENDS[name].refusals(query, pattern, dropout)
    if reasons:
        raise RuntimeError(
            f"backend={name!r} cannot run this input:" + "".join(f"\n- {why}" for why in reasons)
        )
    return _BACKENDS[name]
