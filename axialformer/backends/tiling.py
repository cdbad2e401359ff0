"""Run a kernel on a few queries at a time, each tile against only the keys in its windows.

Backward runs each tile again, so nothing of size queries x keys is ever whole or stored. Both passes are
custom operators, which lets a compiled graph hold loops that depend on the data.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.eager import is_exporting
from axialformer.pattern import Pattern

Kernel = Callable[[Tensor, Tensor, Tensor, Pattern, float], Tensor]
Tile = tuple[slice, slice, slice]  # clips, queries, keys

FEWEST_QUERIES = 32
SHORT_KEYS = 64  # this many weights for each query take about the room of the query, key and value
TILE_LOGITS = 2**22
TILE_OVERHEAD = 2**17  # logits that cost as much as starting a tile
_ACCELERATOR_SCALE = 64
_ALL = slice(None)
_READS_VALUES = (torch.Tag.cudagraph_unsafe,)

_KERNELS: dict[str, Kernel] = {}


def kernel(name: str) -> Callable[[Kernel], Kernel]:
    """Register a kernel, since an operator can take its name but not a function."""
    return lambda function: _KERNELS.setdefault(name, function)


def attend(name: str, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    if is_exporting() or (not torch.compiler.is_compiling() and _is_small(query, key, dropout)):
        return _KERNELS[name](query, key, value, pattern, dropout)
    seed = torch.randint(2**62, (), device="cpu") if dropout > 0 else None
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or query.is_meta:
        return _forward_op(query, key, value, *pattern, seed, dropout, name)
    return _forward(query, key, value, *pattern, seed, dropout, name)


def _is_small(query: Tensor, key: Tensor, dropout: float) -> bool:
    """Whether autograd may keep what one tile saves. In half precision that would be a wider copy."""
    # Dropout must draw alike with and without autograd, for reentrant checkpointing.
    short = key.shape[2] <= SHORT_KEYS or query.shape[2] == 1
    return short and (query.itemsize >= 4 or not (query.requires_grad or dropout > 0))


def _tiles(query: Tensor, keys: int, pattern: Pattern) -> list[Tile]:
    batch, groups, queries, heads, _ = query.shape
    rows = batch * groups * heads / (1 if query.is_cpu else _ACCELERATOR_SCALE)
    first, end = pattern.first, pattern.end
    if first is None or end is None:
        size = _even(queries, TILE_LOGITS / (rows * keys))
        return [(_ALL, slice(start, start + size), slice(0, keys)) for start in range(0, queries, size)]
    if pattern.query_mask is not None:
        first, end = first.where(pattern.query_mask, keys), end.where(pattern.query_mask, 0)
    size = queries
    if queries > FEWEST_QUERIES:
        # A taller tile starts less often, but wastes a triangle of keys as the window slides.
        width = max(1, int((end - first).amax()))
        slide = max(1, int(end.amax() - first.amin())) / queries
        size = _even(queries, min(math.sqrt(TILE_OVERHEAD / (rows * slide)), TILE_LOGITS / (rows * width)))
    spare = (0, -queries % size)
    lows = F.pad(first.amin(1), spare, value=keys).unflatten(1, (-1, size)).amin(2)
    highs = F.pad(end.amax(1), spare).unflatten(1, (-1, size)).amax(2)
    ranges = [(_ALL, lows.amin(0), highs.amax(0))]
    # Clips whose windows drift apart, as with events at different rates, get tiles of their own.
    shared_waste = float(
        (ranges[0][2] - ranges[0][1]).clamp(min=0).sum() - (highs - lows).clamp(min=0).sum() / len(lows)
    )
    if shared_waste * size * rows > TILE_OVERHEAD * lows.numel():
        ranges = [(slice(clip, clip + 1), lows[clip], highs[clip]) for clip in range(batch)]
    return [
        (clips, slice(start, start + size), slice(low, high))
        for clips, starts, stops in ranges
        for start, low, high in zip(range(0, queries, size), starts.tolist(), stops.tolist(), strict=True)
        if low < high
    ]


def _even(queries: int, most: float) -> int:
    return math.ceil(queries / math.ceil(queries / max(FEWEST_QUERIES, most)))


def _part(tensor: Tensor, *index: slice) -> Tensor:
    """Slice the leading axes, except those that broadcast."""
    return tensor[tuple(part if size > 1 else _ALL for part, size in zip(index, tensor.shape, strict=False))]


def _cut(tensors: list[Tensor], tile: Tile) -> list[Tensor]:
    """Cut the query, key, value and bias, if there is one, or their gradients."""
    clips, queries, keys = tile
    indices = ((queries,), (keys,), (keys,), (_ALL, queries, keys))
    return [_part(tensor, clips, _ALL, *index) for tensor, index in zip(tensors, indices, strict=False)]


def _run(name: str, inputs: list[Tensor], pattern: Pattern, tile: Tile, dropout: float) -> Tensor:
    clips, queries, keys = tile
    first, end = (
        None
        if index is None
        else _part(index, clips, _ALL, queries).clamp(keys.start, keys.stop) - keys.start
        for index in (pattern.first, pattern.end)
    )
    key_mask = None if pattern.key_mask is None else _part(pattern.key_mask, clips, _ALL, keys)
    query, key, value, *bias = inputs
    return _KERNELS[name](query, key, value, Pattern(None, key_mask, first, end, *bias), dropout)


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    if seed is None:
        yield
    elif device.type == "cpu":
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(seed))
            yield
    else:
        with (
            torch.random.fork_rng([device], device_type=device.type),
            torch.accelerator.device_index(device.index),
        ):
            torch.get_device_module(device).manual_seed(int(seed))
            yield


@contextmanager
def _recording() -> Iterator[None]:
    """Turn autograd back on inside an operator, out of sight of the caller's saved-tensor hooks."""
    private = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), private:
        yield


