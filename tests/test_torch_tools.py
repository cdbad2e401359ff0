"""Hooks, replaced modules and PyTorch's own tools all see an ordinary module."""

import copy
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.autograd import forward_ad

import axialformer as af
from tests.support.cases import assert_close, differentiate, on_backend, taken
from tests.support.parts import LowRank, example, stack


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hook_on_any_module_fires_once_on_the_grid_or_on_rows(streaming):
    model, inputs = stack(), example()
    expected, present = model(**inputs), int(inputs["mask"].sum())
    for name, module in model.named_modules():
        if name == "blocks" or name.endswith("rotary"):
            continue
        shapes = []
        handle = module.register_forward_hook(lambda _, __, y, shapes=shapes: shapes.append(y.shape[:-1]))
        assert_close(model.step(state=None, **inputs)[0] if streaming else model(**inputs), expected, 1e-5)
        handle.remove()
        on_grid = type(module).__module__.startswith("axialformer.")
        assert shapes == [(2, 5, 3) if on_grid else (8,) if name.endswith(".kv_proj") else (present,)], name


def test_a_hooked_rotation_is_called():
    model, inputs = stack(), example()
    unrotated = copy.deepcopy(model)
    unrotated.blocks[0].temporal.rotary = unrotated.blocks[0].cross.rotary = None
    expected = model(**inputs)
    rotaries = {model.blocks[0].temporal.rotary, model.blocks[0].cross.rotary}
    for result, wanted in ((lambda x, y: y, expected), (lambda x, y: x[0], unrotated(**inputs))):
        handles = [
            each.register_forward_hook(lambda _, x, y, result=result: result(x, y)) for each in rotaries
        ]
        assert_close(model(**inputs), wanted, 1e-5)
        for handle in handles:
            handle.remove()


def test_blocks_and_layers_run_through_their_own_forward():
    model, called = stack(), []
    kinds = (af.AxialBlock, af.TemporalAttention, af.SpatialAttention, af.CrossAttention)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward":
            called.append(type(frame.f_locals.get("self")))

    sys.setprofile(note)
    try:
        model(**example())
        model.step(state=None, **example())
    finally:
        sys.setprofile(None)
    assert [kind for kind in called if kind in kinds] == [*kinds, *kinds]


@pytest.mark.parametrize("norm_first", [True, False])
def test_your_own_norms_and_feed_forwards_get_rows(norm_first):
    model, inputs = stack(norm_first=norm_first), example()
    block = model.blocks[0]
    block.temporal_norm, block.cross_norm = nn.RMSNorm(8), nn.LayerNorm(8, bias=False)
    block.feed_forward[1] = nn.GELU("tanh")
    exact = on_backend(model, "reference")
    assert_close(differentiate(model, model, inputs), differentiate(exact, exact, inputs), 1e-4)


def test_quantised_projections_are_used():
    model, inputs = stack().eval(), example()
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert 1e-4 < (quantised(**inputs) - model(**inputs)).abs().max() < 0.3
    assert not any(type(module) is nn.Linear for module in quantised.modules())


def test_torchinfo_counts_each_parameter_once():
    torchinfo = pytest.importorskip("torchinfo")
    model = stack(depth=2)
    summary = torchinfo.summary(model, input_data=example(), verbose=0)
    assert summary.total_params == sum(weight.numel() for weight in model.parameters())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_follows_a_new_clock_and_mask():
    model, other = stack().eval(), example()
    model.requires_grad_(False)

    def positional(*values):
        return model(**dict(zip(other, values, strict=True)))

    traced = torch.jit.trace(positional, tuple(example().values()), check_trace=False)
    assert_close(traced(*other.values()), model(**other), 1e-4)


def test_ragged_batches_stay_under_the_recompile_limit():
    torch.compiler.reset()
    model = stack()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    for number in range(30):
        sizes = [1, 2, 5][number % 3], 2 + 7 * number, 2 + number % 9, [3, 0, 1, 80, 7][number % 5]
        inputs = example(*sizes)
        inputs["mask"] &= number != 20
        assert_close(compiled(**inputs), model(**inputs), 1e-4)


