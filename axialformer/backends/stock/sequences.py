"""From rows to ``(batch, group, length, heads, head_dim)`` sequences, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.plan.modes import is_eager
from axialformer.plan.patterns import GAP, Pattern, Sequences


def arrange(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> list[Tensor]:
    """A gap holds 0 or a row of its own sequence, except among a grid's keys and values.

    A sequence that is all gaps may hold anything, if nothing is recorded. Shared axes may have size 1.
    """
    queries, keys = pattern[:2]
    [query] = _arranged([query], queries, pattern)
    return [_cleared(query, queries) if queries.grid else query, *_arranged([key, value], keys, pattern)]


def _cleared(tensor: Tensor, sequences: Sequences) -> Tensor:
    if not sequences.gaps:
        return tensor
    gaps = (sequences.rows == GAP)[..., None, None]
    # ONNX Runtime cannot fill booleans.
    return tensor & ~gaps if tensor.dtype == torch.bool else tensor.masked_fill(gaps, 0)


def _arranged(matrices: list[Tensor], sequences: Sequences, pattern: Pattern) -> list[Tensor]:
    rows, count = sequences.rows, matrices[0].shape[0]
    if sequences.grid:
        batch, groups, length = sequences.grid
        if sequences.interleaved:
            views = [torch.unflatten(each, 0, (batch, length, groups)).transpose(1, 2) for each in matrices]
        else:
            views = [torch.unflatten(each, 0, sequences.grid) for each in matrices]
        return [each.expand(-1, -1, rows.shape[2], -1, -1) for each in views] if sequences.shared else views
    rows = rows[:, :1] if sequences.shared and rows.stride(1) == 0 else rows
    if not torch.is_grad_enabled() and is_eager(rows) and count and rows.numel():
        filled = pattern.once(("filled", sequences is pattern.queries), _filled, rows, sequences.gaps)
        flat = [each.index_select(0, filled) for each in matrices]
    elif sequences.shared or not matrices[0].requires_grad:
        flat = [F.pad(each, (0, 0, 0, 0, 1, 0)).index_select(0, rows.flatten() - GAP) for each in matrices]
    else:  # a gather's gradient would add every gap into one row
        places = pattern.once(("places", sequences is pattern.queries), _places, rows, count)
        size = (rows.numel() + 1, *matrices[0].shape[1:])
        flat = [each.new_zeros(size).index_put_((places,), each)[:-1] for each in matrices]
    return [torch.unflatten(each, 0, rows.shape) for each in flat]


def _filled(rows: Tensor, gaps: bool) -> Tensor:
    return (rows.where(rows != GAP, rows.amax(2, keepdim=True).clamp(min=0)) if gaps else rows).flatten()


def restore(mixed: Tensor, pattern: Pattern, count: int) -> Tensor:
    queries = pattern.queries
    if queries.grid:
        mixed = _cleared(mixed, queries)
        return (mixed.transpose(1, 2) if queries.interleaved else mixed).flatten(0, 2)
    return mixed.flatten(0, 2).index_select(0, pattern.once(("places", True), _places, queries.rows, count))


def _places(rows: Tensor, count: int) -> Tensor:
    """Where each row stands in the flattened table, or one past its end."""
    places = torch.arange(rows.numel(), device=rows.device)
    return rows.new_full((count + 1,), rows.numel()).scatter(0, rows.flatten() - GAP, places)[1:]


def trim(pattern: Pattern) -> Pattern | None:
    """Drop empty sequences, close the gaps in the rest and cut them to the longest, or else return None."""
    queries, keys, first, end, bias, notes = pattern
    keys_move = not (keys.grid or keys.shared)
    # A bias would be copied for each sequence, and windows on keys that stay put would drift apart.
    if queries.grid or bias is not None or (first is not None and not keys_move):
        return None
    asking, held = queries.rows != GAP, keys.rows != GAP
    lengths, before = asking.sum(2), F.pad(held.cumsum(2), (1, 0))
    sizes = torch.stack([lengths.count_nonzero(), lengths.amax(), before[..., -1].amax()])
    sequences, most_queries, most_keys = sizes.clamp(min=1).tolist()
    live = lengths.flatten().nonzero_static(size=sequences, fill_value=0)

    def closed(table: Tensor, present: Tensor, length: int) -> Tensor:
        moved = table.new_full((*table.shape[:2], length + 1), GAP)
        moved = moved.scatter_(2, present.cumsum(2) * present, table)[..., 1:]
        return moved.flatten(0, 1)[live] if keys_move else moved

    if first is not None and end is not None:
        first, end = (
            closed(before.gather(2, each.expand_as(asking)), asking, most_queries).clamp(min=0)
            for each in (first, end)
        )
    if keys_move:
        keys = Sequences(closed(keys.rows, held, most_keys), gaps=True)
    queries = Sequences(closed(queries.rows, asking, most_queries), gaps=True)
    return Pattern(queries, keys, first, end, None, notes._replace(memo=None if notes.memo is None else {}))
