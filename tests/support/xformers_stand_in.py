"""Lets xformers run without a GPU: its real validation and autograd around plain maths.

This tests how we call xformers. It does not test its kernels.
"""

import functools
import types
from contextlib import contextmanager
from typing import ClassVar
from unittest.mock import patch

import pytest
import torch

from axialformer.backends import xformers as adapter


@torch.autocast("cpu", enabled=False)
def _maths(query, key, value, bias, keep):
    logits = torch.einsum("bqhd,bkhd->bhqk", query.float(), key.float()) * query.shape[-1] ** -0.5
    if not (bias is None or isinstance(bias, torch.Tensor)):
        bias = bias.materialize(logits.shape, device=logits.device)
    weights = (logits if bias is None else logits + bias).softmax(-1) * keep  # NaN on an empty row
    return torch.einsum("bhqk,bkhd->bqhd", weights, value.float()).to(query.dtype), logits.logsumexp(-1)


@functools.cache
def _operators():
    ops = pytest.importorskip("xformers.ops")
    from xformers.ops.fmha import common, cutlass

    class OnCpu:
        SUPPORTED_DEVICES: ClassVar = {"cpu"}

        @classmethod
        def not_supported_reasons(cls, inputs):
            return [reason for reason in super().not_supported_reasons(inputs) if "A100" not in reason]

    class Forward(OnCpu, cutlass.FwOp):
        NAME = "plain-forward"

        @classmethod
        def apply(cls, inp, needs_gradient):
            batch, queries, heads, _ = inp.query.shape
            keep = torch.nn.functional.dropout(
                torch.ones(batch, heads, queries, inp.key.shape[1], device=inp.query.device), inp.p
            )
            out, lse = _maths(inp.query, inp.key, inp.value, inp.attn_bias, keep)
            return out, common.Context(out=out, lse=lse, rng_state=keep) if needs_gradient else None

    class Backward(OnCpu, cutlass.BwOp):
        NAME = "plain-backward"

        @classmethod
        def apply(cls, ctx, inp, grad):
            bias = inp.attn_bias
            learned = isinstance(bias, torch.Tensor) and bias.requires_grad
            with torch.enable_grad():
                leaves = [
                    each.detach().requires_grad_()
                    for each in (inp.query, inp.key, inp.value, bias)[: 3 + learned]
                ]
                out, _ = _maths(*leaves[:3], leaves[3] if learned else bias, ctx.rng_state)
            return common.Gradients(*torch.autograd.grad(out, leaves, grad))

    attend = functools.partial(ops.memory_efficient_attention, op=(Forward, Backward))
    return types.SimpleNamespace(
        memory_efficient_attention=attend, LowerTriangularMask=ops.LowerTriangularMask
    )


@contextmanager
def xformers_anywhere():
    operators = _operators()
    if torch.cuda.is_available():
        yield
        return
    with patch.multiple(adapter, _operators=lambda: operators, runs_on=lambda device: True):
        yield
