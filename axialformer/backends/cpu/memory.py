"""Tensors as the addresses and strides that kernels take."""

import torch
from torch import Tensor

from axialformer.plan.patterns import broadcast_strides

_MOST_COPIED = 2**26  # floats in the threads' copies of the gradients that they share


def address(tensor: Tensor) -> int:
    return tensor.data_ptr() >> 2  # a new tensor with no elements has 0


def lines(size: int) -> int:
    """Round up to whole cache lines, and to whole panels of weights."""
    return -(-size // 64) * 64


def copies(team: int, size: int) -> int:
    """How many threads may have ``size`` floats of their own."""
    return min(team, max(2, _MOST_COPIED // max(size, 1)))


class Holder(list[Tensor]):
    """Gives addresses of tensors in float32, and keeps them alive."""

    def hold(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        if tensor.dtype is not torch.float32 or not tensor.is_contiguous():
            tensor = tensor.float().contiguous()
        self.append(tensor)
        return tensor.data_ptr() >> 2

    def heads(self, tensor: Tensor) -> tuple[int, ...]:
        """The fields of a ``Strided``, for ``(rows, heads, head_dim)``."""
        if tensor.dtype is not torch.float32 or tensor.stride(2) != 1:
            tensor = tensor.float().contiguous()
        self.append(tensor)
        row, head, _ = tensor.stride()
        return tensor.data_ptr() >> 2, 0, 0, head, row

    def bias(self, bias: Tensor) -> tuple[int, ...]:
        """A large finite bias stays finite: only ``-inf`` forbids a pair."""
        if bias.dtype == torch.float64:
            largest = torch.finfo(torch.float32).max
            bias = bias.where(bias.isinf(), bias.clamp(-largest, largest))
        self.append(bias.float())
        return address(self[-1]), *broadcast_strides(self[-1])
