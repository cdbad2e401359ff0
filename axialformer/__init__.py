"""Attention layers for agents over time: ``(batch, time, agents, dim)`` tensors."""

from axialformer.attention import CrossAttention, SpatialAttention, TemporalAttention
from axialformer.blocks import AxialBlock, AxialTransformer
from axialformer.encodings import RotaryTime, TimestampEncoding
from axialformer.state import StreamState
from axialformer.windows import CAUSAL, Window

__all__ = [
    "CAUSAL",
    "AxialBlock",
    "AxialTransformer",
    "CrossAttention",
    "RotaryTime",
    "SpatialAttention",
    "StreamState",
    "TemporalAttention",
    "TimestampEncoding",
    "Window",
]
