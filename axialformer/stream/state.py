"""The state of a stream, which belongs to the caller."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from axialformer.plan.clocks import extremes
from axialformer.stream.cache import Held
from axialformer.stream.ledger import Ledger

Index = int | Sequence[int] | Tensor


@dataclass(frozen=True, repr=False, eq=False)
class StreamState:
    """What ``step`` remembers. Get the first from ``step(x, None)``.

    A state never changes: each method, like ``step``, returns a new one and leaves the old one usable.
    """

    _memories: tuple[Held, ...]
    _latest: Tensor  # (batch, length): the times of each clip's last few frames
    _frames: Tensor | None  # (batch, 1): frames so far, if they stand in for times
    _started: Tensor  # (batch, agents): the slot has had a token
    _model: tuple[object, ...]  # sizes and windows of the layers that made it

    def reset(self, *, clip: Index | None = None, agent: Index | None = None) -> "StreamState":
        """Forget the past of some clips or agent slots.

        ``reset(clip=1)`` restarts a clip, with its clock and its context. ``reset(clip=1, agent=4)`` frees
        one slot for a new agent, which still reads the shared context, but none that was given per agent.

        Args:
            clip: An index, a list of them or a boolean mask. By default, every clip.
            agent: The same for the agent slots of each chosen clip, or a ``(batch, agents)`` boolean mask.
                By default, the clips as a whole.
        """
        clips = self._chosen("clip", clip, len(self._latest))
        if isinstance(agent, Tensor) and agent.dtype == torch.bool and agent.shape == self._started.shape:
            slots = clips[:, None] & agent.to(clips.device)
        else:
            slots = clips[:, None] & self._chosen("agent", agent, self._started.shape[1])
        if agent is not None:
            clips = torch.zeros_like(clips)
        return replace(
            self,
            _memories=self._with_ledgers(lambda ledger: ledger.forgetting(clips, slots)),
            _latest=self._latest.masked_fill(clips[:, None], extremes(self._latest.dtype)[0]),
            _frames=None if self._frames is None else self._frames.masked_fill(clips[:, None], 0),
            _started=self._started & ~slots,
        )

    def to(self, device: torch.device | str) -> "StreamState":
        """Return the state on another device."""
        memories = self._with_ledgers(lambda ledger: ledger.to(device))
        return replace(
            self,
            _memories=tuple(Held.of(held.ledger, held.pairs.to(device)) for held in memories),
            _latest=self._latest.to(device),
            _frames=None if self._frames is None else self._frames.to(device),
            _started=self._started.to(device),
        )

    def detach(self) -> "StreamState":
        """Return the state cut off from the autograd graph, to truncate backpropagation through time."""
        return replace(
            self, _memories=tuple(held._replace(pairs=held.pairs.detach()) for held in self._memories)
        )

    @property
    def nbytes(self) -> int:
        """The size of the remembered keys and values, with the room kept for more."""
        return sum(held.store.buffer.untyped_storage().nbytes() for held in self._memories)

    def __repr__(self) -> str:
        return (
            f"StreamState(batch={len(self._latest)}, agents={self._started.shape[1]}, nbytes={self.nbytes})"
        )

    def _with_ledgers(self, change: Callable[[Ledger], Ledger]) -> tuple[Held, ...]:
        """Layers that shared a ledger go on sharing it."""
        distinct = {id(held.ledger): held.ledger for held in self._memories}
        changed = {key: change(ledger) for key, ledger in distinct.items()}
        return tuple(held._replace(ledger=changed[id(held.ledger)]) for held in self._memories)

    def _chosen(self, name: str, index: Index | None, size: int) -> Tensor:
        chosen = torch.full((size,), index is None, device=self._latest.device)
        if index is not None:
            wanted = torch.as_tensor(index, device="cpu")
            try:
                if wanted.numel():
                    chosen.copy_(
                        torch.zeros(size, dtype=torch.bool).index_put_((wanted,), torch.tensor(True))
                    )
            except (IndexError, RuntimeError) as error:
                raise IndexError(f"{name} must choose among {size} {name}s, got {index!r}") from error
        return chosen
