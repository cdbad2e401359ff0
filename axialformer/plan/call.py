"""One call's plan: its checked inputs, its rows, and whatever its layers work out once and share."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from axialformer.backends import cpu
from axialformer.dropout import Dropout, new_seed
from axialformer.plan.host import fetched
from axialformer.plan.inputs import Inputs
from axialformer.plan.modes import is_blind, is_eager, is_ordinary
from axialformer.plan.rows import Packing

if TYPE_CHECKING:
    from axialformer.stream.cache import Cache

T = TypeVar("T")

_SEED_STRIDE = 1_000_003


class Clock(NamedTuple):
    times: Tensor  # (batch or 1, length)
    real: Tensor | None  # (batch, length): the frames that hold a token, or the items that anybody may read


class Plan:
    """Nothing in a plan changes once it has been worked out.

    Args:
        x: The grid of tokens.
        inputs: The other arguments, already checked.
        parts: Our blocks and layers that will run, which say whether to pack, fuse and draw a seed.
        cache: What a stream remembers, in a step.
        dense: Spell windows out, and keep the context in the caller's order.
    """

    def __init__(
        self,
        x: Tensor,
        inputs: Inputs,
        parts: Sequence[nn.Module],
        cache: "Cache | None",
        dense: bool = False,
    ) -> None:
        backends = {vars(part).get("backend") for part in parts} - {None}
        fixed = cache is not None and cache.fixed
        blind = is_blind(x) or (fixed and torch.compiler.is_compiling())
        valueless = x.is_meta or not (torch.compiler.is_compiling() or is_ordinary(x))
        self.x, self.inputs, self.cache = x, inputs, cache
        self.dense, self.blind = dense or fixed, blind
        self.on_host = not x.is_cpu and cache is None and not dense and is_eager(x)  # where clocks are read
        self.packing = Packing.of(x, inputs.mask, blind or valueless or "reference" in backends)
        whole = self.packing.is_complete()
        self.fuses = whole and bool(backends) and backends <= {"auto", "cpu"} and not cpu.refusals(x)
        # What a kernel may take for the weights that it stands in for: under autocast, any.
        self.weight_dtype = None if self.fuses and torch.is_autocast_enabled("cpu") else x.dtype
        self.seed = new_seed(x.device) if any(part.training and part.dropout for part in parts) else None
        self._shared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[..., T], *arguments: object) -> T:
        """Call ``compute(*arguments)`` for the first layer that asks, and hand the result to the rest."""
        if key not in self._shared:
            self._shared[key] = compute(*arguments)
        return self._shared[key]

    def dropout(self, module: Any, place: int) -> Dropout | None:
        """A block's or layer's dropout, with draws of its own at each ``place`` in the model."""
        if self.seed is None or not (module.training and module.dropout):
            return None
        return Dropout(module.dropout, self.seed + place * _SEED_STRIDE)

    def narrowed(self, tokens: Tensor) -> Tensor:
        """Half-precision tokens stay in float32 between kernels. Anybody else gets them as they came."""
        widened = self.fuses and self.x.itemsize < 4 and tokens.dtype is torch.float32
        return tokens.to(self.x.dtype) if widened else tokens

    def counts_frames(self) -> bool:
        """Whether the caller gave no times. In a step, the inputs then hold frames since the start."""
        return self.inputs.times is None if self.cache is None else self.cache.counts_frames

    def frames_exist(self) -> Tensor | None:
        mask = self.packing.mask
        return None if mask is None else self.once("frames exist", torch.any, mask, 2)

    def frame_times(self) -> Tensor:
        times = self.inputs.times
        return torch.arange(self.x.shape[1], device=self.x.device)[None] if times is None else times

    def context_used(self) -> Tensor | None:
        mask = self.inputs.context_mask
        return mask if mask is None or mask.dim() == 2 else self.once("context used", torch.any, mask, 2)

    def clock(self, name: str) -> Clock:
        """``times`` or ``context_times``, to check and search. An eager call on a GPU waits once for both."""
        if self.on_host:
            return self.once("clocks", self._fetch_clocks)[name]
        if name == "times":
            return Clock(self.frame_times(), self.frames_exist())
        assert self.inputs.context_times is not None
        return Clock(self.inputs.context_times, self.context_used())

    def _fetch_clocks(self) -> dict[str, Clock]:
        times, exist, events, used = self.inputs.times, None, self.inputs.context_times, None
        if times is not None or events is not None:
            times, exist, events, used = fetched(times, self.frames_exist(), events, self.context_used())
        frames = Clock(torch.arange(self.x.shape[1], device="cpu")[None] if times is None else times, exist)
        return (
            {"times": frames} if events is None else {"times": frames, "context_times": Clock(events, used)}
        )
