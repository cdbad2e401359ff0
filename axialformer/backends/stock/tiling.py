"""Run a kernel on a few queries at a time, each tile against only the keys in its windows.

Backward runs each tile again, so nothing of size queries x keys is ever whole or stored. Both passes are
custom operators, which lets a compiled graph hold loops that depend on the data.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.backends.stock.masks import Masks, precise
from axialformer.backends.stock.whole import attend_whole, without_autocast
from axialformer.dropout import Dropout
from axialformer.plan.modes import is_blind

Tile = tuple[slice, slice, slice]  # clips, queries, keys

SHORT_KEYS = 64  # this many weights for each query take about the room of the query, key and value
# On a GPU tiles cost launches, and a mask that the heads share takes less than a block saves.
_SHORT_ON_A_GPU = 512
_FEWEST_QUERIES = 32
_TILE_LOGITS = 2**22
_TILE_OVERHEAD = 2**17  # logits that cost as much as starting a tile
_ACCELERATOR_SCALE = 64
_ALL = slice(None)


def is_needed(query: Tensor, key: Tensor, masks: Masks, seeded: bool) -> bool:
    """Whether one call would hold too much, or draw dropout in a way that cannot be traced."""
    if (masks.first is None and masks.bias is None and not seeded) or is_blind(query):
        return False
    short = SHORT_KEYS if query.is_cpu or masks.bias is not None else _SHORT_ON_A_GPU
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true as known  # adds no guard

        return seeded or not (known(key.shape[2] <= short) or known(query.shape[2] == 1))
    return key.shape[2] > short and query.shape[2] > 1


def attend(
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    dropout: Dropout | None,
    spans: Tensor | None,
) -> Tensor:
    """With ``spans``, as in a pattern's notes, planning the tiles does not wait for the device."""
    recorded = torch.is_grad_enabled() or torch.compiler.is_compiling() or query.is_meta
    rate, seed = dropout or (0.0, None)
    return (_forward_op if recorded else _forward)(name, rate, seed, query, key, value, *masks, spans)


