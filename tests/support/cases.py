"""Random modules with inputs for them, and the ways to run one."""

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

import axialformer as af
from tests.support.xformers_stand_in import xformers_anywhere

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = ("cpu" if DEVICE == "cpu" else "auto", "reference", "sdpa", "xformers", "triton")
KINDS = ("temporal", "spatial", "cross", "stack")
CONTEXT_DIM = 6
ROTARY = af.RotaryTime(min_period=1.5, max_period=40)


def running(backend):
    return xformers_anywhere() if backend == "xformers" else nullcontext()


def precision(backend):
    """The finest dtype that a back end runs, and the tolerance that goes with it."""
    return (torch.float32, 2e-4) if backend in ("cpu", "triton", "xformers") else (torch.float64, 1e-9)


def module_by_module(module):
    """A copy whose projections are hooked, so that no sublayer runs as one kernel."""
    module = copy.deepcopy(module)
    for part in module.modules():
        if isinstance(part, torch.nn.Linear | torch.nn.LayerNorm):
            part.register_forward_hook(lambda *_: None)
    return module


def on_backend(module, backend):
    module = copy.deepcopy(module)
    for part in module.modules():
        if hasattr(part, "backend"):
            part.backend = backend
    return module


LEARNT = ("x", "context", "pair_bias", "condition")


def cast(inputs, dtype, device=DEVICE):
    """Move the inputs, casting all but masks, clocks and indices."""

    def moved(name, value):
        if isinstance(value, af.Pairs):
            value = value.to(device)
            return value if value.features is None else value.with_features(value.features.to(dtype))
        return value.to(device, dtype if name in LEARNT else None)

    return {name: moved(name, value) for name, value in inputs.items()}


# Which axes of each argument run over what.
AXES = {
    "x": ("batch", "time", "agents"),
    "mask": ("batch", "time", "agents"),
    "key_mask": ("batch", "time", "agents"),
    "times": ("batch", "time"),
    "context": ("batch", "length", "agents"),
    "context_mask": ("batch", "length", "agents"),
    "context_times": ("batch", "length"),
    "pair_bias": ("batch", "time", "heads", "agents", "agents"),
}


def taken(inputs, axis, index):
    """Index every argument along an axis, except where it broadcasts."""
    result = {}
    for name, value in inputs.items():
        value = value[None] if name == "times" and value.dim() == 1 else value
        clock = name.endswith("times")
        for dim, each in enumerate(AXES[name][: value.dim() - (name == "context")]):
            spelt_out = name == "x" or (dim == 1 and (clock or name == "context"))
            if each == axis and (value.shape[dim] != 1 or spelt_out):
                value = value.index_select(dim, index)
        result[name] = value
    return result


def differentiate(function, module, inputs):
    """Return the output and the gradient of every input and parameter, by name."""
    inputs, sources = dict(inputs), {}
    for name, value in inputs.items():
        if name in LEARNT:
            inputs[name] = sources[name] = value.detach().requires_grad_()
        elif isinstance(value, af.Pairs) and value.features is not None:
            sources[name] = value.features.detach().requires_grad_()
            inputs[name] = value.with_features(sources[name])
    output, sources = function(**inputs), sources | dict(module.named_parameters())
    seed = torch.arange(output.numel(), dtype=torch.float64).sin().view(output.shape).to(output)
    gradients = torch.autograd.grad(output, list(sources.values()), seed)
    return {"output": output.detach(), **dict(zip(sources, gradients, strict=True))}


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(
        actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False, check_device=False
    )


@dataclass
class Case:
    module: torch.nn.Module  # in float64, like the inputs
    inputs: dict

    def __repr__(self):
        return f"Case({self.module}, {self.inputs})"

    def run(self, **changes):
        return self.module(**{**self.inputs, **changes})


@st.composite
def masks(draw, shape):
    """None, or a mask of any density that may be constant along some axes, or broadcast along them."""
    density = draw(st.sampled_from([0.6, None, 0.85, 0.3, None, 1.0, 0.0]))
    if density is None:
        return None
    mask = torch.rand([draw(st.sampled_from([size, size, size, 1])) for size in shape]) < density
    return mask.expand(shape).clone() if draw(st.booleans()) else mask


def windows(causal=False):
    reach = st.sampled_from([1, 0, 2.5, 4, math.inf])
    return (
        st.builds(af.Window, reach, st.just(0)) if causal else st.none() | st.builds(af.Window, reach, reach)
    )


def poisoned(values, keep):
    """Put rubbish wherever ``keep`` is False."""
    rubbish = [math.nan, math.inf, -math.inf, 0.0] if values.is_floating_point() else [0, -7, 2**30]
    rubbish = torch.tensor(rubbish, dtype=values.dtype)
    return values.where(
        keep, rubbish[torch.randint(len(rubbish), torch.broadcast_shapes(values.shape, keep.shape))]
    )


