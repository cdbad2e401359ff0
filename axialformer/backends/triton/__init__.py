"""Our own fused kernels. Triton is imported at the first call, not with this module."""

import importlib.util
import os

import torch
from torch import Tensor

from axialformer.dropout import Dropout
from axialformer.plan.patterns import Links, Pattern

_INSTALLED = importlib.util.find_spec("triton") is not None
_MAX_PAIR_DIM = 512


def refusals(query: Tensor) -> list[str]:
    reasons = []
    if not _INSTALLED:
        reasons.append("triton is not installed: pip install triton")
    if query.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        reasons.append(f"it takes float32, float16 or bfloat16, got {query.dtype}")
    if not 16 <= query.shape[-1] <= 128:
        reasons.append(f"it takes head sizes from 16 to 128, got {query.shape[-1]}")
    return reasons + _device_refusals(query.device)


def _device_refusals(device: torch.device) -> list[str]:
    if device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") == "1":
            return []
        return ["CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 before Python starts"]
    if device.type != "cuda" or torch.version.hip is not None:
        return [f"it needs an NVIDIA GPU, got {'an AMD one' if device.type == 'cuda' else device.type}"]
    card = torch.cuda.get_device_properties(device)
    return (
        [] if card.major >= 8 else [f"it needs compute capability 8.0 or more, got {card.major}.{card.minor}"]
    )


def attend(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    pattern: Pattern,
    dropout: Dropout | None,
    turns: Tensor | None = None,
) -> Tensor:
    import axialformer.backends.triton.ops as ops

    return ops.attend(query, key, value, pattern, dropout, turns)


def attend_pairs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    links: Links,
    features: Tensor | None,
    weight: Tensor | None,
    dropout: Dropout | None,
) -> Tensor:
    if features is not None and not 1 <= features.shape[1] <= _MAX_PAIR_DIM:
        raise RuntimeError(
            "backend='triton' cannot run this input:\n"
            f"- it takes a pair_dim from 1 to {_MAX_PAIR_DIM}, got {features.shape[1]}"
        )
    from axialformer.backends.triton.pair_ops import attention

    rate, seed = (0.0, None) if dropout is None else dropout
    learned = query, key, value, features, None if features is None else weight, links.bias
    return attention(*learned, links.queries, links.keys, links.offsets, links.order, seed, rate)[0]