def test_a_hook_can_ask_a_layer_in_a_stack_for_its_weights():
    model, inputs, weights = stack(), example(), []
    model.blocks[0].cross.register_forward_pre_hook(
        lambda layer, args, kwargs: weights.append(layer.attention_weights(*args, **kwargs)), with_kwargs=True
    )
    model(**inputs)
    assert [each.shape for each in weights] == [(2, 3, 2, 5, 4)]


@pytest.mark.parametrize("streaming", [False, True])
def test_replaced_projections_are_called(streaming):
    model, inputs = stack(), example()
    merged = copy.deepcopy(model)
    for name, linear in merged.named_modules():
        if isinstance(linear, nn.Linear):
            adapter = LowRank(model.get_submodule(name))
            model.set_submodule(name, adapter)
            linear.weight.data += adapter.up.weight @ adapter.down.weight
    actual = model.step(state=None, **inputs)[0] if streaming else model(**inputs)
    assert_close(actual, merged(**inputs), 1e-4)


def test_a_block_takes_parts_of_your_own():
    class Pool(nn.Module):
        def forward(self, x, *, mask):
            return (x.sum(2, keepdim=True) / mask.sum(2)[..., None, None]).expand_as(
                x
            )  # NaN in an empty frame

    inputs = example()
    block = af.AxialBlock(8, spatial=Pool())
    x, present = inputs["x"].nan_to_num(0), inputs["mask"][..., None]
    pooled = (block.spatial_norm(x) * present).sum(2, keepdim=True) / present.sum(2, keepdim=True).clamp(
        min=1
    )
    assert_close(block(inputs["x"], mask=inputs["mask"]), (x + pooled) * present, 1e-6)
    with pytest.raises(TypeError, match="cannot stream: Pool has its own forward"):
        af.AxialBlock(8, temporal=Pool()).step(x, None)


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
@pytest.mark.parametrize("windowed", [False, True])
def test_one_compiled_graph_serves_every_size(windowed, backend):
    torch.compiler.reset()
    model = stack(windowed, checkpoint=windowed, backend=backend)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, sizes in enumerate([(3, 5, 4, 7), (2, 20, 3, 2), (4, 11, 9, 4), (2, 90, 23, 70)]):
        inputs = example(*sizes)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(differentiate(compiled, model, inputs), differentiate(model, model, inputs), 2e-3)
    if windowed:
        with pytest.raises(ValueError, match="earlier than a frame before it"):
            compiled(**{**inputs, "times": -inputs["times"], "x": inputs["x"].requires_grad_()})


def test_inductor_trains_with_windows_and_dropout():
    layer = af.TemporalAttention(8, 2, window=af.Window(1.5, 0), dropout=1e-9)
    inputs = {name: value for name, value in example().items() if name in ("x", "mask", "times")}
    actual = differentiate(torch.compile(layer, fullgraph=True), layer, inputs)
    assert_close(actual, differentiate(layer, layer, inputs), 1e-5)


@pytest.mark.parametrize("windowed", [False, True])
def test_an_exported_program_runs_at_other_sizes(windowed):
    model, inputs = stack(windowed).eval(), example()
    free = torch.export.Dim.AUTO
    dynamic = {name: dict.fromkeys(range(value.dim()), free) for name, value in inputs.items()}
    exported = torch.export.export(model, (), inputs, dynamic_shapes=dynamic).module()
    other = example(3, 70, 24, 9)
    assert_close(exported(**other), model(**other), 1e-4)
    shuffled = taken(other, "time", order := torch.randperm(70))  # it cannot refuse, so it must be right
    assert_close(exported(**shuffled), model(**other)[:, order], 1e-4)


