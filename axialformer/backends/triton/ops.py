"""The kernels under autograd: directly in an eager call, and as PyTorch operators for whoever traces one."""

from typing import Any

import torch
from torch import Tensor

from axialformer.backends.triton import launch
from axialformer.dropout import Dropout
from axialformer.plan.modes import is_eager, is_watched
from axialformer.plan.patterns import Pattern, Sequences

_TENSORS = 10  # an operator's leading arguments


def _parts(query: Tensor, key: Tensor | None, value: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    if key is None or value is None:
        query, key, value = query.unbind(2)
    return query, key, value


def _call(query: Tensor, key: Tensor | None, value: Tensor | None, *rest: Any) -> launch.Attention:
    """Put an operator's flat arguments together again."""
    bias, query_rows, key_rows, first, end, seed, turns, rate, flags = rest
    queries = Sequences(query_rows, flags[0], complete=flags[1])
    keys = Sequences(key_rows, flags[2], complete=flags[3], shared=flags[4])
    pattern, dropout = Pattern(queries, keys, first, end, bias), None if seed is None else Dropout(rate, seed)
    return launch.Attention(*_parts(query, key, value), pattern, dropout, turns, key is None)


def _empty_results(call: launch.Attention) -> list[Tensor]:
    query, shape, count = call.query, call.logits_shape()[:4], 2 if call.pattern.bias is None else 3
    return [
        query.new_empty(query.shape),
        *[query.new_empty(shape, dtype=torch.float32) for _ in range(count)],
    ]


def _forward(call: launch.Attention) -> list[Tensor]:
    results = _empty_results(call)
    launch.forward(call, results)
    return results


def _empty_grads(bias_needs_grad: bool, tensors: Any, *_: object) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors[: 3 + bias_needs_grad] if each is not None]


def _backward(bias_needs_grad: bool, tensors: Any, call: launch.Attention, results: Any, grad: Tensor) -> Any:
    """A projection that holds all three roles gets one gradient, which the kernels write in place."""
    grads = _empty_grads(bias_needs_grad, tensors)
    parts = [*grads[0].unbind(2), *grads[1:]] if tensors[1] is None else grads
    launch.backward(call._replace(output_grad=grad), results, parts)
    return grads


def _placed(grads: list[Tensor], tensors: Any, count: int) -> tuple[Tensor | None, ...]:
    placed = [grads[0], None, None, *grads[1:]] if tensors[1] is None else grads
    return (*placed, *[None] * (count - len(placed)))


@torch.library.custom_op("axialformer::triton_attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    query_rows: Tensor,
    key_rows: Tensor,
    first: Tensor | None,
    end: Tensor | None,
    seed: Tensor | None,
    turns: Tensor | None,
    rate: float,
    flags: list[bool],
) -> list[Tensor]:
    """Return the output, then the peak, the inverse total and, with a bias, the shift."""
    return _forward(
        _call(query, key, value, bias, query_rows, key_rows, first, end, seed, turns, rate, flags)
    )


@torch.library.custom_op("axialformer::triton_attention_backward", mutates_args=())
def attention_backward(
    bias_needs_grad: bool,
    tensors: list[Tensor | None],
    rate: float,
    flags: list[bool],
    results: list[Tensor],
    output_grad: Tensor,
) -> list[Tensor]:
    """Return the gradients of the query and of any key and value, then that of the bias if it needs one."""
    arguments: list[Any] = [*tensors, rate, flags]
    return _backward(bias_needs_grad, tensors, _call(*arguments), results, output_grad)


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.options = inputs[_TENSORS:]
    ctx.save_for_backward(*inputs[:_TENSORS], *output)
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, result_grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved = list(ctx.saved_tensors)
    tensors, results = saved[:_TENSORS], saved[_TENSORS:]
    grads = attention_backward(ctx.needs_input_grad[3], tensors, *ctx.options, results, result_grads[0])
    return _placed(grads, tensors, _TENSORS + 2)


attention.register_fake(lambda *arguments: _empty_results(_call(*arguments)))
attention_backward.register_fake(_empty_grads)
attention.register_autograd(_differentiate, setup_context=_save)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, call = arguments
        results = _forward(call)
        ctx.rest = call.pattern._replace(bias=None), *call[4:]
        ctx.save_for_backward(*tensors, *results)
        return results[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, (pattern, *rest) = ctx.saved_tensors, ctx.rest
        call = launch.Attention(*_parts(*saved[:3]), pattern._replace(bias=saved[3]), *rest)
        return _placed(_backward(ctx.needs_input_grad[3], saved, call, saved[4:], grad), saved, 5)


def attend(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    pattern: Pattern,
    dropout: Dropout | None,
    turns: Tensor | None,
) -> Tensor:
    queries, keys, first, end, bias, _ = pattern
    if is_watched() or not is_eager(query):
        rate, seed = (0.0, None) if dropout is None else dropout
        flags = [queries.gaps, queries.complete, keys.gaps, keys.complete, keys.shared]
        return attention(
            query, key, value, bias, queries.rows, keys.rows, first, end, seed, turns, rate, flags
        )[0]
    call = launch.Attention(*_parts(query, key, value), pattern, dropout, turns, key is None)
    return _Attention.apply(query, key, value, bias, call) if torch.is_grad_enabled() else _forward(call)[0]
