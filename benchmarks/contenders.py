"""From a contender's name to the call that is timed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.workloads import SMOKE, inference, training

COMPILER = "eager" if SMOKE else "inductor"
# Opset 23 keeps attention as one operator, and 20 leaves its products to the runtime's optimiser.
OPSETS = {"ONNX Runtime, opset 20": 20, "ONNX Runtime, opset 23": 23}

PEERS: dict[str, type] = {
    "stock": peers.Stock,
    "stock, eval mode": peers.Stock,
    "stock, compiled": peers.Stock,
    "SDPA": peers.Sdpa,
    "SDPA, compiled": peers.Sdpa,
    "SDPA with a window": peers.Timed,
    "SDPA with a window, compiled": peers.Timed,
    "FlexAttention with a window, compiled": peers.TimedFlex,
    "xformers with a window": peers.TimedXformers,
    **dict.fromkeys(OPSETS, peers.Sdpa),
    "x-transformers": peers.XTransformers,
    "axial-attention": peers.AxialAttention,
    "FlexAttention, compiled": peers.Flex,
    "xformers": peers.Xformers,
}


def onnx_call(model: Any, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    """Run an ONNX model on as many threads as torch has. They spin within a run, and stop at its end."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    arrays = {name: value.numpy() for name, value in inputs.items()}
    session.run(None, arrays)  # it plans its memory from a first run
    return lambda: torch.from_numpy(session.run(None, arrays)[0])


def timed_call(
    name: str, module: nn.Module, inputs: dict[str, Tensor], trains: bool, compiler: str = COMPILER
) -> Callable[[], Any]:
    compiles = name.endswith("compiled")
    torch.manual_seed(1)  # every contender gets the same output gradient
    function = (training if trains else inference)(
        torch.compile(module, fullgraph=True, backend=compiler) if compiles else module, inputs
    )
    if compiles:
        function()
    return function


def ready(name: str, ours: nn.Module, trains: bool) -> nn.Module:
    """Our module as it is, or rebuilt on the peer of this name."""
    module = peers.Peer(ours, PEERS[name]) if name in PEERS else ours
    # nn.MultiheadAttention is faster in train mode, where with no dropout it computes the same.
    return module.train(trains or name in ("stock", "stock, compiled"))


def contender(
    name: str, ours: nn.Module, inputs: dict[str, Tensor], trains: bool, compiler: str = COMPILER
) -> Callable[[], Any]:
    module = ready(name, ours, trains)
    if name in OPSETS:
        exported = torch.onnx.export(module, (), kwargs=inputs, opset_version=OPSETS[name], verbose=False)
        return onnx_call(exported.model_proto, inputs)
    return timed_call(name, module, inputs, trains, compiler)
