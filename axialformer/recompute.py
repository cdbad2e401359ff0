"""Run a function again in backward, on its modules as they were in forward."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Recomputer:
    """Activation checkpointing that survives ``functional_call``, and ``eval()`` before backward."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        modules = [module for part in parts for module in part.modules()]
        weights = [
            (module._parameters, name, weight)
            for module in modules
            for name, weight in module._parameters.items()
            if weight is not None
        ]
        self._versions = [(weight, weight._version) for *_, weight in weights if not weight.is_inference()]
        self._then: list[tuple[Any, str, object]] = [*weights]
        self._then += [(vars(module), "training", module.training) for module in modules]
        self._now: list[list[tuple[Any, str, object]]] = []

    def __call__(self, function: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        return checkpoint(function, tokens, use_reentrant=False, context_fn=lambda: (nullcontext(), self))

    def __enter__(self) -> None:
        if any(weight._version != version for weight, version in self._versions):
            raise RuntimeError("a weight that backward needs has been changed in place since forward")
        changed = [(table, name, then) for table, name, then in self._then if table[name] is not then]
        self._now.append([(table, name, table[name]) for table, name, _ in changed])
        for table, name, then in changed:
            table[name] = then

    def __exit__(self, *_: object) -> None:
        for table, name, now in self._now.pop():
            table[name] = now
