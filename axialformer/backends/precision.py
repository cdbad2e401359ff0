"""Run a kernel in float32 on half-precision inputs."""

import torch
from torch import Tensor

from axialformer.backends.tiling import Kernel
from axialformer.pattern import Pattern


def in_float32(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float
) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        return kernel(query.float(), key.float(), value.float(), pattern, dropout).to(query.dtype)
