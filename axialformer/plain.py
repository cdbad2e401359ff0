"""Whether anybody has hooked or replaced a module, and so must see it called as usual."""

from torch import nn
from torch.nn.modules import module as _registry


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's ``forward``. torch has no public way to ask."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or _registry._global_forward_hooks
        or _registry._global_forward_pre_hooks
        or _registry._global_backward_hooks
        or _registry._global_backward_pre_hooks
    )


def is_plain(module: object, kind: type[nn.Module]) -> bool:
    """Whether it is exactly of this class, and unhooked."""
    return type(module) is kind and not is_hooked(module)
