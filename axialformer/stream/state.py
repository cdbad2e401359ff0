"""The state of a stream, which belongs to the caller."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from axialformer.plan.clocks import extremes
from axialformer.plan.patterns import GAP
from axialformer.stream.cache import Held
from axialformer.stream.ledger import Ledger

Index = int | Sequence[int] | Tensor


@dataclass(frozen=True, repr=False, eq=False)
class StreamState:
    """What ``step`` remembers. Get the first from ``step(x, None)`` or from ``empty_state``.

    A state never changes: each method, like ``step``, returns a new one and leaves the old one usable.
    """

    _memories: tuple[Any, ...]  # for each part: a Held, or the state that its own step returned
    _latest: Tensor  # (batch, length): the time of each clip's first frame, and of its last few
    _frames: Tensor | None  # (batch, 1): frames so far, if they may stand in for times
    _started: Tensor  # (batch, agents): the slot has had a token
    _model: tuple[object, ...]  # sizes and windows of the layers that made it
    _broken: Tensor | None = None  # (batch,), if the size is fixed: the clip gives NaN until it is reset
    _kinds: Tensor | None = None  # (batch,), if the size is fixed: which kind of clock it has had, or 0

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
            self._changed(
                lambda state: state.reset(clip=clip, agent=agent),
                lambda ledger: ledger.forgetting(clips, slots),
            ),
            _latest=self._latest.masked_fill(clips[:, None], extremes(self._latest.dtype)[0]),
            _frames=None if self._frames is None else self._frames.masked_fill(clips[:, None], 0),
            _started=self._started & ~slots,
            _broken=None if self._broken is None else self._broken & ~clips,
            _kinds=None if self._kinds is None else self._kinds.masked_fill(clips, 0),
        )

    def select(self, clips: Index) -> "StreamState":
        """Reorder, drop or repeat clips, as for samples and beams. Repeats share their past, uncopied.

        Args:
            clips: For each new clip, the index of the one that it continues. Or a mask of those to keep.
        """
        index = self._indices("clips", clips, len(self._latest))

        def pick(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, index)

        fixed = self._broken is not None
        state = self._changed(
            lambda state: state.select(clips), lambda ledger: ledger.mapped(pick)._replace(shared=not fixed)
        )
        return replace(
            state._mapped(pick), _memories=tuple(map(_compact, state._memories)) if fixed else state._memories
        )

    def to(self, device: torch.device | str) -> "StreamState":
        """Return the state on another device."""

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device)

        state = self._changed(
            lambda state: state.to(device),
            lambda ledger: ledger.mapped(move),
            lambda held: Held(held.ledger, move(held.items)),
        )
        return state._mapped(move)

    def detach(self) -> "StreamState":
        """Return the state cut off from the autograd graph, to truncate backpropagation through time."""
        memories = [
            each.detach()
            if isinstance(each, StreamState)
            else Held(each.ledger, each.items.detach(), *each[2:])
            for each in self._memories
        ]
        return StreamState(
            tuple(memories), self._latest, self._frames, self._started, self._model, self._broken, self._kinds
        )

    def tensors(self) -> list[Tensor]:
        """Return the tensors of a state of fixed size, in the order that an exported graph has them."""
        if self._broken is None or self._frames is None or self._kinds is None:
            raise ValueError("only a state of fixed size has a list of tensors: start from empty_state")
        parts = [(held.items, *held.ledger[:5], held.ledger.owed) for held in self._memories]
        remembered = [tensor for part in parts for tensor in part if tensor is not None]
        return [self._latest, self._frames, self._started, self._broken, self._kinds, *remembered]

    @property
    def nbytes(self) -> int:
        """The size of the remembered keys and values, with the room kept for more."""
        return sum(
            each.nbytes if isinstance(each, StreamState) else each.items.untyped_storage().nbytes()
            for each in self._memories
        )

    def __repr__(self) -> str:
        return (
            f"StreamState(batch={len(self._latest)}, agents={self._started.shape[1]}, nbytes={self.nbytes})"
        )

    def _changed(
        self,
        nested: Callable[["StreamState"], "StreamState"],
        change: Callable[[Ledger], Ledger],
        then: Callable[[Held], Held] = lambda held: held,
    ) -> "StreamState":
        """Change each part's own state, or its ledger. Layers that shared a ledger go on sharing it."""
        distinct = {id(each.ledger): each.ledger for each in self._memories if isinstance(each, Held)}
        changed = {key: change(ledger) for key, ledger in distinct.items()}
        memories = [
            then(each._replace(ledger=changed[id(each.ledger)])) if isinstance(each, Held) else nested(each)
            for each in self._memories
        ]
        return replace(self, _memories=tuple(memories))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "StreamState":
        tensors: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **tensors)

    def _indices(self, name: str, index: Index, size: int) -> Tensor:
        wanted = torch.as_tensor(index, device="cpu")
        try:
            chosen = torch.arange(size)[wanted.flatten()] if wanted.numel() else torch.arange(0)
        except (IndexError, RuntimeError) as error:
            raise IndexError(
                f"{name} must choose among {size} {name.removesuffix('s')}s, got {index!r}"
            ) from error
        return chosen.to(self._latest.device)

    def _chosen(self, name: str, index: Index | None, size: int) -> Tensor:
        chosen = torch.full((size,), index is None, device=self._latest.device)
        return chosen if index is None else chosen.index_fill(0, self._indices(name, index, size), True)


def _compact(held: Held) -> Held:
    """Give every entry a row of its own, as a state of fixed size has."""
    rows = held.ledger.rows
    own = torch.arange(rows.numel(), device=rows.device).view(rows.shape).where(rows != GAP, GAP)
    return Held(held.ledger._replace(rows=own, size=rows.numel()), held.items[rows.flatten().clamp(min=0)])
