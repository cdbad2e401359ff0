"""Whether anybody has hooked or replaced a module, and so must see it called as usual."""

from torch import nn
from torch.nn.modules import module as _registry

# Stateless, and each treats every token alone.
_TOKENWISE = frozenset(
    (
        *(nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential, nn.ModuleList),
        *(nn.GELU, nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.Mish, nn.ELU, nn.Tanh, nn.Sigmoid),
    )
)


def is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith("axialformer.")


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


def is_plain(module: nn.Module) -> bool:
    """Whether nobody could tell if the module and its children ran on a few tokens at a time."""
    return all(
        (type(part) in _TOKENWISE or is_ours(part)) and not is_hooked(part) for part in module.modules()
    )
