"""One call's checked arguments, and what its layers can share."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from axialformer.checks import Shape, check_boolean, check_clock, check_floating, check_shape
from axialformer.eager import is_eager_cpu
from axialformer.layout import Axis, Layout, Partition
from axialformer.packing import PackedLayout, can_pack, worth_packing
from axialformer.plain import is_plain

T = TypeVar("T")


class Scene:
    """Everything about a call but the tokens themselves.

    Masks are expanded to their full shapes. Clocks are 2-D, with a batch axis that may have size 1.
    """

    def __init__(
        self,
        x: Tensor,
        dim: int,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        times: Tensor | None = None,
        context_mask: Tensor | None = None,
        context_times: Tensor | None = None,
        pair_bias: Tensor | None = None,
    ) -> None:
        check_floating("x", x)
        self.device, self.dtype = x.device, x.dtype
        check_shape("x", x, x.device, {"batch": None, "time": None, "agents": None, "dim": dim})
        batch, time, agents, _ = x.shape
        self.shape = (batch, time, agents)
        self.eager = is_eager_cpu(x)
        grid: Shape = {"batch": batch, "time": time, "agents": agents}
        self.mask = self._mask("mask", mask, grid)
        self.key_mask = self._mask("key_mask", key_mask, grid)
        self.times = self._clock("times", times, "time", time)
        self.context = context
        self.context_mask = self.context_times = None
        if context is not None:
            self.check_context(None)
            shared: Shape = {"batch": batch, "length": context.shape[1]}
            self.context_mask = self._mask("context_mask", context_mask, shared, {**shared, "agents": agents})
            self.context_times = self._clock("context_times", context_times, "length", context.shape[1])
        elif context_mask is not None or context_times is not None:
            raise ValueError("context_mask and context_times describe a context, but context is None")
        self.pair_bias = pair_bias
        self.layout = Layout(self.shape, self.mask)
        self._shared: dict[Hashable, Any] = {}

    def _mask(self, name: str, mask: Tensor | None, *shapes: Shape) -> Tensor | None:
        if mask is None:
            return None
        check_boolean(name, mask)
        check_shape(name, mask, self.device, *shapes)
        return mask.expand([-1 if size is None else size for size in shapes[-1].values()][: mask.dim()])

    def _clock(self, name: str, times: Tensor | None, axis: str, length: int) -> Tensor | None:
        if times is None:
            return None
        check_clock(name, times)
        check_shape(name, times, self.device, {"batch": self.shape[0], axis: length}, {axis: length})
        if times.shape[-1] != length:  # one time for every frame would defeat a causal window
            raise ValueError(f"{name} must have {axis}={length} on its last axis, got {tuple(times.shape)}")
        times = times if times.is_floating_point() else times.long()
        return times if times.dim() == 2 else times[None]

    def check_context(self, context_dim: int | None) -> Tensor:
        if self.context is None:
            raise ValueError(
                "context is needed for cross-attention, got None. If there is nothing to read, pass one of "
                f"length 0: shape ({self.shape[0]}, 0, {context_dim})"
            )
        check_floating("context", self.context)
        batch, _, agents = self.shape
        shared: Shape = {"batch": batch, "length": None, "context_dim": context_dim}
        per_agent: Shape = {"batch": batch, "length": None, "agents": agents, "context_dim": context_dim}
        check_shape("context", self.context, self.device, shared, per_agent)
        return self.context

    def check_pair_bias(self, heads: int) -> None:
        if self.pair_bias is not None:
            check_floating("pair_bias", self.pair_bias)
            batch, time, agents = self.shape
            pairs: Shape = {"batch": batch, "time": time, "heads": heads, "agents": agents, "others": agents}
            check_shape("pair_bias", self.pair_bias, self.device, pairs)

    def suit(self, x: Tensor, parts: Iterable[nn.Module], *, may_pack: bool = True) -> "Scene":
        """Check the inputs against the modules that will run, and choose the layout for them."""
        parts = list(parts)
        weight = next((weight for part in parts for weight in part.parameters()), None)
        if weight is None:
            return self
        for name, tensor in (("x", x), ("context", self.context)):
            if tensor is None or (tensor.dtype == weight.dtype and tensor.device == weight.device):
                continue
            if not all(map(is_plain, parts)):  # a hook or a wrapper may cast or move them
                break
            if tensor.device != weight.device:
                raise ValueError(f"{name} must be on {weight.device}, like the weights, got {tensor.device}")
            if not torch.is_autocast_enabled(self.device.type) or torch.float64 in (
                tensor.dtype,
                weight.dtype,
            ):
                raise TypeError(
                    f"{name} must have dtype {weight.dtype}, like the weights, got {tensor.dtype}"
                )
        tokens = self.shape[0] * self.shape[1] * self.shape[2]
        if may_pack and self.eager and worth_packing(tokens, x.shape[3], self.mask) and can_pack(parts):
            self.layout = PackedLayout(self.shape, x.shape[3], self.mask, parts)
            self.mask = self.layout.mask
        return self

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something for the first layer that asks, and hand it to the rest."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def partition(self, axis: Axis) -> Partition:
        return self.once(axis, lambda: self.layout.partition(axis))

    def frames_exist(self) -> Tensor | None:
        mask = self.mask
        return None if mask is None else self.once("exist", lambda: mask.any(2))

    def frame_times(self) -> Tensor:
        return torch.arange(self.shape[1], device=self.device)[None] if self.times is None else self.times

    def public_call(
        self, module: nn.Module, arguments: tuple[Tensor | None, ...], names: Iterable[str]
    ) -> Callable[[Tensor], Tensor]:
        """Call a hooked or foreign module as a user would: on the grid, with 0 at absent tokens."""
        keywords = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return lambda tokens: self.layout.enter(module(self.layout.leave(tokens), *arguments, **keywords))
