"""Stored models name their feed-forward's activation here."""

from torch.nn import GELU

__all__ = ["GELU"]
