"""Attention layers for agents over time: ``(batch, time, agents, dim)`` tensors."""

from axialformer.blocks import AxialBlock, AxialStack, AxialTransformer
from axialformer.cross_attention import CrossAttention
from axialformer.encodings import RotaryTime, TimestampEncoding
from axialformer.pairs import Pairs
from axialformer.self_attention import SpatialAttention, TemporalAttention
from axialformer.stream.state import StreamState
from axialformer.tables import Grid, collate, to_grid
from axialformer.windows import CAUSAL, Window

__all__ = [
    "CAUSAL",
    "AxialBlock",
    "AxialStack",
    "AxialTransformer",
    "CrossAttention",
    "Grid",
    "Pairs",
    "RotaryTime",
    "SpatialAttention",
    "StreamState",
    "TemporalAttention",
    "TimestampEncoding",
    "Window",
    "collate",
    "to_grid",
]
