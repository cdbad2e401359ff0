"""What training stores and recomputes, and what absent tokens cost."""

import copy
import threading

import pytest
import torch

import axialformer as af
from tests.support.cases import ROTARY, assert_close, differentiate, module_by_module, running
from tests.support.parts import LowRank, example, stack
from tests.support.watching import Watch, saved_bytes


@pytest.mark.parametrize("backend", ["auto", "sdpa", "xformers"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_checkpointing_keeps_the_gradients(backend, dropout):
    options = {"context_dim": 4, "window": af.Window(3, 1), "rotary": ROTARY, "dropout": dropout}
    model = af.AxialTransformer(16, 2, 2, backend=backend, **options)
    checkpointed = af.AxialTransformer(16, 2, 2, backend=backend, checkpoint=True, **options)
    checkpointed.load_state_dict(model.state_dict())
    inputs = {
        "x": torch.randn(2, 7, 3, 16),
        "mask": torch.rand(2, 7, 3) < 0.7,
        "context": torch.randn(2, 3, 4),
        "context_times": torch.randint(7, (2, 3)),
        "pair_bias": torch.randn(2, 7, 1, 3, 3),
    }
    if backend == "xformers" and torch.cuda.is_available():
        model, checkpointed, inputs = (
            model.cuda(),
            checkpointed.cuda(),
            {k: v.cuda() for k, v in inputs.items()},
        )

    def results(module):
        torch.manual_seed(1)
        return differentiate(module, module, inputs)

    with running(backend):
        assert_close(results(checkpointed), results(model), 1e-5)
        assert saved_bytes(lambda: checkpointed(**inputs)) < saved_bytes(lambda: model(**inputs)) / 3


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
def test_gradients_under_dropout_match_finite_differences(backend):
    model = af.AxialTransformer(4, 1, 1, window=af.Window(2, 2), dropout=0.3, backend=backend).double()
    mask = torch.rand(1, 8, 3) < 0.8

    def seeded(x):
        torch.manual_seed(1)
        return model(x, mask=mask)

    assert torch.autograd.gradcheck(seeded, torch.randn(1, 8, 3, 4).double().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
@pytest.mark.parametrize(
    "options", [{}, {"dropout": 0.1}, {"window": af.CAUSAL}], ids=["plain", "dropout", "causal"]
)
def test_what_is_saved_for_backward_grows_linearly_in_time(backend, options):
    model = af.AxialTransformer(8, 2, 1, backend=backend, **options)

    def saved(time):
        bias = torch.randn(1, time, 1, 2, 2, requires_grad=True)
        return saved_bytes(lambda: model(torch.randn(1, time, 2, 8), pair_bias=bias))

    assert saved(800) <= 4 * saved(200)


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
@pytest.mark.parametrize("variant", ["plain", "hooked", "adapted", "compiled"])
def test_absent_tokens_are_not_computed(backend, variant):
    model = af.AxialTransformer(16, 2, 1, context_dim=16, backend=backend)
    x, mask, rows = torch.randn(4, 50, 20, 16), torch.rand(4, 50, 20) < 0.25, []
    if variant == "hooked":
        model = module_by_module(model)
    if variant == "adapted":
        model.blocks[0].temporal.qkv_proj = LowRank(model.blocks[0].temporal.qkv_proj)

    def watching(graph, _=None):
        def run(*inputs):
            with Watch() as watched:
                result = graph(*inputs)
            rows.extend(shape[0] for name, shape in watched.shapes if name in ("addmm", "mm", "cpu_sublayer"))
            return result

        return run

    def call(x):
        return model(x, x[:, :5, 0], mask=mask)

    torch.compiler.reset()
    with torch.no_grad():
        (torch.compile(call, fullgraph=True, backend=watching) if variant == "compiled" else watching(call))(
            x
        )
    assert max(rows) == mask.sum()


@pytest.mark.parametrize("masked", [False, True])
def test_inference_leaves_its_inputs_alone(masked):
    inputs = {"x": torch.randn(2, 9, 3, 8), "mask": torch.rand(2, 9, 3) < (0.7 if masked else 1)}
    before = copy.deepcopy(inputs)
    modules = [
        af.AxialTransformer(8, 2, 2),
        af.SpatialAttention(8, 2),
        af.AxialBlock(8, feed_forward=torch.nn.ReLU(True)),
    ]
    with torch.no_grad():
        for module in modules:
            module(**inputs)
    assert_close(inputs, before, 0)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_recomputing_uses_the_weights_and_mode_of_forward(checkpoint):
    model, other = (af.AxialTransformer(8, 2, 1, dropout=0.2, checkpoint=checkpoint) for _ in range(2))
    for each in (model, other):
        each.blocks[0].feed_forward.insert(2, torch.nn.Dropout(0.5))

    def borrowing(x):
        y = torch.func.functional_call(model, dict(other.named_parameters()), x)
        model.eval()
        return y

    inputs, results = {"x": torch.randn(2, 5, 3, 8)}, []
    for function in (borrowing, other):
        torch.manual_seed(1)
        results.append(differentiate(function, other, inputs))
    assert_close(*results, 1e-6)
    assert not model.blocks[0].training


@pytest.mark.parametrize("checkpoint", [False, True])
def test_changing_a_weight_before_backward_is_an_error(checkpoint):
    model = af.AxialTransformer(8, 2, 1, checkpoint=checkpoint)
    y = model(torch.randn(2, 5, 3, 8))
    with torch.no_grad():
        model.blocks[0].feed_forward[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"in ?place"):
        y.sum().backward()


@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_gradients_do_not_degrade_with_many_tokens(autocast):
    layer = af.CrossAttention(8, 1)
    x, context = torch.randn(1, 2000, 3, 8), torch.randn(1, 3, 8)
    expected = torch.autograd.grad(layer(x, context).sum(), list(layer.parameters()))
    if not autocast:
        layer, x, context = layer.bfloat16(), x.bfloat16(), context.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        y = layer(x, context)
    for actual, wanted in zip(torch.autograd.grad(y.sum(), list(layer.parameters())), expected, strict=True):
        assert (actual - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_draws_alike_with_and_without_autograd(autocast):
    model, x = af.AxialTransformer(8, 2, 1, dropout=0.3), torch.randn(2, 6, 3, 8)
    outputs = []
    for recording in (False, True):
        torch.manual_seed(1)
        with torch.set_grad_enabled(recording), torch.autocast("cpu", enabled=autocast):
            outputs.append(model(x))
    assert_close(*outputs, 0.02)


@pytest.mark.parametrize("variant", ["auto", "sdpa", "hooked"])
def test_half_precision_norms_get_their_gradient_over_many_tokens(variant):
    exact = af.AxialTransformer(8, 2, 1, backend="sdpa" if variant == "sdpa" else "auto")
    x = torch.randn(40, 30, 23, 8)
    rough = (module_by_module(exact) if variant == "hooked" else copy.deepcopy(exact)).bfloat16()
    exact(x).square().mean().backward()
    rough(x.bfloat16()).float().square().mean().backward()
    assert (rough.norm.weight.grad - exact.norm.weight.grad).norm() < 0.03 * exact.norm.weight.grad.norm()


@pytest.mark.parametrize("backend", ["auto", "sdpa", "reference"])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_dropout_and_a_thread_that_draws_leave_each_other_alone(backend, checkpoint):
    model = af.AxialTransformer(8, 2, 2, dropout=0.3, checkpoint=checkpoint, backend=backend)
    x, drawn, done = torch.randn(1, 200, 3, 8, requires_grad=True), [], threading.Event()

    def draw():
        while not done.wait(1e-4):
            drawn.append(int(torch.randint(2**62, ())))

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(5):
            y = model(x)
            first, second = (torch.autograd.grad(y[..., 0].sum(), x, retain_graph=True) for _ in range(2))
            assert_close(first, second, 0)
    finally:
        done.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 5


@pytest.mark.parametrize("name", ["times", "mask", "key_mask", "pair_bias", "context", "context_times"])
@pytest.mark.parametrize("hooked", [False, True])
def test_overwriting_an_input_before_a_checkpointed_backward_is_an_error(name, hooked):
    model, inputs = stack(checkpoint=True), example()
    if hooked:
        model.blocks[0].register_forward_hook(lambda *_: None)
    y = model(**inputs)
    inputs[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("frames", [4, 400])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_weights_may_step_as_their_gradients_arrive_or_be_frozen_for_forward_alone(frames, checkpoint):
    model = af.AxialTransformer(8, 2, 2, checkpoint=checkpoint)
    x = torch.randn(1, frames, 23, 8, requires_grad=True)
    expected = torch.autograd.grad(model(x)[..., 0].mean(), [x, *model.parameters()])

    y = model.requires_grad_(False)(x)
    model.requires_grad_(True)
    assert_close(torch.autograd.grad(y[..., 0].mean(), x)[0], expected[0], 1e-6)

    def descend(weight):
        with torch.no_grad():
            weight -= weight.grad

    stepped = [weight - gradient for weight, gradient in zip(model.parameters(), expected[1:], strict=True)]
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(descend)
    model(x)[..., 0].mean().backward()
    assert_close(list(model.parameters()), stepped, 1e-6)


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
def test_dropout_follows_the_mode_and_the_seed(backend):
    model, x = af.AxialTransformer(8, 2, 1, dropout=0.3, backend=backend), torch.randn(2, 5, 3, 8)
    plain = af.AxialTransformer(8, 2, 1, backend=backend)
    plain.load_state_dict(model.state_dict())

    def seeded(seed):
        torch.manual_seed(seed)
        return model(x)

    assert torch.equal(seeded(1), seeded(1))
    assert not torch.equal(seeded(1), seeded(2))
    assert torch.equal(model.eval()(x), plain(x))
