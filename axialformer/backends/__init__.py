"""The seam between layers and kernels.

A back end is a module with two functions of ``(batch, group, length, heads, head_dim)`` tensors:

- ``refusals(query, pattern, dropout)`` lists its reasons not to run an input.
- ``attend(query, key, value, pattern, dropout)`` runs the rest. Inputs are finite, none is empty, and they
  share their batch and group sizes. A query that is masked or has nothing to read may get any finite result:
  the layer discards it.
"""

from types import ModuleType

from torch import Tensor

from axialformer.backends import matmul, reference, sdpa, triton, xformers
from axialformer.pattern import Pattern

_BACKENDS = {"reference": reference, "sdpa": sdpa, "matmul": matmul, "xformers": xformers, "triton": triton}


def check_name(name: str) -> None:
    if name != "auto" and name not in _BACKENDS:
        raise ValueError(f"backend must be one of {('auto', *_BACKENDS)}, got {name!r}")


def attend(name: str, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    if pattern.bias is not None:
        pattern = pattern._replace(bias=pattern.bias.to(query.dtype))
    if key.shape[:2] != query.shape[:2]:
        key, value = (tensor.expand(*query.shape[:2], -1, -1, -1) for tensor in (key, value))
    if name == "auto":
        backend = matmul if matmul.beats_sdpa(query, key, pattern, dropout) else sdpa
    else:
        backend = _named(name, query, pattern, dropout)
    if query.numel() == 0 or key.numel() == 0:
        backend = reference  # no arithmetic is left, but every parameter must still get a gradient
    return backend.attend(query, key, value, pattern, dropout)


def _named(name: str, query: Tensor, pattern: Pattern, dropout: float) -> ModuleType:
    check_name(name)
    reasons = _BACKENDS[name].refusals(query, pattern, dropout)
    if reasons:
        raise RuntimeError(
            f"backend={name!r} cannot run this input:" + "".join(f"\n- {why}" for why in reasons)
        )
    return _BACKENDS[name]
