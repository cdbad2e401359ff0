"""From tensors to a job for the pair kernels."""

import ctypes
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.backends.cpu import threads
from axialformer.backends.cpu.job import PairJob, PairRoom
from axialformer.backends.cpu.memory import Holder, address, copies, lines
from axialformer.backends.cpu.pair_ops import PairCall
from axialformer.backends.cpu.pairs import CHUNK, entry_point
from axialformer.backends.cpu.products import padded
from axialformer.backends.cpu.vectors import dropout_terms
from axialformer.plan.patterns import broadcast_strides


def forward(call: PairCall, result: Tensor) -> None:
    holder = Holder()
    job = _describe(call, holder)
    job.result = address(result)
    _run(call, job, _team(call, job), backwards=False)


def backward(call: PairCall, gradient: Tensor, features_need: bool, bias_needs: bool) -> list[Tensor]:
    """Return the gradients of the query, keys beside values, features, weight and bias."""
    holder = Holder()
    job = _describe(call, holder)
    job.giving.reader = holder.heads(gradient)
    size, pairs, float32 = job.head_size, len(call.keys), gradient.new_empty(0, dtype=torch.float32)
    team = copies(_team(call, job), 2 * call.key.numel())
    held, weight = (
        float32.new_zeros(team, *shape)
        for shape in ((len(call.key), job.heads, 2, size), (job.heads, 2, size, job.pair_dim))
    )
    query, bias = float32.new_empty(call.query.shape), float32.new_zeros(pairs * bias_needs, job.heads)
    features = (float32.new_zeros if call.gaps else float32.new_empty)(pairs * features_need, job.pair_dim)
    job.result, job.features_grad, job.bias_grad = address(query), address(features), address(bias)
    job.parts, job.held_part, job.weight_part = team, broadcast_strides(held)[0], broadcast_strides(weight)[0]
    for number, role in enumerate((job.asking, job.giving)):
        role.held_grad, role.weight_grad = (
            address(held) + number * size,
            address(weight) + number * size * job.pair_dim,
        )
    _run(call, job, team, backwards=True)
    return [query, held.sum(0), features, weight.sum(0), bias]


def _describe(call: PairCall, holder: Holder) -> PairJob:
    rows, heads, size = call.query.shape
    job = PairJob(rows=rows, heads=heads, head_size=size, head_row=padded(heads), scale=size**-0.5)
    holder.extend(each.contiguous() for each in (call.offsets, call.keys, call.order))
    job.offsets, job.keys, job.order = map(address, holder[-3:])
    job.asking.reader, job.asking.held, job.giving.held = map(
        holder.heads, (call.query, call.key, call.value)
    )
    job.seed = 0 if call.seed is None else int(call.seed)
    job.threshold, job.gain = dropout_terms(call.dropout)
    if call.bias is not None:
        at, row, head = holder.bias(call.bias.contiguous())
        job.bias = at, 0, 0, head, row
    if call.features is not None and call.weight is not None:
        job.pair_dim, job.features = call.features.shape[1], holder.hold(call.features)
        job.feature_row, job.transposed_row = padded(job.pair_dim), padded(size)
        weight = holder.hold(F.pad(call.weight, (0, job.feature_row - job.pair_dim)))
        transposed = holder.hold(F.pad(call.weight.mT, (0, job.transposed_row - size)))
        for number, role in enumerate((job.asking, job.giving)):
            role.weight = weight + number * size * job.feature_row
            role.transposed = transposed + number * job.pair_dim * job.transposed_row
    return job


def _team(call: PairCall, job: PairJob) -> int:
    return threads.worth(
        2 * job.heads * (job.pair_dim + job.head_size) * (len(call.keys) + job.rows * job.head_size),
        torch.get_num_threads(),
    )


def _run(call: PairCall, job: PairJob, team: int, backwards: bool) -> None:
    if not job.rows:
        return
    most = int(call.offsets.diff().max())
    sizes = {"links": 2 * most, "features": most * job.feature_row, "draws": job.head_row}
    sizes |= dict.fromkeys(("shares", "weights", "scores_grad"), most * job.head_row)
    sizes |= dict.fromkeys(
        ("absorbed", "absorbed_grad", "pooled", "pooled_grad"), CHUNK * job.heads * job.feature_row
    )
    *starts, job.room_size = accumulate(
        (lines(size + 64) for size in sizes.values()), initial=lines(ctypes.sizeof(PairRoom))
    )
    job.room = PairRoom(**dict(zip(sizes, starts, strict=True)))
    memory = torch.empty(team * job.room_size, dtype=torch.float32, device="cpu")
    job.rooms = address(memory)
    threads.run(entry_point(backwards), job, team)
