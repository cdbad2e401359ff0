"""How a call is being run, which decides whether shapes and branches may follow the data."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_ORDINARY = (Tensor, nn.Parameter)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is no subclass, such as a quantised, distributed or fake tensor."""
    return type(tensor) in _ORDINARY


def is_exporting() -> bool:
    """Whether a graph is being recorded for another runtime, which has only torch's own operators."""
    # torch 2.11's is_exporting also says yes under torch.compile.
    exports = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    return exports or torch.jit.is_tracing()


def is_blind(tensor: Tensor) -> bool:
    """Whether values can neither set a shape nor raise an error: in export, torch.func or a CUDA graph."""
    if is_exporting() or torch._C._are_functorch_transforms_active():
        return True
    return tensor.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def is_watched() -> bool:
    """Whether a compiler or a dispatch mode must see every operator."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_eager(tensor: Tensor) -> bool:
    """Whether Python may read its values."""
    return not (torch.compiler.is_compiling() or tensor.is_meta or is_blind(tensor)) and is_ordinary(tensor)


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether Python may read its values, and need not wait for them."""
    return tensor.is_cpu and is_eager(tensor)


def opaque(
    name: str, function: Callable[..., Tensor], shaped: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """A compiled graph cannot branch on values, so it calls a check as one operator."""
    tags = (torch.Tag.cudagraph_unsafe,)
    operator = torch.library.custom_op(f"axialformer::{name}", function, mutates_args=(), tags=tags)
    operator.register_fake(shaped)
    return operator


def constant(number: float) -> float:
    """Dynamo loses track of a symbolic float that two checkpointed blocks give to an operator."""
    if not torch.compiler.is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)
