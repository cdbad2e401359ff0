"""Take the route of CUDA tensors on any machine, and list what it asks of the GPU.

CPU tensors claim to be on a GPU, and may not meet the host's. This tests our side, not CUDA's kernels.
"""

import math
import os
import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cpu", 1)
HALVES = (torch.bfloat16, torch.float16)
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_FREE |= {"lift_fresh", "promote_types", "_assert_tensor_metadata"}
# These do not read their first argument.
_WRITES = {"copy_", "fill_", "zero_", "index_copy_", "index_put_"}
_WRITES |= {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Step(NamedTuple):
    name: str
    bytes: int  # of its inputs and outputs
    on_gpu: bool = True
    waits: bool = False


class Counts(NamedTuple):
    operators: int  # that the GPU runs, with the copies to and from it
    gigabytes: float
    waits: int
    host_operators: int


def _tensors(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, Tensor)]


def _bytes(*trees):
    """An axis that is broadcast counts once."""
    return sum(
        each.itemsize * math.prod(size for size, step in zip(each.shape, each.stride(), strict=True) if step)
        for each in _tensors(*trees)
    )


def _is(mark, tensor):
    return getattr(tensor.untyped_storage(), mark, False)


def _marked(mark, tree, value=True):
    for tensor in _tensors(tree):
        setattr(tensor.untyped_storage(), mark, value)
    return tree


def _allocated(operator, args, kwargs):
    def on(device):
        return lambda each: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=device)

    if operator._schema.is_mutable:
        return kwargs.get("out", args[0])
    args, kwargs = tree_map_only(Tensor, on("meta"), (args, kwargs))
    kwargs = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
    return tree_map_only(Tensor, on("cpu"), operator(*args, **kwargs))


