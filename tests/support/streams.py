"""Feed a whole clip to ``step``, a few frames at a time."""

import math

import torch
from hypothesis import strategies as st

import axialformer as af


def pairs_within(pairs, frames, others):
    """The pairs of a slice of frames, as far as they read ``others`` that have come."""
    kept = (pairs.time >= frames.start) & (pairs.time < frames.stop) & (pairs.other < others)
    pairs = af.Pairs(*(None if column is None else column[kept] for column in pairs))
    return pairs._replace(time=pairs.time - frames.start)


def streamed(model, chunks, early, x, context=None, state=None, **inputs):
    """Feed frames in chunks, and each event with the first chunk that can read it, or all early."""
    batch, time = x.shape[:2]
    outputs, start = [], 0
    if context is not None:
        exist = inputs.get("mask", x.new_ones(1, 1, 1, dtype=torch.bool)).any(2)
        times = inputs.get("times", torch.arange(time, device=x.device)).expand(batch, time)
        times = times.double().where(exist, -math.inf)
        waiting = torch.ones_like(inputs["context_times"], dtype=torch.bool)
    for size in chunks:
        frames = slice(start, start + size)
        start += size
        new = {
            name: inputs[name] if inputs[name].shape[1] == 1 < time else inputs[name][:, frames]
            for name in ("mask", "key_mask", "pair_bias", "condition")
            if name in inputs
        }
        if "times" in inputs:
            new["times"] = inputs["times"][..., frames]
        for name in inputs.keys() & {"temporal_pairs", "spatial_pairs"}:
            new[name] = pairs_within(inputs[name], frames, start if name == "temporal_pairs" else math.inf)
        if context is not None:
            due = waiting & (early | (inputs["context_times"] <= times[:, :start].amax(1, keepdim=True)))
            waiting = waiting & ~due
            if due.any() or not outputs:
                readable = inputs.get("context_mask", due)
                readable = readable & (due if readable.dim() == 2 else due[..., None])
                new |= {
                    "context": context,
                    "context_mask": readable,
                    "context_times": inputs["context_times"],
                }
        y, state = model.step(x[:, frames], state, **new)
        outputs.append(y)
    return torch.cat(outputs, 1)


@st.composite
def chunkings(draw, time):
    chunks = []
    while sum(chunks) < time:
        chunks.append(min(draw(st.sampled_from([1, 1, 2, 3, 7])), time - sum(chunks)))
    return chunks
