"""What must not matter: the order of agents and events, padding, batch neighbours, the clock's origin."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cases import (
    BACKENDS,
    DEVICE,
    KINDS,
    assert_close,
    cases,
    cast,
    on_backend,
    precision,
    running,
    taken,
)


def over_everything(kinds=KINDS):
    """Run ``check(run, inputs)`` on random cases, on every back end."""

    def decorate(check):
        @pytest.mark.parametrize("backend", BACKENDS)
        def test(backend):
            slow = backend == "triton"
            if slow:
                pytest.importorskip("triton")
            dtype, tolerance = precision(backend)

            @settings(max_examples=5 if slow else settings().max_examples)
            @given(
                st.one_of([cases(kind, head_dim=16, longest=3 if slow else 9) for kind in kinds]),
            )
            def run_case(case):
                module = on_backend(case.module, backend).to(DEVICE, dtype)
                with running(backend), torch.no_grad():
                    assert_close(
                        *check(lambda inputs: module(**cast(inputs, dtype)).cpu(), case.inputs), tolerance
                    )

            run_case()

        return test

    return decorate


@over_everything()
def test_permuting_agents_permutes_the_output(run, inputs):
    order = torch.randperm(inputs["x"].shape[2])
    return run(taken(inputs, "agents", order)), run(inputs)[:, :, order]


@over_everything(["cross", "stack"])
def test_the_order_of_events_does_not_matter(run, inputs):
    length = inputs["context"].shape[1] if "context" in inputs else 0
    return run(taken(inputs, "length", torch.randperm(length))), run(inputs)


@over_everything()
def test_batch_neighbours_do_not_matter(run, inputs):
    last = torch.tensor([len(inputs["x"]) - 1])
    return run(taken(inputs, "batch", last)), run(inputs)[last]


@over_everything()
def test_padding_does_not_matter(run, inputs):
    batch, time, agents, _ = inputs["x"].shape
    padded = {**inputs, "mask": inputs.get("mask", torch.tensor(True)).expand(batch, time, agents)}
    for axis, size in (("time", time), ("agents", agents)):
        padded = taken(padded, axis, torch.arange(size + 2) % size)
    padded["mask"] = padded["mask"].expand(batch, time + 2, agents + 2).clone()
    padded["mask"][:, time:] = padded["mask"][:, :, agents:] = False
    padded["x"] = padded["x"].where(padded["mask"][..., None], math.nan)
    length = inputs["context"].shape[1] if "context" in inputs else 0
    if length:
        padded = taken(padded, "length", torch.arange(length + 1) % length)
        readable = padded.get("context_mask", torch.ones(1, 1, dtype=torch.bool))
        real = torch.arange(length + 1) < length
        padded["context_mask"] = readable & (real if readable.dim() == 2 else real[:, None])
        padded["context"][:, length:] = math.nan
    return run(padded), torch.nn.functional.pad(run(inputs), (0, 0, 0, 2, 0, 2))


@over_everything(["temporal", "cross", "stack"])
def test_shifting_every_clock_changes_nothing(run, inputs):
    inputs = {"times": torch.arange(inputs["x"].shape[1]), **inputs}
    clocks = {name: value for name, value in inputs.items() if name.endswith("times")}
    integer = not any(value.is_floating_point() for value in clocks.values())
    shifted = {
        name: value + 1_700_000_000 * 10**9 if integer else value.double() + 4096
        for name, value in clocks.items()
    }
    return run({**inputs, **shifted}), run(inputs)
