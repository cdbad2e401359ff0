"""Bad input is refused with the argument's name, what came and what was wanted."""

import numpy as np
import pytest
import torch
from torch import nn

import axialformer as af
from tests.support.cases import ROTARY

TRUE = torch.ones((), dtype=torch.bool)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 5, 8)}, r"x must have shape \(batch, time, agents, dim=8\), got \(2, 5, 8\)"),
        ({"x": torch.ones(2, 5, 3, 1)}, r"x must have shape .*dim=8\), got \(2, 5, 3, 1\)"),
        ({"x": torch.ones(2, 5, 3, 8).long()}, "x must have a floating-point dtype, got torch.int64"),
        ({"x": torch.ones(2, 5, 3, 8).double()}, "x must have dtype torch.float32, .* got torch.float64"),
        ({"x": np.ones((2, 5, 3, 8))}, "x must be a torch.Tensor, got ndarray"),
        ({"mask": TRUE.expand(2, 5)}, r"mask must have shape \(batch=2, time=5, agents=3\), got \(2, 5\)"),
        ({"mask": TRUE.expand(2, 5, 3).to("meta")}, "mask must be on cpu, like x, got meta"),
        ({"key_mask": TRUE.expand(2, 3, 5)}, r"key_mask must have shape .* got \(2, 3, 5\)"),
        (
            {"key_mask": TRUE.expand(2, 5, 3).byte()},
            "key_mask must have dtype torch.bool, .* got torch.uint8",
        ),
        ({"times": torch.ones(5).half()}, "times must be float32, float64 or integer, got torch.float16"),
        ({"times": torch.ones(4)}, r"times must have shape \(batch=2, time=5\) or \(time=5\), got \(4,\)"),
        ({"times": torch.ones(2, 1)}, r"times must have time=5 on its last axis, got \(2, 1\)"),
        ({"context": TRUE.expand(2, 5, 3)}, "got torch.bool. Pass a mask as mask="),
        ({"context": None}, r"context is needed .* shape \(2, 0, 6\)"),
        ({"context": None, "context_mask": TRUE.expand(2, 4)}, "but context is None"),
        ({"context": torch.ones(2, 4, 7)}, r"context must have shape .*context_dim=6\), got \(2, 4, 7\)"),
        ({"context": torch.ones(2, 4, 2, 6)}, r"context must have shape .*agents=3.* got \(2, 4, 2, 6\)"),
        ({"context": torch.ones(2, 4, 6).double()}, "context must have dtype torch.float32"),
        ({"context_mask": TRUE.expand(2, 3)}, r"context_mask must have shape \(batch=2, length=4\) or"),
        ({"context_mask": torch.ones(2, 4)}, "context_mask must have dtype torch.bool"),
        ({"context_times": torch.ones(2, 4).bfloat16()}, "context_times must be float32, float64 or integer"),
        ({"pair_bias": torch.ones(2, 5, 3, 3)}, r"pair_bias must have shape .*heads=2.* got \(2, 5, 3, 3\)"),
        ({"pair_bias": TRUE.expand(1, 1, 1, 3, 3)}, "pair_bias must have a floating-point dtype"),
    ],
)
def test_bad_arguments(change, message):
    model = af.AxialTransformer(8, 2, 1, context_dim=6)
    with pytest.raises((TypeError, ValueError), match=message):
        model(**{"x": torch.ones(2, 5, 3, 8), "context": torch.ones(2, 4, 6), **change})


def test_arguments_that_nothing_would_read():
    x = torch.ones(1, 2, 3, 8)
    with pytest.raises(ValueError, match="nothing here cross-attends"):
        af.AxialTransformer(8, 2, 1)(x, torch.ones(1, 4, 8))
    with pytest.raises(ValueError, match="nothing here has spatial attention"):
        af.AxialBlock(8, temporal=af.TemporalAttention(8, 2))(x, pair_bias=torch.ones(1, 1, 1, 3, 3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: af.TemporalAttention(8, 3), "num_heads must divide dim=8, got 3"),
        (lambda: af.SpatialAttention(8, 0), "num_heads must be a positive integer, got 0"),
        (lambda: af.SpatialAttention(8, 2, dropout=1.5), "dropout must be at least 0 and below 1, got 1.5"),
        (lambda: af.SpatialAttention(8, 2, backend="flash"), "backend must be one of .*'sdpa'.* got 'flash'"),
        (lambda: af.TemporalAttention(8, 2, window=5), "window must be a Window or None, got 5"),
        (lambda: af.TemporalAttention(6, 2, rotary=ROTARY), "rotary needs an even head size"),
        (lambda: af.AxialTransformer(8, 2, 0), "depth must be a positive integer"),
        (lambda: af.AxialTransformer(8, 2, 1, context_window=af.CAUSAL), "context_window needs context_dim"),
        (lambda: af.AxialBlock(8, temporal=af.TemporalAttention(4, 2)), "temporal must have dim=8, .* got 4"),
        (lambda: af.AxialBlock(8, temporal=af.SpatialAttention(8, 2)), "belongs in spatial"),
        (lambda: af.Window(past=-1), "past must be 0 or more .* got -1"),
        (lambda: af.Window(future=float("nan")), "future .* got nan"),
        (lambda: af.TimestampEncoding(7), "dim must be even"),
        (lambda: af.TimestampEncoding(8)(torch.ones(2).half()), "times must be float32, float64 or integer"),
        (lambda: af.RotaryTime(min_period=2, max_period=1), "0 < min_period <= max_period"),
        (lambda: af.TemporalAttention.from_torch(nn.Linear(2, 2)), "nn.MultiheadAttention, got Linear"),
        (
            lambda: af.TemporalAttention.from_torch(nn.MultiheadAttention(8, 2, add_bias_kv=True)),
            "add_bias_kv",
        ),
        (lambda: af.TemporalAttention.from_torch(nn.MultiheadAttention(8, 2, kdim=4, vdim=4)), "kdim=8"),
        (lambda: af.CrossAttention.from_torch(nn.MultiheadAttention(8, 2, kdim=4)), "kdim == vdim"),
        (lambda: af.CrossAttention.from_torch(nn.MultiheadAttention(8, 2), bias=False), "bias must be True"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