@st.composite
def cases(draw, kind, *, head_dim=4, longest=9, causal=False, large=False, pair_dim=None):
    """A module and its inputs, with NaN and inf in everything that is masked."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    heads = draw(st.sampled_from([2, 1]))
    dim = heads * head_dim
    batch, agents = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([3, 1, 2, 5]))
    time = draw(st.sampled_from([longest, *range(1, longest + 1)]))
    if large:  # past a tile of queries, a block of keys and a task's rows, along one axis or the other
        time, agents = draw(st.sampled_from([(64, 3), (65, 2), (97, 1), (200, 2), (2, 65), (3, 100)]))
    grid = (batch, time, agents)
    timed = {"window": draw(windows(causal)), "rotary": draw(st.sampled_from([None, ROTARY]))}
    crosses = kind == "cross" or (kind == "stack" and draw(st.sampled_from([True, True, False])))
    if kind == "stack":
        context = (
            {"context_dim": CONTEXT_DIM, "context_window": draw(st.none() | windows(causal))}
            if crosses
            else {}
        )
        depth, norm_first = draw(st.integers(1, 2)), draw(st.booleans())
        module = af.AxialTransformer(
            dim, heads, depth, ff_dim=8, norm_first=norm_first, pair_dim=pair_dim, **timed, **context
        )
    elif kind == "spatial":
        module = af.SpatialAttention(dim, heads, bias=draw(st.booleans()), pair_dim=pair_dim)
    elif kind == "temporal":
        module = af.TemporalAttention(dim, heads, pair_dim=pair_dim, **timed)
    else:
        module = af.CrossAttention(dim, heads, context_dim=CONTEXT_DIM, pair_dim=pair_dim, **timed)
    module.double().train(draw(st.booleans()))
    for parameter in module.parameters():  # tell the norms apart
        parameter.data += 0.1 * torch.randn_like(parameter)

    inputs = {"mask": draw(masks(grid))}
    present = torch.ones(grid, dtype=torch.bool) if inputs["mask"] is None else inputs["mask"].expand(grid)
    inputs["x"] = poisoned(torch.randn(*grid, dim, dtype=torch.float64), present[..., None])
    if kind != "cross":
        inputs["key_mask"] = draw(masks(grid))
    if kind in ("spatial", "stack") and draw(st.booleans()):
        shape = [draw(st.sampled_from([size, size, 1])) for size in (batch, time, heads, agents, agents)]
        bias = torch.randn(shape, dtype=torch.float64)
        bias = bias.masked_fill(torch.rand(shape) < draw(st.sampled_from([0, 0.4])), -math.inf)
        if draw(st.booleans()):
            bias = poisoned(bias, present[:, :, None, :, None] & present[:, :, None, None, :])
        inputs["pair_bias"] = bias

    clock = draw(st.sampled_from([torch.float64, torch.float32, torch.int64, None]))
    tick, start = (0.5, -2) if clock is not None and clock.is_floating_point else (1, 0)
    if kind != "spatial" and clock is not None:
        # Irregular, and with ties unless it will be streamed.
        times = (start + tick * torch.randint(int(causal), 4, (batch, time)).cumsum(1)).to(clock)
        inputs["times"] = times[0] if draw(st.booleans()) else poisoned(times, present.any(2))
    if crosses:
        length = draw(st.sampled_from([4, 64, 65, 100] if large else [4, 0, 1, 7]))
        readable = draw(masks((batch, length, agents) if draw(st.booleans()) else (batch, length)))
        inputs["context_mask"] = readable
        readable = torch.ones(batch, length, dtype=torch.bool) if readable is None else readable
        readable = (readable if readable.dim() == 3 else readable[..., None]).expand(batch, length, agents)
        keep = readable if draw(st.booleans()) else readable.any(2)
        inputs["context"] = poisoned(
            torch.randn(*keep.shape, CONTEXT_DIM, dtype=torch.float64), keep[..., None]
        )
        stamps = (start + tick * torch.randint(-1, 2 * time, (batch, length))).to(clock or torch.int64)
        inputs["context_times"] = poisoned(stamps, readable.any(2))
    return Case(module, {name: value for name, value in inputs.items() if value is not None})


def some_pairs(shape, share, pair_dim=None, dtype=torch.float64):
    """A share of all ``(batch, time, agent, other)``, in no order."""
    columns = (torch.rand(shape) < share).nonzero()
    features = None if pair_dim is None else torch.randn(len(columns), pair_dim, dtype=dtype)
    return af.Pairs(
        *[column.clone() for column in columns[torch.randperm(len(columns))].T.contiguous()], features
    )


@st.composite
def paired_cases(draw, kind, **options):
    """A case whose layers read listed pairs, with NaN in the features of absent tokens' pairs."""
    pair_dim = draw(st.sampled_from([5, None, 19]))
    case = draw(cases(kind, pair_dim=pair_dim, **options))
    grid = case.inputs["x"].shape[:3]
    present = case.inputs.get("mask", torch.tensor(True)).expand(grid)
    others = {"temporal": grid[1], "spatial": grid[2]}
    if "context" in case.inputs:
        others["context"] = case.inputs["context"].shape[1]
    for role in others if kind == "stack" else ["context" if kind == "cross" else kind]:
        if kind != "stack" or draw(st.sampled_from([True, True, False])):
            share = draw(st.sampled_from([0.6, 1, 0.2, 0]))
            pairs = some_pairs(
                (*grid, others[role]), share, draw(st.sampled_from([pair_dim, pair_dim, None]))
            )
            if pairs.features is not None:
                pairs = pairs.with_features(poisoned(pairs.features, present[pairs[:3]][:, None]))
            case.inputs[f"{role}_pairs" if kind == "stack" else "pairs"] = pairs
    return case
