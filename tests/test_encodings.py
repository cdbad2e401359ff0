import math
from fractions import Fraction

import pytest
import torch

import axialformer as af
from tests.support.cases import assert_close


def vaswani(index, dim):
    angles = [index / 10_000 ** (2 * pair / dim) for pair in range(dim // 2)]
    return torch.tensor(
        [wave(angle) for angle in angles for wave in (math.sin, math.cos)], dtype=torch.float64
    )


def test_the_defaults_are_vaswani_by_milliseconds():
    encoded = af.TimestampEncoding(8).double()(torch.tensor([[0, 1.234]], dtype=torch.float64))
    assert_close(encoded, torch.stack((vaswani(0, 8), vaswani(1234, 8)))[None], 1e-11)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("clock", [torch.float32, torch.float64, torch.int64, torch.int32])
def test_a_cast_module_rounds_once(dtype, clock):
    encoded = af.TimestampEncoding(16).to(dtype)(torch.tensor(1857, dtype=clock))
    assert encoded.dtype == dtype
    assert torch.equal(encoded, vaswani(1_857_000, 16).to(dtype))


def test_unix_seconds_give_distinct_and_correct_encodings():
    times = 1.7e9 + torch.tensor([0, 0.04], dtype=torch.float64)
    encoded = af.TimestampEncoding(16)(times)
    assert_close(encoded, torch.stack([vaswani(1000 * time, 16) for time in times.tolist()]), 1e-3)
    assert (encoded[0] - encoded[1]).abs().max() > 0.5


@pytest.mark.parametrize("time", [1_700_000_000_123_456_789, -1_700_000_000_123_456_789, -1])
def test_unix_nanoseconds_keep_every_digit(time):
    angle = 2 * math.pi * float(Fraction(time) % Fraction(7.3)) / 7.3
    encoded = af.TimestampEncoding(2, min_period=7.3, max_period=7.3).double()(torch.tensor(time))
    assert_close(encoded, torch.tensor([math.sin(angle), math.cos(angle)], dtype=torch.float64), 1e-11)


def test_a_quarter_period_turns_a_pair_by_a_right_angle():
    rotated = af.RotaryTime(min_period=4, max_period=16)(torch.tensor([1.0, 0, 1, 0]), torch.tensor(1.0))
    assert_close(rotated, torch.tensor([0, 1, 0.5**0.5, 0.5**0.5]), 1e-6)


def test_encodings_store_nothing():
    assert not af.TimestampEncoding(4).state_dict()
    assert not af.RotaryTime(min_period=1, max_period=2).state_dict()


def test_gradients_reach_the_times():
    encoding = af.TimestampEncoding(4, min_period=1, max_period=9).double()
    assert torch.autograd.gradcheck(encoding, torch.rand(3, dtype=torch.float64, requires_grad=True))
