"""Check, with no GPU, that a replayed launch hands Triton's launcher what a first launch would. Or time it.

Run ``python -m tests.support.replayed_launches`` without TRITON_INTERPRET. Only loading and starting a
compiled kernel are replaced.
"""

import sys
import timeit
from contextlib import ExitStack
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel

from axialformer import backends
from axialformer.backends import triton as backend
from axialformer.backends.triton import launch, replay
from axialformer.dropout import Dropout
from axialformer.plan.patterns import Notes, Pattern, Sequences
from tests.support.compile_kernels import AbsentGPU


def _no_reasons(_):
    return []


def without_a_gpu(start):
    """``start`` gets each kernel, and the arguments of its launcher."""
    triton.runtime.driver.set_active(AbsentGPU(90))
    stack = ExitStack()
    launcher = property(lambda kernel: lambda *arguments: start(kernel, arguments))
    stack.enter_context(mock.patch.multiple(CompiledKernel, _init_handles=lambda _: None, run=launcher))
    stack.enter_context(mock.patch.object(backend, "_device_refusals", _no_reasons))
    return stack


def step(rows=200, *, offset=0, window=False, bias=False, rate=0, turns=False, same=True, trains=True):
    """Return a forward and backward pass of 4 heads of 32, and the tensors that it is given."""
    heads = torch.empty(offset + rows * 384, dtype=torch.bfloat16)[offset:].view(rows, 4, 3, 32)
    table = torch.arange(240).view(2, 3, 40)
    queries, first = Sequences(table, gaps=True, complete=True), torch.zeros(2, 1, 40, dtype=torch.int64)
    pattern = Pattern(
        queries,
        queries if same else queries._replace(rows=table.clone()),
        *((first, first + 40) if window else (None, None)),
        torch.empty(2, 1, 4, 40, 40, requires_grad=True) if bias else None,
        Notes(memo={}),
    )
    options = Dropout(rate, torch.tensor(1)) if rate else None, torch.empty(2, 40, 32) if turns else None
    leaves, grad = [heads.requires_grad_(), *[pattern.bias] * bias], torch.empty_like(heads[:, :, 0])

    def run():
        output = backends.attend_projected("triton", heads, None, pattern, *options)
        return trains and torch.autograd.grad(output, leaves, grad)

    return run, [each for each in tree_leaves((heads, pattern[:5], options, grad)) if torch.is_tensor(each)]


def launched(run, given):
    """Every launch as plain values. An address is an offset in a given tensor, or else is numbered."""
    found, numbers, alive = [], {}, []

    def plain(part):
        if isinstance(part, tuple):
            return [plain(each) for each in part]
        if not hasattr(part, "data_ptr"):
            return part
        offsets = [(place, part.data_ptr() - each.data_ptr()) for place, each in enumerate(given)]
        inside = [(place, offset) for place, offset in offsets if 0 <= offset < given[place].nbytes]
        return inside[0] if inside else numbers.setdefault(part.data_ptr(), len(numbers))

    def start(kernel, arguments):
        found.append((kernel.hash, arguments[:3], plain(arguments[9:])))

    def keeping(self, key, tensors, first, real=replay.Form.launch):
        alive.append(tensors)  # or an address could be used twice
        real(self, key, tensors, first)

    with (
        without_a_gpu(start),
        mock.patch.object(replay.Form, "launch", keeping),
        mock.patch.object(launch, "run", wraps=launch.run) as built,
    ):
        run()
    return found, built.call_count


def check():
    everything = {"window": True, "bias": True, "turns": True}
    variants = [{}, {"same": False}, {"offset": 1}, everything | {"rate": 0.1}, everything | {"rate": 0.2}]
    for variant in variants:
        assert launched(*step(**variant))[1] >= 3, f"{variant} took another call's launch"
    replays = [launched(*step(rows=170, **variant)) for variant in variants]
    for variant, (replayed, built) in zip(variants, replays, strict=True):
        replay.FORMS.clear()
        expected, count = launched(*step(rows=170, **variant))
        assert (built, len(replayed)) == (0, count), variant
        assert replayed == expected, variant


def time():
    with without_a_gpu(lambda *_: None):
        for trains, launches in (False, 1), (True, 3):
            with torch.set_grad_enabled(trains):
                run, _ = step(window=True, turns=True, trains=trains)
                print(min(timeit.repeat(run, number=100, repeat=30)) * 1e4 / launches)


if __name__ == "__main__":
    time() if "--time" in sys.argv else check()
