"""From tensors to a job, and from a job to threads."""

from typing import Any

import torch
from torch import Tensor

from axialformer.backends.cpu import threads
from axialformer.backends.cpu.job import ADD_UP, CROSS, RUN, SELF, Job
from axialformer.backends.cpu.layout import Sizes, Sums, blank_job
from axialformer.backends.cpu.memory import Holder, address
from axialformer.backends.cpu.ops import Call
from axialformer.backends.cpu.products import PANEL
from axialformer.backends.cpu.tasks import entry_point
from axialformer.backends.cpu.vectors import dropout_terms
from axialformer.plan.patterns import broadcast_strides


def forward(call: Call, result: Tensor, saved: tuple[Tensor, Tensor] | None) -> None:
    holder = Holder()
    job = _describe(call, holder, None)
    job.result = address(result)
    if saved is not None:
        job.mixed, job.statistics = map(address, saved)
    job.lone = _takes_lone_queries(job)
    _run(job, result)


def backward(
    call: Call, gradient: Tensor, mixed: Tensor, statistics: Tensor, needs: list[bool]
) -> list[Tensor]:
    """Return the gradients of x, all weights in a row, any keys beside their values, and any bias."""
    holder, key, bias = Holder(), call.key, call.bias if needs[0] else None
    weights = tuple([0 if weight is None else weight.numel() for weight in call.weights()])
    shares_bias = (
        bias is not None and call.query_rows is not None and bias.shape[:2] != call.query_rows.shape[:2]
    )
    sums = Sums(
        weights,
        0 if key is None else 2 * key.numel(),
        0 if bias is None else bias.numel(),
        call.shared,
        shares_bias,
    )
    job = _describe(call, holder, sums)
    job.result_grad, job.mixed, job.statistics = (
        holder.hold(gradient),
        holder.hold(mixed),
        holder.hold(statistics),
    )
    job.inward.learns_weight, job.inward.learns_bias, job.outward.learns_weight, job.outward.learns_bias = (
        needs[3:]
    )
    x_grad, weights_grad, partial = (
        statistics.new_empty(call.x.shape),
        statistics.new_empty(job.weights_size),
        [],
    )
    job.x_grad, job.sums = address(x_grad), address(weights_grad)
    if key is not None:
        partial.append(
            statistics.new_zeros(job.parts if job.keys_part else 1, *key.shape[:2], 2, job.head_size)
        )
        job.keys_grad = address(partial[-1])
    if bias is not None:
        partial.append(statistics.new_zeros(job.parts if job.bias_part else 1, *bias.shape))
        job.bias_grad = address(partial[-1]), *broadcast_strides(partial[-1])[1:]
    if not _run(job, x_grad):
        weights_grad.zero_()
    return [x_grad, weights_grad, *[each.sum(0) if each.shape[0] > 1 else each[0] for each in partial]]


def _describe(call: Any, holder: Holder, sums: Sums | None) -> Job:
    x, hold, attends, inward = call.x, holder.hold, call.core >= SELF, call.inward_weight
    rows, width = x.shape[0], x.shape[1:].numel()
    grid, key_length = (call.query_rows.shape, call.key_rows.shape[2]) if attends else ((1, 1, rows), 0)
    options = call.first is not None, call.bias is not None, torch.get_num_threads()
    sizes = Sizes(
        call.core,
        rows,
        width,
        call.heads,
        0 if inward is None else inward.shape[0],
        grid,
        key_length,
        *options,
    )
    job = Job.from_buffer_copy(blank_job(sizes, sums))
    job.x = holder.heads(x) if x.dim() == 3 else (hold(x), 0, 0, width // call.heads, width)
    job.norm_weight, job.norm_bias, job.epsilon = hold(call.norm_weight), hold(call.norm_bias), call.epsilon
    if inward is not None:
        first, second, job.residual = job.inward, job.outward, call.residual
        first.weight, first.bias = hold(inward), hold(call.inward_bias)
        second.weight, second.bias = hold(call.outward_weight), hold(call.outward_bias)
    if call.seed is not None:
        job.seed = int(call.seed)
        job.weight_threshold, job.weight_gain = dropout_terms(call.weight_dropout)
        job.update_threshold, job.update_gain = dropout_terms(call.update_dropout)
    if attends:
        job.query_rows, job.key_rows = _table(call.query_rows), _table(call.key_rows)
        job.reads, job.turns = hold(call.reads), hold(call.turns)
    if call.key is not None:
        job.key, job.value, job.first_own_key = (
            holder.heads(call.key),
            holder.heads(call.value),
            call.key.shape[0] - rows,
        )
    if call.first is not None:
        job.first, job.end = _table(call.first), _table(call.end)
    if call.bias is not None:
        job.bias = holder.bias(call.bias)
    return job


def _takes_lone_queries(job: Job) -> bool:
    return (
        job.core == CROSS
        and job.heads <= PANEL
        and not (job.bias.at or job.weight_threshold or job.statistics)
    )


def _table(table: Tensor) -> tuple[int, ...]:
    (batch, groups, _), (outer, inner, position) = table.shape, table.stride()
    return table.data_ptr() >> 2, outer * (batch > 1), inner * (groups > 1), 0, position


def _run(job: Job, result: Tensor) -> bool:
    """Say whether there was anything to do."""
    if not result.shape[0]:
        return False
    memory = result.new_empty(job.memory_size)
    job.memory, team = address(memory), job.team
    threads.run(entry_point(False), job, team if job.packs else 1)
    job.phase, job.claimed_rooms, job.claimed_work = RUN, 0, 0
    threads.run(entry_point(job.backwards), job, team)
    if job.weights_size and job.parts > 1:
        job.phase, job.claimed_work = ADD_UP, 0
        threads.run(entry_point(True), job, team)
    return True
