"""Weights and settings from torch's own attention layers."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

_ACTIVATIONS: dict[Any, type[nn.Module]] = {F.relu: nn.ReLU, F.gelu: nn.GELU, F.silu: nn.SiLU}


def _head_by_head(parts: Sequence[Tensor], heads: int) -> Tensor:
    """Join query, key or value weights so that each head's lie side by side."""
    return rearrange(list(parts), "role (head row) ... -> (head role row) ...", head=heads)


def copy_qkv(layer: Any, weight: Tensor | Sequence[Tensor], bias: Tensor | Sequence[Tensor] | None) -> None:
    """Nothing is copied unless all of it fits."""
    copies: list[tuple[Tensor, Tensor]] = []
    for kind, given in (("weight", weight), ("bias", bias)):
        parts = given.tensor_split(3) if isinstance(given, Tensor) else given
        for name, roles in layer._projections.items():
            target = getattr(getattr(layer, name), kind)
            if target is None and parts is not None:
                raise ValueError("bias must be None, because this layer has bias=False")
            if parts is None:
                copies += [] if target is None else [(target, torch.zeros_like(target))]
                continue
            wanted, got = (layer.dim, *target.shape[1:]), [tuple(each.shape) for each in parts]
            if len(parts) != 3 or any(got["qkv".index(role)] != wanted for role in roles):
                raise ValueError(f"{kind} must have three parts, with {wanted} for {name}, got {got}")
            copies.append(
                (target, _head_by_head([parts["qkv".index(role)] for role in roles], layer.num_heads))
            )
    with torch.no_grad():
        for target, source in copies:
            target.copy_(source)


def attention_settings(
    source: nn.MultiheadAttention, crosses: bool, options: dict[str, Any]
) -> dict[str, Any]:
    """Check that the layer can be copied, and return the arguments that its copy needs."""
    if not isinstance(source, nn.MultiheadAttention):
        raise TypeError(f"multihead_attention must be an nn.MultiheadAttention, got {type(source).__name__}")
    if source.bias_k is not None or source.add_zero_attn:
        raise ValueError("multihead_attention must have add_bias_kv and add_zero_attn off: both add a key")
    if source.kdim != source.vdim:
        raise ValueError(f"multihead_attention must have kdim == vdim, got {source.kdim} and {source.vdim}")
    fixed: dict[str, Any] = {"bias": source.in_proj_bias is not None}
    if crosses:
        fixed["context_dim"] = source.kdim
    elif source.kdim != source.embed_dim:
        raise ValueError(f"multihead_attention must have kdim={source.embed_dim} here, got {source.kdim}")
    for name, value in fixed.items():
        if options.get(name, value) != value:
            raise ValueError(f"{name} must be {value}, as in multihead_attention, got {options[name]}")
    return {"dropout": source.dropout, **options, **fixed}


def feed_forward_of(layer: Any) -> nn.Sequential:
    """A copy of a torch Transformer layer's feed-forward."""
    activation = layer.activation
    if not isinstance(activation, nn.Module):
        if activation not in _ACTIVATIONS:
            raise ValueError(f"layer.activation must be a module, or relu, gelu or silu, got {activation!r}")
        activation = _ACTIVATIONS[activation]()
    dropout = [layer.dropout] if layer.dropout.p else []
    return copy.deepcopy(nn.Sequential(layer.linear1, activation, *dropout, layer.linear2))
