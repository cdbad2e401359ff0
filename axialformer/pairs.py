"""Lists of who reads whom, for attention whose cost follows the pairs listed."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from axialformer.plan.checks import check_boolean, check_clock, check_floating, check_shape, check_sizes
from axialformer.plan.clocks import Reach, frame_clock, spans
from axialformer.windows import Window

_AT_ONCE = 2**20  # candidates whose distances are held at one time


class Pairs(NamedTuple):
    """Token ``(batch, time, agent)`` reads ``other``: int64 columns of one length, in any order.

    ``other`` is an agent of that frame for spatial attention, a frame of that agent for temporal attention,
    and a context item for cross-attention. ``features`` is ``(count, pair_dim)``, or None.

    Example:
        >>> xy = torch.tensor([[[[0.0, 0], [3, 4], [90, 0]]]])
        >>> pairs = Pairs.near(xy, radius=5)
        >>> pairs.agent.tolist(), pairs.other.tolist()
        ([0, 0, 1, 1, 2], [0, 1, 0, 1, 2])
        >>> b, t, reader, read, _ = pairs
        >>> pairs.with_features(xy[b, t, read] - xy[b, t, reader]).features.shape
        torch.Size([5, 2])
    """

    batch: Tensor
    time: Tensor
    agent: Tensor
    other: Tensor
    features: Tensor | None = None

    def with_features(self, features: Tensor) -> "Pairs":
        """Return the same pairs, with a row of ``features`` for each."""
        check_floating("features", features)
        if features.dim() != 2 or features.shape[0] != self.batch.shape[0]:
            raise ValueError(
                f"features must have shape (count={len(self.batch)}, pair_dim), got {tuple(features.shape)}"
            )
        return self._replace(features=features)

    def to(self, device: torch.device | str) -> "Pairs":
        """Return the pairs on another device."""
        moved: list[Any] = [None if each is None else each.to(device) for each in self]
        return Pairs(*moved)

    @staticmethod
    def near(
        positions: Tensor,
        others: Tensor | None = None,
        *,
        radius: float = math.inf,
        k: int | None = None,
        mask: Tensor | None = None,
        others_mask: Tensor | None = None,
    ) -> "Pairs":
        """Pair each token with the agents of its frame, itself included, or with context items.

        Args:
            positions: ``(batch, time, agents, coordinates)``.
            others: ``(batch, length, coordinates)``: where the context items are.
            radius: The greatest distance, which is included.
            k: Keep only so many of the nearest. Of those equally far, the lower coordinates come first.
            mask: ``(batch, time, agents)``, bool. True: the token exists.
            others_mask: ``(batch, length)``, bool. True: the item exists.
        """
        if not isinstance(radius, Real) or not radius >= 0:
            raise ValueError(f"radius must be 0 or more (inf for no limit), got {radius!r}")
        if k is not None:
            check_sizes(k=k)
        axes = {"batch": None, "time": None, "agents": None, "coordinates": None}
        positions, mask = _points("positions", positions, "mask", mask, axes)
        batch, time, agents, coordinates = positions.shape
        if isinstance(others, Real):
            raise TypeError(
                f"others must be a torch.Tensor or None, got {others!r}. Pass a distance as radius="
            )
        if others is not None:
            wanted = {"batch": batch, "length": None, "coordinate_dim": coordinates}
            check_floating("others", others)
            check_shape("others", others, positions.device, wanted)
            others, others_mask = _points(
                "others", others.expand(batch, -1, -1), "others_mask", others_mask, wanted
            )
            found = _search(positions.flatten(1, 2), mask.flatten(1), others, others_mask, radius, k, False)
        elif others_mask is not None:
            raise ValueError("others_mask describes others, but others is None")
        else:
            frames, present = positions.flatten(0, 1), mask.flatten(0, 1)
            found = _search(frames, present, frames, present, radius, k, True)
        tokens, other = found
        return Pairs(
            tokens // max(1, time * agents),
            tokens // max(1, agents) % max(1, time),
            tokens % max(1, agents),
            other,
        )

    @staticmethod
    def during(window: Window, times: Tensor | None, *, mask: Tensor) -> "Pairs":
        """Pair each token with its own agent's frames inside the window.

        Args:
            window: How far each token reads.
            times: ``(batch, time)`` or ``(time,)``. With None, a frame's time is its index.
            mask: ``(batch, time, agents)``, bool, at its full shape. True: the token exists.
        """
        if not isinstance(window, Window):
            raise TypeError(f"window must be a Window, got {window!r}")
        check_boolean("mask", mask)
        check_shape("mask", mask, mask.device, {"batch": None, "time": None, "agents": None})
        batch, time, _ = mask.shape
        times = torch.arange(time, device=mask.device) if times is None else times
        check_clock("times", times)
        if times.shape not in ((time,), (1, time), (batch, time)):
            raise ValueError(
                f"times must have shape ({batch}, {time}) or ({time},), got {tuple(times.shape)}"
            )
        reach = Reach(window.past, window.future)
        clock = frame_clock(times if times.is_floating_point() else times.long(), mask.any(2), reach.limits())
        first, end = spans(clock, clock, reach)

        # Each agent's present frames lie together in this list, so a window is a run of it.
        frames = mask.mT.nonzero()[:, 2]
        before = torch.nn.functional.pad(mask.mT.flatten().cumsum(0), (1, 0))
        clips, now, agent = mask.nonzero().unbind(1)
        track = (clips * mask.shape[2] + agent) * time
        start, stop = before[track + first[clips, now]], before[track + end[clips, now]]
        counts = stop - start
        token = torch.repeat_interleave(counts)
        place = torch.arange(len(token), device=mask.device) + (stop - counts.cumsum(0))[token]
        return Pairs(clips[token], now[token], agent[token], frames[place])


def _points(
    name: str, points: Tensor, mask_name: str, mask: Tensor | None, axes: dict[str, int | None]
) -> tuple[Tensor, Tensor]:
    check_floating(name, points)
    check_shape(name, points, points.device, axes)
    if mask is None:
        mask = points.new_ones(points.shape[:-1], dtype=torch.bool)
    check_boolean(mask_name, mask)
    check_shape(mask_name, mask, points.device, dict(zip(axes, points.shape[:-1], strict=False)))
    mask = mask.expand(points.shape[:-1])
    lost = mask & ~points.isfinite().all(-1)
    if lost.any():
        raise ValueError(
            f"{name} must be finite wherever {mask_name} is True, but is not at {lost.nonzero()[0].tolist()}"
        )
    return points.detach().to(torch.promote_types(points.dtype, torch.float32)), mask


def _search(
    points: Tensor, present: Tensor, others: Tensor, exist: Tensor, radius: float, k: int | None, own: bool
) -> tuple[Tensor, Tensor]:
    """Return flat indices of ``(sets, points, coordinates)``, each with an index among its set's ``others``.

    The others are sorted along the first coordinate, so that a point measures only the strip within reach.
    """
    tokens, length = present.flatten().nonzero()[:, 0], others.shape[1]
    if not (len(tokens) and length):
        return tokens[:0], tokens[:0]
    others = others.where(exist[..., None], math.inf)
    order = torch.arange(length, device=others.device).expand(exist.shape)
    for coordinate in reversed(others.unbind(2)[: 1 if k is None else None]):  # the rest only settle ties
        order = order.gather(1, coordinate.gather(1, order).argsort(dim=1, stable=True))
    columns = [coordinate.gather(1, order) for coordinate in others.unbind(2)]
    line, along, margin = columns[0].double(), points[..., 0].double(), radius * (1 + 1e-6)
    first = torch.searchsorted(line, along - margin)
    end = torch.searchsorted(line, along + margin, right=True).minimum(exist.sum(1, keepdim=True))
    sizes, first = (
        (end - first).flatten()[tokens],
        first.flatten()[tokens] + tokens // points.shape[1] * length,
    )
    steps = torch.arange(max(1, int(sizes.max())), device=sizes.device)
    order, found = order.flatten(), []
    for token, start, size in zip(
        *(each.split(_AT_ONCE // len(steps) + 1) for each in (tokens, first, sizes)), strict=True
    ):
        places, here = (start[:, None] + steps).clamp_(max=len(order) - 1), points.flatten(0, 1)[token]
        squares = sum(
            (column.take(places) - here[:, axis, None]).square_() for axis, column in enumerate(columns)
        )
        distances = torch.as_tensor(squares).sqrt_()
        keep = (distances <= radius) & (steps < size[:, None])
        if k is not None and k < len(steps):
            if own:  # before any other at the same place
                distances[order[places] == (token % length)[:, None]] = -1
            last = distances.masked_fill_(~keep, math.inf).topk(k, largest=False).values[:, -1:]
            nearer, tied = distances < last, distances == last
            keep &= nearer | (tied & (tied.cumsum(1) <= k - nearer.sum(1, keepdim=True)))
        row, step = keep.nonzero().unbind(1)
        found.append((token[row] * length + order[places[row, step]]).sort().values)
    joined = torch.cat(found)
    return joined // length, joined % length
