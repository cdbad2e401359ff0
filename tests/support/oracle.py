"""The contract in dense float64 maths. It shares no code with the library, and reads only its weights."""

import math

import torch
import torch.nn.functional as F

from axialformer import AxialBlock, AxialStack, SpatialAttention, TemporalAttention


def rotate(x, times, rotary):
    half = x.shape[-1] // 2
    ratio = rotary.max_period / rotary.min_period
    periods = torch.tensor(
        [rotary.min_period * ratio ** (i / half) for i in range(half)], dtype=torch.float64
    )
    phases = 2 * math.pi * times.double()[..., None] / periods
    cos, sin, even, odd = phases.cos(), phases.sin(), x[..., 0::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def inside(query_times, key_times, window):
    """(batch, queries, keys). Test clocks are multiples of a power of two, so differences are exact."""
    ahead = (key_times[:, None, :] - query_times[:, :, None]).double()
    return (ahead >= -window.past) & (ahead <= window.future)


def softmax(logits, allowed):
    allowed = allowed & (logits > -math.inf)
    logits = logits.where(allowed, 0)
    powers = (logits - logits.detach().logsumexp(-1, keepdim=True)).exp() * allowed
    total = powers.sum(-1, keepdim=True)
    return powers / total.where(total > 0, 1)


def added(layer, pairs, allowed):
    """What the listed pairs add to keys and to values, as (batch, time, agent, other, heads, head_dim)."""
    shape = (*allowed.shape, layer.num_heads, 2, layer.dim // layer.num_heads)
    if pairs is None or pairs.features is None:
        idle = sum(0 * weight.sum() for name, weight in layer.named_parameters() if name.startswith("pair_"))
        return (torch.zeros((), dtype=torch.float64) + idle).expand(shape).unbind(5)
    dense = pairs.features.new_zeros(*allowed.shape, layer.pair_dim).index_put(pairs[:4], pairs.features)
    dense = dense.where(allowed[..., None], 0)
    return layer.pair_proj(dense if layer.pair_norm is None else layer.pair_norm(dense)).view(shape).unbind(5)


def attention(
    layer,
    x,
    context=None,
    *,
    mask=None,
    key_mask=None,
    times=None,
    context_mask=None,
    context_times=None,
    pair_bias=None,
    pairs=None,
):
    """Return the output and the weights."""
    batch, time, agents, dim = x.shape
    heads, size = layer.num_heads, dim // layer.num_heads
    mask = (torch.tensor(True) if mask is None else mask).expand(batch, time, agents)
    readable = mask if key_mask is None else mask & key_mask
    times = (torch.arange(time) if times is None else times).expand(batch, time).where(mask.any(2), 0)
    x = x.where(mask[..., None], 0)
    if isinstance(layer, TemporalAttention | SpatialAttention):
        query, key, value = layer.qkv_proj(x).unflatten(-1, (heads, 3, size)).unbind(-2)
        key_times = times
    else:
        length = context.shape[1]
        context = (context if context.dim() == 4 else context[:, :, None]).expand(batch, length, agents, -1)
        readable = torch.ones(batch, length, dtype=torch.bool) if context_mask is None else context_mask
        readable = (readable if readable.dim() == 3 else readable[..., None]).expand(batch, length, agents)
        query = layer.q_proj(x).unflatten(-1, (heads, size))
        key, value = (
            layer.kv_proj(context.where(readable[..., None], 0)).unflatten(-1, (heads, 2, size)).unbind(-2)
        )
        key_times = (
            None if context_times is None else context_times.expand(batch, length).where(readable.any(2), 0)
        )
    if layer.rotary is not None and key_times is not None:
        query = rotate(query, times[:, :, None, None], layer.rotary)
        key = rotate(key, key_times[:, :, None, None], layer.rotary)

    # Everything is by (batch, time, agent, other) from here.
    across = isinstance(layer, SpatialAttention)
    keys = "btkhd" if across else "bkahd"
    allowed = mask[..., None] & (readable[:, :, None] if across else readable.mT[:, None])
    if layer.window is not None and key_times is not None:
        allowed = allowed & inside(times, key_times, layer.window)[:, :, None]
    if pairs is not None:
        allowed = allowed & torch.zeros_like(allowed).index_put(pairs[:4], torch.tensor(True))
    logits = torch.einsum(f"btahd,{keys}->bthak", query, key)
    if layer.pair_dim is not None:
        to_keys, to_values = added(layer, pairs, allowed)
        logits = logits + torch.einsum("btahd,btakhd->bthak", query, to_keys)
    logits = logits / math.sqrt(size) + (pair_bias if across and pair_bias is not None else 0)
    weights = softmax(logits, allowed[:, :, None])
    mixed = torch.einsum(f"bthak,{keys}->btahd", weights, value)
    if layer.pair_dim is not None:
        mixed = mixed + torch.einsum("bthak,btakhd->btahd", weights, to_values)
    result = layer.out_proj(mixed.flatten(-2)) * (weights.sum((2, 4)) > 0)[..., None]
    return result, weights if across else weights.transpose(1, 3)


def forward(module, x, context=None, **keywords):
    if not isinstance(module, AxialBlock | AxialStack):
        return attention(module, x, context, **keywords)[0]
    present = keywords.get("mask", torch.tensor(True))[..., None]
    x = x.where(present, 0)
    if isinstance(module, AxialStack):
        for block in module.blocks:
            x = forward(block, x, context, **keywords)
        return module.norm(x) * present
    condition = keywords.pop("condition", None)
    roles = {"temporal": "temporal_pairs", "spatial": "spatial_pairs", "cross": "context_pairs"}
    pairs = {name: keywords.pop(keyword, None) for name, keyword in roles.items()}
    for name in (*roles, "feed_forward"):
        part, norm = getattr(module, name), getattr(module, f"{name}_norm")
        if part is None:
            continue
        shift, scale, gate = 0, 0, 1
        if module.condition_dim is not None:
            projection = getattr(module, f"{name}_condition")
            shift, scale, gate = projection(F.silu(condition.where(present, 0))).chunk(3, -1)
        inner = norm(x) * (1 + scale) + shift if module.norm_first else x
        if name == "feed_forward":
            x = x + gate * part(inner)
        else:
            x = x + gate * attention(part, inner, context, pairs=pairs[name], **keywords)[0]
        x = x if module.norm_first else norm(x) * (1 + scale) + shift
    return x * present
