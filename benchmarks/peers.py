"""The same layers, as an expert would write them with other libraries."""

import copy
import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn

import axialformer as af

KINDS = {af.TemporalAttention: "temporal", af.SpatialAttention: "spatial", af.CrossAttention: "cross"}
SEQUENCES = {"temporal": "(b a) t", "spatial": "(b t) a", "cross": "b (t a)"}  # the context is projected once


def readable(keep):
    """Let a sequence with no tokens read its padding. Its output is discarded, but it must not be NaN."""
    return keep | ~keep.any(-1, keepdim=True)


def frequencies(dim, min_period, max_period, device):
    exponents = torch.arange(0, dim, 2, dtype=torch.float64, device=device) / dim
    return 2 * math.pi / (min_period * (max_period / min_period) ** exponents)


def turns(times, table):
    phases = times[..., None] * table
    return torch.stack((phases.cos().float(), phases.sin().float()), -1)


def rotated(x, turns):
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler fuses no complex arithmetic
        (real, imaginary), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        pairs = torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), -1)
    else:
        pairs = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return pairs.flatten(-2).type_as(x)


class Rearranged(nn.Module):
    """An attention module for ``(batch, length, dim)``, with einops around it."""

    def __init__(self, ours):
        super().__init__()
        self.kind = KINDS[type(ours)]
        self.inner = self.build(ours)

    def forward(self, x, context=None, mask=None, context_mask=None):
        batch, time = x.shape[:2]
        axes = SEQUENCES[self.kind]
        if self.kind == "cross":
            keep = context_mask
        else:
            context, keep = None, None if mask is None else rearrange(mask, f"b t a -> {axes}")
        y = self.attend(
            rearrange(x, f"b t a d -> {axes} d"), context, None if keep is None else readable(keep)
        )
        return rearrange(y, f"{axes} d -> b t a d", b=batch, t=time)


class Stock(Rearranged):
    """``nn.MultiheadAttention``, with our weights."""

    def build(self, ours):
        stock = nn.MultiheadAttention(ours.dim, ours.num_heads, ours.dropout, batch_first=True)
        projections = [(ours.q_proj, 1), (ours.kv_proj, 2)] if self.kind == "cross" else [(ours.qkv_proj, 3)]
        state = ours.out_proj.state_dict(prefix="out_proj.")
        for name in ("weight", "bias"):
            parts = [
                rearrange(getattr(linear, name), "(h r d) ... -> (r h d) ...", h=ours.num_heads, r=roles)
                for linear, roles in projections
            ]
            state[f"in_proj_{name}"] = torch.cat(parts)
        stock.load_state_dict(state)
        return stock

    def attend(self, x, context, keep):
        keys = x if context is None else context
        return self.inner(
            x, keys, keys, key_padding_mask=None if keep is None else ~keep, need_weights=False
        )[0]


class XTransformers(Rearranged):
    def build(self, ours):
        from x_transformers import Attention

        size = ours.dim // ours.num_heads
        return Attention(ours.dim, dim_head=size, heads=ours.num_heads, dropout=ours.dropout, flash=True)

    def attend(self, x, context, keep):
        return (
            self.inner(x, mask=keep) if context is None else self.inner(x, context=context, context_mask=keep)
        )


class AxialAttention(Rearranged):
    """lucidrains' axial-attention, which takes no masks and has no dropout."""

    def build(self, ours):
        from axial_attention.axial_attention import SelfAttention

        return SelfAttention(ours.dim, ours.num_heads)

    def attend(self, x, context, keep):
        return self.inner(x, context)


class Sdpa(nn.Module):
    """Our weights, and SDPA on strided views: no copy of the tokens."""

    def __init__(self, ours):
        super().__init__()
        self.kind, self.heads, self.dropout = KINDS[type(ours)], ours.num_heads, ours.dropout
        for name, part in ours.named_children():
            self.add_module(name, copy.deepcopy(part))

    def native_mask(self, query, key, keep):
        """A ``(batch, heads or 1, keys)`` mask, in the form that the kernel takes."""
        return readable(keep)[:, :, None]

    def kernel(self, query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, self.dropout * self.training)

    def prepared(self, query, key, keep):
        return None if keep is None else self.native_mask(query, key, keep)

    def core(self, query, key, value, keep):
        return self.kernel(query, key, value, self.prepared(query, key, keep))

    def project(self, x, context=None, mask=None, context_mask=None):
        """Return three ``(batch, heads, length, head_dim)`` tensors, and the keys' mask or None."""
        batch, time, agents, dim = x.shape
        size = dim // self.heads
        if self.kind == "cross":
            query = self.q_proj(x).view(batch, -1, self.heads, size).transpose(1, 2)
            key, value = self.kv_proj(context).view(batch, -1, self.heads, 2, size).transpose(1, 2).unbind(3)
            keep = None if context_mask is None else context_mask[:, None]
        else:
            temporal = self.kind == "temporal"
            folded = (batch, time, agents * self.heads) if temporal else (batch * time, agents, self.heads)
            query, key, value = self.qkv_proj(x).view(*folded, 3, size).transpose(1, 2).unbind(3)
            keep = mask
            if mask is not None:
                keep = mask.mT.repeat_interleave(self.heads, 1) if temporal else mask.flatten(0, 1)[:, None]
        return query, key, value, keep

    def forward(self, x, context=None, mask=None, context_mask=None):
        mixed = self.core(*self.project(x, context, mask, context_mask))
        return self.out_proj(mixed.transpose(1, 2).reshape(x.shape))


