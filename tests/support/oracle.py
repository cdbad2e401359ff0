"""The contract in dense float64 maths. It shares no code with the library, and reads only its weights."""

import math

import torch
import torch.nn.functional as F

from axialformer import AxialBlock, AxialTransformer, SpatialAttention, TemporalAttention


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

    if isinstance(layer, SpatialAttention):
        logits = torch.einsum("btahd,btkhd->bthak", query, key) / math.sqrt(size)
        logits = logits if pair_bias is None else logits + pair_bias
        weights = softmax(logits, mask[:, :, None, :, None] & readable[:, :, None, None, :])
        mixed = torch.einsum("bthak,btkhd->btahd", weights, value)
        reads = weights.sum((2, 4)) > 0
    else:
        logits = torch.einsum("btahd,bkahd->bahtk", query, key) / math.sqrt(size)
        allowed = mask.mT[:, :, None, :, None] & readable.mT[:, :, None, None, :]
        if layer.window is not None and key_times is not None:
            allowed = allowed & inside(times, key_times, layer.window)[:, None, None]
        weights = softmax(logits, allowed)
        mixed = torch.einsum("bahtk,bkahd->btahd", weights, value)
        reads = weights.sum((2, 4)).mT > 0
    return layer.out_proj(mixed.flatten(-2)) * reads[..., None], weights


def forward(module, x, context=None, **keywords):
    if not isinstance(module, AxialBlock | AxialTransformer):
        return attention(module, x, context, **keywords)[0]
    present = keywords.get("mask", torch.tensor(True))[..., None]
    x = x.where(present, 0)
    if isinstance(module, AxialTransformer):
        for block in module.blocks:
            x = forward(block, x, context, **keywords)
        return module.norm(x) * present
    for name in ("temporal", "spatial", "cross", "feed_forward"):
        part, norm = getattr(module, name), getattr(module, f"{name}_norm")
        if part is not None:
            inner = F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias) if module.norm_first else x
            x = x + (
                part(inner) if name == "feed_forward" else attention(part, inner, context, **keywords)[0]
            )
            x = x if module.norm_first else norm(x)
    return x * present
