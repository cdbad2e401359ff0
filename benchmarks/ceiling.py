"""The fastest matrix product that any library here reaches."""

import functools
from contextlib import closing

import torch
import torch.nn.functional as F

from benchmarks.contenders import onnx_call
from benchmarks.racing import Worker, seconds_per_call, settle
from benchmarks.workloads import DEVICE, sized

_LARGE = 8192 if DEVICE == "cuda" else sized(1536)
# Rows, inputs and outputs: a large product, and those of a stack on one clip and on what fits in a cache.
_SIZES = [
    (_LARGE,) * 3,
    *((sized(rows), *sizes) for rows in (6900, 1024) for sizes in ((128, 384), (128, 512), (512, 128))),
]


def _matmul(x, weight):
    return functools.partial(F.linear, x, weight)


def _convolution(x, weight):
    image = x[None, None].permute(0, 3, 1, 2)  # channels last, with no copy
    # conv2d would not choose oneDNN on one thread.
    return lambda: torch.mkldnn_convolution(image, weight[..., None, None], None, (0, 0), (1, 1), (1, 1), 1)


def _onnx(x, weight):
    from onnx import TensorProto, helper, numpy_helper

    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    constant = numpy_helper.from_array(weight.T.numpy(), "weight")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weight"], ["y"])], "product", *ends, [constant]
    )
    return onnx_call(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)]), {"x": x}
    )


def _rate(product, dtype, rows, inputs, outputs):
    call = product(*(torch.randn(size, inputs, dtype=dtype, device=DEVICE) for size in (rows, outputs)))
    settle()
    return 2 * rows * inputs * outputs / min(seconds_per_call(call, 1) for _ in range(15))


def _rates(_, dtype, threads):
    torch.set_num_threads(threads)
    products = {"matmul": _matmul}
    onednn = DEVICE == "cpu" and torch.backends.mkldnn.is_available()
    if onednn and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        products["oneDNN's 1x1 convolution"] = _convolution
    if DEVICE == "cpu" and dtype == torch.float32:
        products["ONNX Runtime"] = _onnx
    return {name: max(_rate(each, dtype, *sizes) for sizes in _SIZES) for name, each in products.items()}


@functools.cache
def rates(dtype, threads):
    """Each library's best FLOP/s, over all the sizes."""
    with closing(Worker(tuple)) as worker:
        return worker.ask(_rates, dtype, threads)


def ceiling(dtype, threads):
    """Half precision may be computed in float32, so its ceiling is no lower."""
    return max(rate for each in {dtype, torch.float32} for rate in rates(each, threads).values())
