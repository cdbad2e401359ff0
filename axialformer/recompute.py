"""``checkpoint=True``: run a block again in backward, on its modules as they were in forward."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from axialformer.plain import is_hooked
from axialformer.plan.call import Plan

_NEVER_DRAW = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.ReLU, nn.Sequential)


def recomputed(block: nn.Module, function: Callable[[Tensor], Tensor], tokens: Tensor, plan: Plan) -> Tensor:
    # As arguments, the inputs are saved, so backward raises an error if one has been overwritten.
    arguments = (
        lambda tokens, *_: function(tokens),
        tokens,
        *[each for each in plan.inputs.tensors() if torch.compiler.is_compiling() or not each.is_inference()],
    )
    if torch.compiler.is_compiling():  # the graph holds its weights
        return checkpoint(*arguments, use_reentrant=False)
    modules = list(block.modules())
    hooked = any(map(is_hooked, modules))
    # Rewinding torch's generator would disturb other threads, and on a CPU our dropout has no need of it.
    ours = all(
        type(each) in _NEVER_DRAW or type(each).__module__.startswith("axialformer.") for each in modules
    )
    seeded = tokens.is_cpu and all(vars(each).get("backend") != "xformers" for each in modules)
    draws = hooked or not ours or (plan.seed is not None and not seeded)
    rewind = _Rewind(modules, weights=not hooked)  # a hook may be what provides the weights
    return checkpoint(
        *arguments, use_reentrant=False, preserve_rng_state=draws, context_fn=lambda: (nullcontext(), rewind)
    )


class _Rewind:
    """Undoes, for a while, the end of a ``functional_call``, an ``eval()`` or a ``requires_grad_``."""

    def __init__(self, modules: list[nn.Module], weights: bool) -> None:
        held = [
            (module._parameters, name, weight)
            for module in modules
            for name, weight in module._parameters.items()
            if weights and weight is not None and not weight.is_inference()
        ]
        self._weights = [(weight, weight._version, weight.requires_grad) for *_, weight in held]
        self._then: list[tuple[Any, str, object]] = [
            *held,
            *((vars(each), "training", each.training) for each in modules),
        ]
        self._now: list[tuple[list[tuple[Any, str, object]], list[Tensor]]] = []

    def __enter__(self) -> None:
        if any(weight._version != version for weight, version, _ in self._weights):
            raise RuntimeError("a weight that backward needs has been changed in place since forward")
        flipped: list[Tensor] = list(
            {weight for weight, _, learned in self._weights if weight.requires_grad != learned}
        )
        self._now.append(([(table, name, table[name]) for table, name, _ in self._then], flipped))
        self._set(self._then, flipped)

    def __exit__(self, *_: object) -> None:
        self._set(*self._now.pop())

    @staticmethod
    def _set(entries: list[tuple[Any, str, object]], flipped: list[Tensor]) -> None:
        for table, name, value in entries:
            table[name] = value
        for weight in flipped:
            weight.requires_grad_(not weight.requires_grad)