@pytest.mark.parametrize("windowed", [False, True])
def test_onnx_runs_at_other_sizes_with_empty_rows(windowed, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, inputs = stack(windowed).eval(), example(2, 5, 3)
    dynamic = {
        name: dict.fromkeys(range(value.dim()), torch.export.Dim.AUTO) for name, value in inputs.items()
    }
    torch.onnx.export(
        model, (), tmp_path / "model.onnx", kwargs=inputs, dynamic_shapes=dynamic, verbose=False
    )
    other = example(3, 7, 4, 6)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {each.name: other[each.name].numpy() for each in session.get_inputs()})
    assert_close(torch.from_numpy(actual), model(**other), 1e-4)


def test_a_transform_downstream_does_not_disturb_a_large_input():
    model, x = af.AxialTransformer(8, 2, 1), torch.randn(2, 5, 3, 8)
    gradient = torch.func.grad(lambda weight: (model(x) @ weight).sum())(torch.ones(8))
    assert_close(gradient, model(x).sum((0, 1, 2)), 1e-5)


@pytest.mark.parametrize("windowed", [False, True])
def test_per_sample_gradients_with_torch_func(windowed):
    model, inputs = stack(windowed, backend="reference"), example()
    parameters = dict(model.named_parameters())

    def loss(parameters, clip):
        batch = {name: value[None] for name, value in clip.items()}
        return torch.func.functional_call(model, parameters, (), batch)[..., 0].sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, inputs)
    expected = torch.autograd.grad(model(**inputs)[..., 0].sum(), list(parameters.values()))
    assert_close([each.sum(0) for each in per_sample.values()], list(expected), 1e-4)


def test_copies_pickles_and_the_meta_device():
    model, inputs = stack(), example()
    with torch.device("meta"):
        hollow = stack()
    assert hollow(**{name: value.to("meta") for name, value in inputs.items()}).shape == (2, 5, 3, 8)
    hollow.to_empty(device="cpu").load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), hollow):
        assert torch.equal(twin(**inputs), model(**inputs))


def test_safetensors_round_trip(tmp_path):
    def build():  # safetensors refuses shared or strided weights, and every layer here shares one rotary
        return nn.ModuleList([stack(depth=2), af.TimestampEncoding(8)])

    saved, loaded, inputs = build(), build(), example()
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(loaded[0](**inputs), saved[0](**inputs))


def test_importing_loads_no_compiler():
    code = (
        "import sys, torch; before = set(sys.modules); import axialformer; new = set(sys.modules) - before;"
        "print(sorted(new & {'triton', 'xformers', 'torch._dynamo', 'numba', 'llvmlite'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_second_derivatives_work_on_the_reference_and_are_refused_on_our_kernels():
    x = torch.randn(1, 3, 2, 8, requires_grad=True)
    exact = af.AxialTransformer(8, 2, 1, backend="reference").double()
    assert torch.autograd.gradgradcheck(exact, x.double(), fast_mode=True)
    (gradient,) = torch.autograd.grad(af.AxialTransformer(8, 2, 1)(x)[..., 0].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r'second derivative.*backend="reference"'):
        (gradient.square().sum() + x.sum()).backward()


def test_forward_mode_is_never_dropped():
    model, x = af.AxialTransformer(8, 2, 1).requires_grad_(False), torch.randn(1, 3, 2, 8)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        assert forward_ad.unpack_dual(on_backend(model, "reference")(dual)).tangent.any()
        with pytest.raises(NotImplementedError, match="forward AD"):
            model(dual)


def test_sparse_weights_and_masks_from_inference_mode_work():
    model, inputs = stack(checkpoint=True), example()
    expected, narrow = model(**inputs), model.blocks[0].feed_forward[2]
    with torch.inference_mode():
        made = {name: inputs[name].clone() for name in ("mask", "times")}
    model(**inputs | made).sum().backward()
    narrow.weight = nn.Parameter(narrow.weight.detach().to_sparse_csr())
    with torch.no_grad():
        assert_close(model(**inputs), expected, 1e-5)