def _varlen(query, key, value, query_offsets, key_offsets, most_queries, most_keys, causal, *_):
    """Flash attention's contract in plain maths. Past the last offset it writes nothing, so that is NaN."""
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in HALVES
    assert query.shape[2] % 8 == 0
    assert all(each.stride(2) == 1 and len(each) for each in (query, key, value))
    assert 0 < len(query_offsets) - 1 == len(key_offsets) - 1 <= 65_535
    for offsets, most in (query_offsets, most_queries), (key_offsets, most_keys):
        assert offsets.dtype == torch.int32
        assert offsets.is_contiguous()
        assert offsets.diff().max() <= most
    output = torch.full_like(query, math.nan)
    for asking, held, weights in _weights(query, key, query_offsets, key_offsets, causal):
        output[asking] = torch.einsum("hqk,khd->qhd", weights, value[held].float())
    return output, torch.empty(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


def _weights(query, key, query_offsets, key_offsets, causal):
    for asking, held in zip(*(pairwise(each.numpy()) for each in (query_offsets, key_offsets)), strict=True):
        asking, held = slice(*asking), slice(*held)
        logits = torch.einsum("qhd,khd->hqk", query[asking].float(), key[held].float())
        if causal:
            later = torch.ones(logits.shape[1:], dtype=torch.bool).triu(1 + logits.shape[2] - logits.shape[1])
            logits = logits.masked_fill(later, -math.inf)
        yield asking, held, (logits / query.shape[2] ** 0.5).softmax(2)


def _varlen_backward(gradient, query, key, value, _, __, query_offsets, key_offsets, *rest):
    grads = [torch.full_like(each, math.nan) for each in (query, key, value)]
    for asking, held, weights in _weights(query, key, query_offsets, key_offsets, rest[2]):
        pulls = torch.einsum("qhd,khd->hqk", gradient[asking].float(), value[held].float())
        pulls = weights * (pulls - (weights * pulls).sum(2, keepdim=True)) / query.shape[2] ** 0.5
        grads[0][asking] = torch.einsum("hqk,khd->qhd", pulls, key[held].float())
        grads[1][held] = torch.einsum("hqk,qhd->khd", pulls, query[asking].float())
        grads[2][held] = torch.einsum("hqk,qhd->khd", weights, gradient[asking].float())
    return tuple(grads)


_STAND_INS = {"_varlen_attn": _varlen, "_varlen_attn_backward": _varlen_backward}


class Trace(TorchDispatchMode):
    """Unless it ``computes``, whatever comes from a half-precision tensor is only allocated."""

    def __init__(self, computes):
        super().__init__()
        self.steps, self.computes, self.inside = [], computes, False

    def counts(self):
        launched = [step for step in self.steps if step.on_gpu]
        moved, waits = sum(step.bytes for step in launched), sum(step.waits for step in launched)
        return Counts(len(launched), moved / 1e9, waits, len(self.steps) - len(launched))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, inputs = operator.overloadpacket.__name__, _tensors(args, kwargs)
        if operator.is_view or self.inside:
            return operator(*args, **kwargs)
        if operator.namespace == "axialformer":  # follow it inside
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        there = [_is("on_gpu", each) for each in inputs if each.dim() or _is("on_gpu", each)]
        if len(set(there)) > 1 and torch._C._current_graph_task_id() < 0:  # autograd's own zeros are unmarked
            raise RuntimeError(f"{name} got tensors on two devices")
        sent = kwargs.get("device") == GPU
        on_gpu = any(there) or sent or kwargs.get("dtype") in HALVES
        waits = bool(_WAITS & set(operator.tags)) and on_gpu
        if name == "index":  # only a mask makes its shape depend on the data
            waits &= any(each.dtype == torch.bool for each in inputs[1:])
        if sent and inputs and not any(there):
            waits = not (kwargs.get("non_blocking") and _is("pinned", args[0]))
        if not self.computes and any(each.dtype in HALVES or _is("unknown", each) for each in inputs):
            assert not waits, f"{name} reads the tokens' values"
            result = _marked("unknown", _allocated(operator, args, kwargs))
        else:
            result = _STAND_INS.get(name, operator)(*args, **kwargs)
        if name == "scalar_tensor":
            return _marked("scalar", result)
        if on_gpu:  # torch makes a number into a tensor on its operands' device
            self.steps += [Step("scalar_tensor", 0) for each in inputs if _is("scalar", each)]
        if name not in _FREE:
            read = [each for each in inputs[name in _WRITES :] if each is not kwargs.get("out")]
            self.steps.append(Step(name, _bytes(read, result), on_gpu, waits))
        return _marked("on_gpu", result, on_gpu)

    @contextmanager
    def aside(self):
        before, self.inside = self.inside, True
        try:
            yield
        finally:
            self.inside = before


@contextmanager
def answering(question, answer):
    """Fix the answer of a function in ``plan.modes``, in every module that has imported it."""
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("axialformer.") and question in vars(module):
                patches.enter_context(patch.object(module, question, return_value=answer))
        yield


def _tensor_methods(trace):
    real_list, real_device = Tensor.tolist, Tensor.device

    def copied(tensor):
        with trace.aside():
            return tensor.clone()

    def waited(name, tensor):
        if _is("on_gpu", tensor) and not trace.inside:
            trace.steps.append(Step(name, _bytes(tensor), waits=True))
        return tensor

    return {
        "is_cuda": property(lambda self: _is("on_gpu", self)),
        "is_cpu": property(lambda self: not (_is("on_gpu", self) or self.is_meta)),
        "device": property(lambda self: GPU if _is("on_gpu", self) else real_device.__get__(self)),
        "cpu": lambda self: copied(waited("cpu", self)),
        "tolist": lambda self: real_list(waited("tolist", self)),
        "pin_memory": lambda self: _marked("pinned", copied(self)),
    }


def _kernels(trace):
    attention, cuda = F.scaled_dot_product_attention, torch.backends.cuda

    def aligning(query, key, value, mask=None, *rest, **options):
        if mask is not None and any(stride % 8 for stride in mask.stride()[:-1]):
            mask = F.pad(mask, (0, -mask.shape[-1] % 8))[..., : mask.shape[-1]]  # as torch does on a GPU
        return attention(query, key, value, mask, *rest, **options)

    def flashes(given):
        return cuda.flash_sdp_enabled() and given.query.dtype in HALVES

    yield patch.object(F, "scaled_dot_product_attention", aligning)
    yield patch.object(cuda, "can_use_flash_attention", flashes)
    yield patch.object(torch.cuda, "is_current_stream_capturing", lambda: False)
    yield patch.object(torch.cuda, "device_of", lambda _: ExitStack())
    if find_spec("triton"):
        from axialformer.backends.triton import launch

        def launched(kernel, grid, tiles, *arguments, run=launch.run):
            distinct = {(each.data_ptr(), each.shape): each for each in _tensors(arguments)}
            assert all(_is("on_gpu", each) for each in distinct.values())
            trace.steps.append(Step(kernel.__name__, _bytes(distinct)))
            if trace.computes:
                with trace.aside():
                    run(kernel, grid, tiles, *arguments)

        yield patch.object(launch, "run", launched)
        yield patch.dict(os.environ, TRITON_INTERPRET="1")


@contextmanager
def pretended_gpu(module, inputs, computes=True):
    """Put the module's tensors and the inputs on the GPU for a while, and yield the ``Trace``."""
    trace = Trace(computes)
    _marked("on_gpu", [list(module.parameters()), list(module.buffers()), inputs])
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(Tensor, **_tensor_methods(trace)))
        for each in (*_kernels(trace), answering("is_watched", False), trace):
            stack.enter_context(each)
        yield trace
