"""The seam between layers and kernels.

A back end is a module with two functions. Queries, keys and values are ``(rows, heads, head_dim)`` in one
dtype, with any strides. The pattern has no empty axis, but there may be no rows, if it is all gaps.

- ``refusals(query)`` lists its reasons not to run such an input.
- ``attend(query, key, value, pattern, dropout)`` returns the mixed values, shaped like the queries.

What a query may not read changes nothing in its result, even if it is NaN. A head with nothing to read gets
0. A query at a gap may get anything finite.

``triton`` can also take a projection whole, and turn it: see ``attend_projected``.

A back end with kernels for listed pairs also has ``attend_pairs(query, key, value, links, features, weight,
dropout)``. ``features`` is None or ``(pairs, pair_dim)``, ``weight`` ``(heads, 2, head_dim, pair_dim)``.
Their product is added to a pair's key and value. Both may have any float dtype.
"""

from collections.abc import Callable
from types import ModuleType

from torch import Tensor

from axialformer.backends import cpu, reference, sdpa, triton, xformers
from axialformer.dropout import Dropout
from axialformer.plan.patterns import Pattern

_BACKENDS = {"reference": reference, "sdpa": sdpa, "cpu": cpu, "xformers": xformers, "triton": triton}


def check_name(name: str) -> None:
    if name != "auto" and name not in _BACKENDS:
        raise ValueError(f"backend must be one of {('auto', *_BACKENDS)}, got {name!r}")


def attend(
    name: str, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None = None
) -> Tensor:
    backend = _chosen(name, query)
    if key.dtype != query.dtype:
        key, value = key.to(query.dtype), value.to(query.dtype)
    if is_empty(pattern):
        # No arithmetic is left, but every parameter must still get a gradient.
        inputs = (key, value) if pattern.bias is None else (key, value, pattern.bias)
        return sum((each[:0].sum().to(query) for each in inputs), query[:, :0].sum()).expand_as(query).clone()
    return backend.attend(query, key, value, pattern, dropout)


def is_empty(pattern: Pattern) -> bool:
    return 0 in pattern.queries.rows.shape or pattern.keys.rows.shape[2] == 0


def takes_projections(name: str) -> bool:
    return name == "triton"


def attend_projected(
    name: str,
    heads: Tensor,
    items: Tensor | None,
    pattern: Pattern,
    dropout: Dropout | None,
    turns: Tensor | None,
) -> Tensor:
    """Attend on ``(rows, heads, 3, head_dim)``, or on one role and ``(rows, heads, 2, head_dim)`` items.

    ``turns`` is each frame's rotation, ``(batch or 1, frames, head_dim)``. It is not applied to the items.
    """
    parts = (heads, None, None) if items is None else (heads.squeeze(2), *items.to(heads.dtype).unbind(2))
    return _chosen(name, heads).attend(*parts, pattern, dropout, turns)


def pair_kernel(name: str, query: Tensor) -> Callable[..., Tensor] | None:
    """The back end's ``attend_pairs``, or None for the plain torch of ``edges``."""
    if name in ("sdpa", "xformers"):
        raise RuntimeError(f'backend={name!r} cannot run this input:\n- it takes no pairs: use "auto"')
    return getattr(_chosen(name, query), "attend_pairs", None)


def _chosen(name: str, query: Tensor) -> ModuleType:
    if name == "auto":
        return sdpa if cpu.refusals(query) else cpu
    check_name(name)
    reasons = _BACKENDS[name].refusals(query)
    if reasons:
        raise RuntimeError(
            f"backend={name!r} cannot run this input:" + "".join(f"\n- {why}" for why in reasons)
        )
    return _BACKENDS[name]