class Timed(Sdpa):
    """SDPA with rotary time, and with the window as a mask that the heads share. It needs both masks."""

    def __init__(self, ours):
        super().__init__(ours)
        if self.kind != "spatial":
            self.window, size = ours.window, ours.dim // ours.num_heads
            periods = ours.rotary.min_period, ours.rotary.max_period
            self.table = frequencies(size, *periods, ours.out_proj.weight.device)

    def inside(self, times, key_times):
        gaps = key_times[..., None, :] - times[:, None]
        return (gaps >= -self.window.past - 1e-9) & (gaps <= self.window.future + 1e-9)

    def windowed(self, query, key, inside, keep):
        """From ``(batch or 1, frames, keys)`` and ``(batch, keys)`` to the mask that the kernel takes."""
        added = inside.to(query.dtype).log() + keep[:, None].to(query.dtype).log()
        repeats = query.shape[2] // inside.shape[1]
        return (added if repeats == 1 else added.repeat_interleave(repeats, 1))[:, None]

    def forward(self, x, context, mask, context_mask, times, context_times):
        if self.kind == "spatial":
            return super().forward(x, mask=mask)
        batch, time, agents, _ = x.shape
        now = turns(times, self.table)
        if self.kind == "temporal":
            # Agents go into the batch, so that the mask is not repeated for each head.
            projected = self.qkv_proj(x.transpose(1, 2).contiguous())
            query, key, value = (
                projected.view(batch * agents, time, self.heads, 3, -1).transpose(1, 2).unbind(3)
            )
            added = self.windowed(query, key, self.inside(times, times)[None], mask.mT.flatten(0, 1))
            mixed = self.kernel(rotated(query, now), rotated(key, now), value, added)
            return self.out_proj(mixed.transpose(1, 2).reshape(batch, agents, time, -1)).transpose(1, 2)
        query, key, value, keep = self.project(x, context, None, context_mask)
        inside = self.inside(times, context_times)
        query = rotated(query, now.repeat_interleave(agents, 0))
        key = rotated(key, turns(context_times[:, None], self.table))
        reads = (inside & keep).any(2, keepdim=True)
        mixed = self.kernel(query, key, value, self.windowed(query, key, inside | ~reads, context_mask))
        return self.out_proj(mixed.transpose(1, 2).reshape(x.shape)) * reads[..., None]


class Flex(Sdpa):
    """FlexAttention, which must be compiled and has no dropout."""

    def native_mask(self, query, key, keep):
        from torch.nn.attention.flex_attention import create_block_mask

        keep, heads = readable(keep), keep.shape[1]
        sizes = (len(keep), heads, query.shape[2], key.shape[2])
        return create_block_mask(lambda b, h, q, k: keep[b, h % heads, k], *sizes, device=keep.device)

    def kernel(self, query, key, value, mask):
        from torch.nn.attention.flex_attention import flex_attention

        return flex_attention(query, key, value, block_mask=mask)


class Xformers(Sdpa):
    def native_mask(self, query, key, keep):
        keys = key.shape[2]
        aligned = F.pad(readable(keep), (0, -keys % 8)).to(query.dtype).log().contiguous()
        return aligned[:, :, None, :keys].expand(*query.shape[:3], keys)

    def kernel(self, query, key, value, mask):
        from xformers.ops import memory_efficient_attention

        inputs = [each.transpose(1, 2) for each in (query, key, value)]
        return memory_efficient_attention(*inputs, mask, self.dropout * self.training).transpose(1, 2)


class TimedFlex(Timed, Flex):
    def windowed(self, query, key, inside, keep):
        from torch.nn.attention.flex_attention import create_block_mask

        inside, repeats = inside.expand(len(keep), -1, -1), query.shape[2] // inside.shape[1]
        sizes = (len(keep), None, query.shape[2], key.shape[2])
        return create_block_mask(
            lambda b, h, q, k: inside[b, q // repeats, k] & keep[b, k], *sizes, device=keep.device
        )


class TimedXformers(Timed, Xformers):
    def windowed(self, query, key, inside, keep):
        keys = key.shape[2]
        inside, keep = (F.pad(each, (0, -keys % 8)) for each in (inside, keep))
        return super().windowed(query, key, inside, keep)[..., :keys].expand(*query.shape[:3], keys)


class Block(nn.Module):
    def __init__(self, ours, attention):
        super().__init__()
        names = [name for name in SEQUENCES if getattr(ours, name) is not None]
        self.norms = nn.ModuleList(copy.deepcopy(getattr(ours, f"{name}_norm")) for name in names)
        self.layers = nn.ModuleList(attention(getattr(ours, name)) for name in names)
        widen, _, narrow = ours.feed_forward
        self.feed_forward = copy.deepcopy(nn.Sequential(ours.feed_forward_norm, widen, nn.GELU(), narrow))
        self.dropout = nn.Dropout(ours.dropout) if ours.dropout else nn.Identity()

    def forward(self, x, **inputs):
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + self.dropout(layer(norm(x), **inputs))
        return x + self.dropout(self.feed_forward(x))


class Peer(nn.Module):
    """A layer, block or stack of ours, rebuilt on one of the attention classes above.

    It zeroes absent outputs, but trusts the padding to be finite, which saves it a pass that we make.
    """

    def __init__(self, ours, attention):
        super().__init__()
        stack = isinstance(ours, af.AxialTransformer)
        parts = ours.blocks if stack else [ours]
        self.parts = nn.ModuleList(
            attention(part) if type(part) in KINDS else Block(part, attention) for part in parts
        )
        self.norm = copy.deepcopy(ours.norm) if stack else nn.Identity()
        self.to(next(ours.parameters())).train(ours.training)

    def forward(self, x, context=None, mask=None, context_mask=None, **clocks):
        for part in self.parts:
            x = part(x, context=context, mask=mask, context_mask=context_mask, **clocks)
        x = self.norm(x)
        return x if mask is None else x * mask[..., None]
