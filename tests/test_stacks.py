"""Stacks of one's own, other norms, conditions, and blocks copied from torch."""

import copy
from functools import partial

import pytest
import torch
from einops import rearrange, repeat
from torch import nn

import axialformer as af
from tests.support import oracle
from tests.support.cases import assert_close, cast, differentiate, poisoned
from tests.support.parts import example, stack
from tests.support.streams import streamed
from tests.support.watching import Watch


def own_stack(norm_first=True, **options):
    """A feed-forward after every attention, in another order, with a condition."""
    layers = {
        "cross": af.CrossAttention(8, 2, context_dim=6, window=af.CAUSAL),
        "spatial": af.SpatialAttention(8, 2),
        "temporal": af.TemporalAttention(8, 2, window=af.Window(1.5, 0)),
    }
    blocks = [
        af.AxialBlock(
            8,
            **{name: layer},
            feed_forward=nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8)),
            norm=nn.RMSNorm if name == "spatial" else nn.LayerNorm,
            condition_dim=None if name == "cross" else 5,
            norm_first=norm_first,
        )
        for name, layer in layers.items()
    ]
    model = af.AxialStack(blocks, norm=nn.LayerNorm(8), **options)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def conditioned(shape=(2, 1, 1), **sizes):
    inputs = example(**sizes)
    used = (
        inputs["mask"].any([axis for axis in range(3) if shape[axis] == 1], keepdim=True)
        if 1 in shape
        else inputs["mask"]
    )
    return inputs | {"condition": poisoned(torch.randn(*shape, 5), used[..., None])}


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 1), (2, 5, 1), (2, 1, 3), (2, 5, 3)])
@pytest.mark.parametrize("options", [{}, {"checkpoint": True}, {"norm_first": False}], ids=str)
def test_outputs_gradients_and_streams(shape, options):
    model, inputs = own_stack(**options), conditioned(shape)
    exact = copy.deepcopy(model).double()
    exact.blocks[1].spatial_norm.eps = exact.blocks[1].feed_forward_norm.eps = torch.finfo().eps
    expected = differentiate(partial(oracle.forward, exact), exact, cast(inputs, torch.float64, "cpu"))
    assert_close(differentiate(model, model, inputs), expected, 2e-4)
    assert_close(streamed(model.eval(), [2, 1, 2], False, **inputs), expected["output"], 1e-4)


def test_compiled_and_exported():
    torch.compiler.reset()
    model, inputs = own_stack(), conditioned()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(differentiate(compiled, model, inputs), differentiate(model, model, inputs), 1e-4)
    exported, other = torch.export.export(model, (), inputs).module(), conditioned()
    assert_close(exported(**other), model(**other), 1e-4)


def test_a_new_conditioned_block_is_the_identity_and_learns():
    block = af.AxialTransformer(8, 2, 1, context_dim=6, condition_dim=5).blocks[0]
    inputs = conditioned()
    results = differentiate(block, block, inputs)
    assert torch.equal(results["output"], inputs["x"].nan_to_num())
    assert results["temporal_condition.weight"].any()


def test_a_condition_is_projected_once_and_tokens_are_packed_once():
    model, inputs, rows = own_stack(), conditioned(time=30), []
    model.blocks[1].spatial_condition.register_forward_hook(lambda _, __, y: rows.append(len(y)))
    with Watch() as watched:
        model(**inputs)
    assert rows == [2]
    assert [shape for name, shape in watched.shapes if name == "nonzero"].count(
        (int(inputs["mask"].sum()), 1)
    ) == 1