def _leaves(tensors: list[Tensor]) -> list[Tensor]:
    return [
        (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_() for tensor in tensors
    ]


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_mask: Tensor | None,
    key_mask: Tensor | None,
    first: Tensor | None,
    end: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    name: str,
) -> Tensor:
    pattern = Pattern(query_mask, key_mask, first, end)
    tensors = [query, key, value] + ([] if bias is None else [bias])
    result = torch.zeros_like(query)
    with _seeded(seed, query.device):
        for tile in _tiles(query, key.shape[2], pattern):
            inputs = _cut(tensors, tile)
            if seed is None:
                part = _run(name, inputs, pattern, tile, dropout)
            else:  # run as backward will: a library may choose its kernel, and so its draws, by grad mode
                with _recording():
                    part = _run(name, _leaves(inputs), pattern, tile, dropout).detach()
            result[tile[0], :, tile[1]] = part
    return result


_forward_op = torch.library.custom_op(
    "axialformer::tiled_attention", _forward, mutates_args=(), tags=_READS_VALUES
)
_forward_op.register_fake(lambda query, *_: torch.empty_like(query))


@torch.library.custom_op("axialformer::tiled_attention_backward", mutates_args=(), tags=_READS_VALUES)
def _backward_op(
    gradient: Tensor,
    tensors: list[Tensor],
    query_mask: Tensor | None,
    key_mask: Tensor | None,
    first: Tensor | None,
    end: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    name: str,
) -> list[Tensor]:
    pattern = Pattern(query_mask, key_mask, first, end)
    query, key = tensors[:2]
    # Many tiles add into one key, so sum in float32 at least.
    totals = [
        torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in tensors
    ]
    with _seeded(seed, query.device):
        for tile in _tiles(query, key.shape[2], pattern):
            with _recording():
                inputs = _leaves(_cut(tensors, tile))
                result = _run(name, inputs, pattern, tile, dropout)
                parts = torch.autograd.grad(result, inputs, gradient[tile[0], :, tile[1]])
            for total, part in zip(_cut(totals, tile), parts, strict=True):
                total += part
    return [total.to(query.dtype) for total in totals]


_backward_op.register_fake(lambda gradient, tensors, *_: [torch.empty_like(each) for each in tensors])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:9])
    ctx.options = inputs[9:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, query_mask, key_mask, first, end, bias, seed = ctx.saved_tensors
    tensors += [] if bias is None else [bias]
    totals = _backward_op(gradient, tensors, query_mask, key_mask, first, end, seed, *ctx.options)
    return *totals[:3], None, None, None, None, None if bias is None else totals[3], None, None, None


_forward_op.register_autograd(_differentiate, setup_context=_save)