def _tiles(query: Tensor, keys: int, masks: Masks, spans: Tensor | None) -> list[Tile]:
    batch, groups, queries, heads, _ = query.shape
    rows = batch * groups * heads / (1 if query.is_cpu else _ACCELERATOR_SCALE)
    first, end = masks.first, masks.end
    if first is None or end is None:
        size = _even(queries, _TILE_LOGITS / (rows * keys))
        return [(_ALL, slice(start, start + size), slice(0, keys)) for start in range(0, queries, size)]
    if spans is not None:
        first, end = spans.repeat_interleave(queries // spans.shape[2], 2)
    else:
        if masks.asking is not None:
            first, end = first.where(masks.asking, keys), end.where(masks.asking, 0)
        first, end = torch.stack(torch.broadcast_tensors(first.amin(1), end.amax(1))).flatten(2).cpu()
    # A taller tile starts less often, but wastes a triangle of keys as the window slides.
    width, slide = max(1, int((end - first).amax())), max(1, int(end.amax() - first.amin())) / queries
    size = _even(queries, min(math.sqrt(_TILE_OVERHEAD / (rows * slide)), _TILE_LOGITS / (rows * width)))
    spare = (0, -queries % size)
    lows = F.pad(first, spare, value=keys).unflatten(1, (-1, size)).amin(2)
    highs = F.pad(end, spare).unflatten(1, (-1, size)).amax(2)
    ranges = [(_ALL, lows.amin(0), highs.amax(0))]
    # Clips whose windows drift apart, as with events at different rates, get tiles of their own.
    waste = (highs.amax(0) - lows.amin(0)).clamp(min=0).sum() - (highs - lows).clamp(min=0).sum() / len(lows)
    if waste * size * rows > _TILE_OVERHEAD * lows.numel():
        ranges = [(slice(clip, clip + 1), lows[clip], highs[clip]) for clip in range(batch)]
    return [
        (clips, slice(start, start + size), slice(low, high))
        for clips, starts, stops in ranges
        for start, low, high in zip(range(0, queries, size), starts.tolist(), stops.tolist(), strict=True)
        if low < high
    ]


def _even(queries: int, most: float) -> int:
    return math.ceil(queries / math.ceil(queries / max(_FEWEST_QUERIES, most)))


def _cut(tensors: Any, tile: Tile) -> list[Any]:
    """Cut the query, key, value and masks, or their gradients, along the axes that do not broadcast."""
    clips, queries, keys = tile
    indices = [(queries,), (keys,), (keys,)] + [(_ALL, queries, keys)] * len(Masks._fields)

    def part(tensor: Tensor, *index: slice) -> Tensor:
        return tensor[tuple(at if size > 1 else _ALL for at, size in zip(index, tensor.shape, strict=False))]

    pairs = zip(tensors, indices, strict=False)
    return [None if tensor is None else part(tensor, clips, _ALL, *index) for tensor, index in pairs]


def _jobs(
    name: str, rate: float, seed: Tensor | None, *tensors: Any
) -> Iterator[tuple[Tile, list[Any], Callable[..., Tensor]]]:
    """Each tile, its query, key, value and bias, and its result as a function of those."""
    query, key, _, *masks, spans = tensors
    # Stock kernels draw from a global generator, which backward could not rewind under other threads.
    dropout = None if seed is None else Dropout(rate, seed)
    generator = None if seed is None else torch.Generator(query.device).manual_seed(int(seed))
    for tile in _tiles(query, key.shape[2], Masks(*masks), spans):
        inputs = _cut(tensors, tile)
        own = Masks(*inputs[3:])
        if own.first is not None and own.end is not None:
            own = own._replace(first=own.first - tile[2].start, end=own.end - tile[2].start)

        def run(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, own: Masks = own) -> Tensor:
            with without_autocast(query):
                kernel = None if dropout else name
                return attend_whole(kernel, query, key, value, own._replace(bias=bias), dropout, generator)

        yield tile, inputs[:4], run


def _forward(name: str, rate: float, seed: Tensor | None, query: Tensor, *rest: Any) -> Tensor:
    result = torch.zeros_like(query)
    for (clips, queries, _), inputs, run in _jobs(name, rate, seed, query, *rest):
        result[clips, :, queries] = run(*(None if each is None else each.detach() for each in inputs))
    return result


def _backward(
    gradient: Tensor, wanted: int, name: str, rate: float, seed: Tensor | None, *tensors: Any
) -> list[Tensor]:
    """The gradients of the first ``wanted`` of query, key, value and bias."""
    totals = [torch.zeros_like(each, dtype=precise(each.dtype)) for each in tensors[:wanted]]
    for tile, inputs, run in _jobs(name, rate, seed, *tensors):
        # Autograd is turned back on here, out of sight of the caller's saved-tensor hooks.
        private = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with torch.inference_mode(False), torch.enable_grad(), private:
            leaves = [each.detach().requires_grad_() for each in inputs[:wanted]]
            result = run(*leaves, *inputs[wanted:])
            parts = torch.autograd.grad(result, leaves, gradient[tile[0], :, tile[1]])
        for total, part in zip(_cut(totals, tile), parts, strict=True):
            total += part
    return [total.to(each.dtype) for total, each in zip(totals, tensors, strict=False)]


def _operator(name: str, function: Callable[..., Any], leading: str, returns: str) -> Any:
    masks = ", ".join(f"Tensor? {field}" for field in Masks._fields)
    shared = (
        f"str name, float rate, Tensor? seed, Tensor query, Tensor key, Tensor value, {masks}, Tensor? spans"
    )
    schema, tags = f"({leading}{shared}) -> {returns}", (torch.Tag.cudagraph_unsafe,)
    return torch.library.custom_op(
        f"axialformer::{name}", function, mutates_args=(), schema=schema, tags=tags
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[:2]
    ctx.save_for_backward(*inputs[2:])


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    totals = _backward_op(gradient, 3 + ctx.needs_input_grad[6], *ctx.options, *ctx.saved_tensors)
    return None, None, None, *totals, *[None] * (len(ctx.needs_input_grad) - 3 - len(totals))


_forward_op = _operator("tiled_attention", _forward, "", "Tensor")
_forward_op.register_fake(lambda *inputs: torch.empty_like(inputs[3]))
_forward_op.register_autograd(_differentiate, setup_context=_save)
_backward_op = _operator("tiled_attention_backward", _backward, "Tensor gradient, int wanted, ", "Tensor[]")
_backward_op.register_fake(lambda _, wanted, *rest: [torch.empty_like(each) for each in rest[3 : 3 + wanted]])
