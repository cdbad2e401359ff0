"""Our own kernels for a CPU. Numba is imported at the first call, not with this module."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from axialformer.backends.cpu import pair_ops
from axialformer.backends.cpu import threads as threads  # it must hear of any fork after this import
from axialformer.backends.cpu.job import CROSS
from axialformer.backends.cpu.ops import Call, run
from axialformer.dropout import Dropout
from axialformer.plan.modes import constant, is_blind, is_ordinary
from axialformer.plan.patterns import GAP, Links, Pattern

_INSTALLED = importlib.util.find_spec("numba") is not None


def refusals(query: Tensor) -> list[str]:
    reasons = []
    if not _INSTALLED:
        reasons.append("numba is not installed: pip install numba")
    if not query.is_cpu:
        reasons.append(f"it needs CPU tensors, got {query.device}")
    if query.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        reasons.append(f"it takes float32, bfloat16 or float16, got {query.dtype}")
    if is_blind(query) or not (torch.compiler.is_compiling() or is_ordinary(query)):
        reasons.append("it needs ordinary tensors, so it cannot be exported, traced or run under torch.func")
    if torch.autograd.forward_ad._current_level >= 0:
        reasons.append("it has no forward-mode derivative")
    return reasons


def fields(pattern: Pattern) -> dict[str, Any]:
    """A pattern as arguments of a ``Call``."""
    queries, keys, first, end, bias, _ = pattern
    return {
        "query_rows": queries.rows,
        "key_rows": keys.rows,
        "shared": keys.shared,
        "first": first,
        "end": end,
        "bias": bias,
    }


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> Tensor:
    (rate, seed), queries, present = dropout or (0.0, None), pattern.queries, None
    if queries.grid and queries.gaps:  # the kernels write neither a result nor a gradient at a gap
        present = (queries.rows.mT if queries.interleaved else queries.rows).reshape(-1, 1, 1) != GAP
        query = query.where(present, 0)
    call = Call(
        query, key, value, core=CROSS, heads=query.shape[1], seed=seed, weight_dropout=rate, **fields(pattern)
    )
    mixed = run(call).to(query.dtype)
    return mixed if present is None else mixed.where(present, 0)


def attend_pairs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    links: Links,
    features: Tensor | None,
    weight: Tensor | None,
    dropout: Dropout | None,
) -> Tensor:
    rate, seed = dropout or (0.0, None)
    tensors = query, key, value, features, weight, links.bias, links.offsets, links.keys, links.order, seed
    return pair_ops.attend(*tensors, links.gaps, constant(rate)).to(query.dtype)