def test_a_stack_takes_a_block_that_is_not_ours():
    class Reversed(nn.Module):
        def forward(self, x, *, mask):
            return x.flip(3) + mask[..., None]

    block, x, mask = (
        af.AxialBlock(8, spatial=af.SpatialAttention(8, 2)),
        torch.randn(1, 4, 3, 8),
        torch.rand(1, 4, 3) < 0.7,
    )
    assert_close(af.AxialStack([Reversed(), block])(x, mask=mask), block(x.flip(3) + 1, mask=mask), 1e-5)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: own_stack()(**example()), "condition is needed, because a block has condition_dim=5"),
        (
            lambda: own_stack()(**example(), condition=torch.ones(2, 5)),
            r"condition must have shape .*got \(2, 5\)",
        ),
        (
            lambda: af.AxialBlock(8)(torch.ones(1, 1, 1, 8), condition=torch.ones(1, 1, 1, 5)),
            "nothing here is conditioned",
        ),
        (lambda: af.AxialBlock(8, norm=nn.RMSNorm(8)), "norm must make a norm from dim"),
        (lambda: af.AxialStack([af.AxialBlock(8), af.AxialBlock(4)]), r"one dim, got \[4, 8\]"),
        (lambda: af.AxialStack([af.SpatialAttention(8, 2)]), "put it in an AxialBlock"),
        (lambda: af.AxialBlock.from_torch(nn.Linear(2, 2)), "TransformerDecoderLayer, got Linear"),
        (lambda: af.AxialBlock.from_torch(nn.TransformerEncoderLayer(8, 2), axis="batch"), "got 'batch'"),
        (
            lambda: af.SpatialAttention(8, 2).load_qkv(torch.ones(8, 24)),
            r"three parts, with \(8, 8\) for qkv_proj",
        ),
    ],
)
def test_mistakes_are_named(run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run()


@pytest.mark.parametrize("kind", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
@pytest.mark.parametrize(("axis", "fold"), [("time", "(b a) t"), ("agents", "(b t) a")])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1},
        {"bias": False, "activation": nn.Tanh()},
    ],
)
def test_a_block_from_torch_gives_its_results(kind, axis, fold, options):
    stock = kind(8, 2, 12, batch_first=True, **options).eval()
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.4)
    x, context = torch.randn(2, 5, 3, 8), [torch.randn(2, 4, 8)] * (kind is nn.TransformerDecoderLayer)
    sequences = rearrange(x, f"b t a d -> {fold} d")
    expected = stock(
        sequences, *(repeat(each, "b l d -> (b n) l d", n=len(sequences) // 2) for each in context)
    )
    block = af.AxialBlock.from_torch(stock, axis=axis)
    assert_close(block(x, *context), rearrange(expected, f"{fold} d -> b t a d", b=2), 1e-4)
    assert (block.dropout, block.training) == (0.1, False)
    assert not {each.data_ptr() for each in block.parameters()} & {
        each.data_ptr() for each in stock.parameters()
    }


def test_fused_weights_in_the_usual_order():
    qkv, layer, x = nn.Linear(8, 24), af.SpatialAttention(8, 2), torch.randn(1, 5, 3, 8)
    layer.load_qkv(qkv.weight, qkv.bias)
    query, key, value = rearrange(qkv(x), "b t a (role h d) -> role b t h a d", role=3, h=2)
    mixed = nn.functional.scaled_dot_product_attention(query, key, value)
    assert_close(layer(x), layer.out_proj(rearrange(mixed, "b t h a d -> b t a (h d)")), 1e-5)


@pytest.mark.parametrize("hooked", [None, "blocks.1", "blocks.1.cross"])
def test_a_cross_block_takes_its_stacks_limit_on_the_future(hooked):
    blocks = [
        af.AxialBlock(8, temporal=af.TemporalAttention(8, 2, window=af.CAUSAL)),
        af.AxialBlock(8, cross=af.CrossAttention(8, 2)),
    ]
    model, x, events = af.AxialStack(blocks, checkpoint=True), torch.randn(1, 4, 2, 8), torch.randn(1, 2, 8)
    inputs = {"context": events, "context_times": torch.tensor([[0, 3]])}
    expected = model(x[:, :3], events[:, :1], context_times=torch.tensor([0]))
    if hooked:
        model.get_submodule(hooked).register_forward_hook(lambda *_: None)
    assert_close(model(x, **inputs)[:, :3], expected, 1e-5)
    assert_close(streamed(model, [2, 2], True, x, **inputs)[:, :3], expected, 1e-5)


def test_a_hook_that_loses_the_limit_on_the_future_is_an_error():
    block = af.AxialBlock(
        8, temporal=af.TemporalAttention(8, 2, window=af.CAUSAL), cross=af.CrossAttention(8, 2)
    )
    block.cross.register_forward_pre_hook(lambda _, arguments, __: (arguments, {}), with_kwargs=True)
    with pytest.raises(ValueError, match="has not been told the model's limit"):
        block(torch.randn(1, 3, 2, 8), torch.randn(1, 2, 8), context_times=torch.arange(2))


@pytest.mark.parametrize(
    "name",
    [
        "",
        ".temporal",
        ".temporal_norm",
        ".temporal.qkv_proj",
        ".temporal.rotary",
        ".cross.kv_proj",
        ".cross.out_proj",
        ".feed_forward",
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_a_module_that_drops_tokens_is_named(name, masked):
    model, inputs = stack(depth=2), example()
    if not masked:
        inputs["x"], inputs["mask"] = inputs["x"].nan_to_num(), None
    part = model.get_submodule("blocks.0" + name)
    part.register_forward_hook(lambda _, __, y: y[:, ::2] if y.shape[:3] == (2, 5, 3) else y[::2])
    with pytest.raises(ValueError, match=f"{type(part).__name__} must return a result for each token"):
        model(**inputs)
