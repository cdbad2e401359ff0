"""From a caller's pairs to links between rows, less those that masks and windows forbid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.pairs import Pairs
from axialformer.plan.call import Plan
from axialformer.plan.modes import is_eager, is_eager_cpu, opaque
from axialformer.plan.patterns import GAP, Links, Pattern
from axialformer.plan.rows import Axis


class Numbering(NamedTuple):
    """What a pair's ``other`` counts, where that is not simply a position among the keys."""

    numbers: Tensor  # (batch or 1, keys): the number of the key at each position, or GAP
    limit: Tensor  # (batch or 1, 1): how many there have been


class Listed(NamedTuple):
    links: Links
    features: Tensor | None  # in the caller's order, with 0 for pairs that are not read
    places: tuple[Tensor, ...]  # each link's batch, group, query position and key position
    reads: Tensor | None  # (count, 1)


def listed(
    plan: Plan, name: str, pairs: Pairs, axis: Axis, pattern: Pattern, numbering: Numbering | None
) -> Listed:
    clips, time, agents = plan.packing.rows.shape
    length = pattern.keys.rows.shape[2]
    limit = pairs.other.new_full((1, 1), length) if numbering is None else numbering.limit
    columns, sizes, refused = torch.stack(pairs[:4]), [clips, time, agents], None
    if plan.blind:
        order, outside, repeated = _sorted(columns, limit, sizes)
        refused, columns = outside.any() | repeated.any(), columns.where(~outside.any(0), 0)
    else:
        order = (_checked if is_eager(columns) else _checked_op)(columns, limit, sizes, name)
    batch, frame, agent, other = columns.index_select(1, order).unbind(0)
    slots = (batch * time + frame) * agents + agent
    starts = (
        slots.new_zeros(clips * time * agents + 1).scatter_add(0, slots + 1, torch.ones_like(slots)).cumsum(0)
    )
    offsets = starts if plan.packing.slots is None else torch.cat((starts[plan.packing.slots], starts[-1:]))

    if numbering is not None:
        other = _positions(numbering.numbers.expand(clips, -1), batch, other, plan.blind)
    by_axis = {"time": (agent, frame), "agents": (frame, agent), "clip": (batch * 0, frame * agents + agent)}
    where = (batch, *by_axis[axis])
    queries = plan.packing.rows.flatten()[slots]
    keys = F.pad(pattern.keys.rows, (0, 1), value=GAP) if numbering is not None else pattern.keys.rows
    keys = keys[batch, where[1], other]
    live = (queries != GAP) & (keys != GAP)
    if pattern.first is not None and pattern.end is not None:
        live = live & (_at(pattern.first, where) <= other) & (other < _at(pattern.end, where))
    bias = None
    if pattern.bias is not None and length != 0:
        bias = _at(pattern.bias.movedim(2, 4), (*where, other.clamp(max=length - 1)))
        live = live & (bias != -math.inf).any(1)
        bias = _levelled(bias.where(live[:, None], 0), (queries + 1) * live, offsets.shape[0])
    gaps = not (is_eager_cpu(live) and live.all())
    features = pairs.features
    if gaps:
        queries, keys = queries.where(live, GAP), keys.where(live, GAP)
        if features is not None:
            features = features.where(torch.zeros_like(live).scatter(0, order, live)[:, None], 0)
    reads = F.pad(live.cumsum(0), (1, 0))[offsets]
    reads = (reads[1:] > reads[:-1])[:, None]
    if refused is not None:
        poison = torch.where(refused, math.nan, 0.0)
        bias = poison.expand(live.shape[0], 1) if bias is None else bias + poison
    links = Links(queries, keys, offsets, order, gaps, bias)
    return Listed(links, features, (*where, other), None if is_eager_cpu(reads) and reads.all() else reads)


def _at(table: Tensor, places: Sequence[Tensor]) -> Tensor:
    """Index the leading axes, some of which may broadcast."""
    return table[
        tuple(place * 0 if size == 1 else place for place, size in zip(places, table.shape, strict=False))
    ]


def _levelled(bias: Tensor, rows: Tensor, count: int) -> Tensor:
    """Take each query's largest bias away, since it could round the logits away."""
    bias, index = bias.to(torch.promote_types(bias.dtype, torch.float32)), rows[:, None].expand_as(bias)
    lowest = bias.new_full((count, bias.shape[1]), -math.inf)
    largest = lowest.scatter_reduce(0, index, bias.detach(), "amax").gather(0, index)
    return bias - largest.where(largest != -math.inf, 0)


def _positions(numbers: Tensor, batch: Tensor, other: Tensor, blind: bool) -> Tensor:
    """Where each pair's key stands in its clip, or one past the end if it is no longer held."""
    clips, length = numbers.shape
    if blind:  # other runtimes cannot search
        return ((numbers[batch] == other[:, None]).cumsum(1) == 0).sum(1)
    held, order = (numbers * clips + torch.arange(clips, device=batch.device)[:, None]).flatten().sort()
    wanted = other * clips + batch
    found = torch.searchsorted(held, wanted)
    return (F.pad(order, (0, 1))[found] - batch * length).where(
        F.pad(held, (0, 1), value=GAP)[found] == wanted, length
    )


def _sorted(columns: Tensor, limit: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the order that sorts the pairs, which indices are out of range, and which pairs repeat."""
    batch, time, agent, other = columns.unbind(0)
    limits = F.pad(limit[:, 0].expand(sizes[0]), (0, 1))[batch.clamp(0, sizes[0])]
    beyond = torch.stack((batch >= sizes[0], time >= sizes[1], agent >= sizes[2], other >= limits))
    names = ((batch * sizes[1] + time) * sizes[2] + agent) * F.pad(limit[:, 0], (0, 1)).amax() + other
    if is_eager_cpu(names) and (names[1:] > names[:-1]).all():
        order = torch.arange(len(names), device=names.device)
    else:
        names, order = names.sort()
    return order, beyond | (columns < 0), names == F.pad(names, (1, 0), value=GAP)[:-1]


def _checked(columns: Tensor, limit: Tensor, sizes: Sequence[int], name: str) -> Tensor:
    order, outside, repeated = _sorted(columns, limit, sizes)
    if outside.any():
        column, index = outside.nonzero()[0].tolist()
        pair = tuple(columns[:, index].tolist())
        size = sizes[column] if column < 3 else int(limit[:, 0].expand(sizes[0])[pair[0]])
        raise IndexError(
            f"{name}.{Pairs._fields[column]} must be at least 0 and below {size}, got {pair[column]} in pair "
            f"{index}: (batch, time, agent, other) = {pair}"
        )
    if repeated.any():
        pair = tuple(columns[:, order[repeated][0]].tolist())
        raise ValueError(f"{name} lists (batch, time, agent, other) = {pair} more than once")
    return order


_checked_op = opaque("check_pairs", _checked, lambda columns, *_: columns.new_empty(columns.shape[1]))
