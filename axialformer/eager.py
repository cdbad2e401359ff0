"""Whether a call runs eagerly on a CPU, where Python may look at values and loop over pieces."""

import torch
from torch import Tensor, nn


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether branching on this tensor costs no wait, and no tracer or ``torch.func`` watches."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and type(tensor) in (Tensor, nn.Parameter)
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )
