"""A norm and residual around two projections and a core: module by module, or as one kernel on a CPU."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from axialformer.backends.cpu import job, ops
from axialformer.dropout import Dropout, drop
from axialformer.plain import is_hooked, is_plain
from axialformer.plan.call import Plan
from axialformer.plan.checks import returned
from axialformer.plan.modes import is_ordinary

if TYPE_CHECKING:
    from axialformer.stream.cache import Cache


class Scope(NamedTuple):
    """What a stack or block tells a part that it calls on the grid, beside the documented keywords."""

    cache: "Cache | None" = None
    future: float = math.inf  # how far ahead a cross layer with no window of its own may read
    heeded: list[bool] | None = None  # whoever takes ``future`` says so here

    def opened(self) -> tuple["Cache | None", float]:
        if self.heeded is not None:
            self.heeded.append(True)
        return self.cache, self.future


class Residual(NamedTuple):
    """What a block puts around a part."""

    norm: nn.Module | None
    dropout: Dropout | None
    condition: tuple[Tensor, ...] | None = None  # each row's shift, scale and gate

    def conditioned(self, x: Tensor) -> Tensor:
        return x if self.condition is None else torch.addcmul(x + self.condition[0], x, self.condition[1])


class Rows(NamedTuple):
    """What our blocks and layers take in place of ``x``, from one another. They then return rows too."""

    tokens: Tensor  # (count, dim)
    plan: Plan
    place: int = 0  # in the model, which sets dropout's draws
    residual: Residual | None = None
    future: float = math.inf
    spent: bool = False  # nobody else holds the tokens, so they may be overwritten

    def through(self, part: Callable[[Tensor], Tensor]) -> Tensor:
        """Run a function of rows, inside the norm and residual if there are any."""
        tokens = self.plan.narrowed(self.tokens)
        if self.residual is None:
            return part(tokens)
        norm, dropout, condition = self.residual
        x = tokens if norm is None else self.residual.conditioned(normed(self.plan, norm, tokens))
        update = drop(part(x), dropout)
        return tokens + (update if condition is None else update * condition[2])


def check_like_weights(name: str, x: Tensor, module: nn.Module) -> None:
    """A hook or a wrapper may cast or move what it gets, so only plain modules are checked."""
    if type(module) not in (nn.Linear, nn.LayerNorm) or module.weight is None:
        return
    weight: Any = module.weight
    if (
        (x.dtype == weight.dtype and x.device == weight.device)
        or is_hooked(module)
        or not is_ordinary(weight)
    ):
        return
    if x.device != weight.device:
        raise ValueError(f"{name} must be on {weight.device}, like the weights, got {x.device}")
    mixes = type(module) is nn.LayerNorm and weight.dtype == torch.float32
    if not (mixes or torch.is_autocast_enabled(x.device.type)) or torch.float64 in (x.dtype, weight.dtype):
        raise TypeError(f"{name} must have dtype {weight.dtype}, like the weights, got {x.dtype}")


def normed(plan: Plan, norm: nn.Module, x: Tensor, spent: bool = False) -> Tensor:
    weights = _norm_weights(plan, norm, x) if plan.fuses else None
    if weights is not None:
        return ops.run(ops.Call(x, **weights), spent).to(x.dtype)
    x = plan.narrowed(x)
    check_like_weights("x", x, norm)
    if not (isinstance(norm, nn.LayerNorm) and x.is_cpu and x.itemsize < 4 and torch.is_grad_enabled()):
        return returned(norm, norm(x), x)
    # On a CPU, torch would sum the weights' gradients in half precision.
    single = {name: weight.float() for name, weight in norm.named_parameters()}
    if is_plain(norm, nn.LayerNorm):
        return F.layer_norm(x.float(), norm.normalized_shape, **single, eps=norm.eps).to(x.dtype)
    return returned(norm, torch.func.functional_call(norm, single, x.float()), x).to(x.dtype)


def projected(plan: Plan, name: str, projection: Any, x: Tensor) -> Tensor:
    """Call a projection on rows. On enough of them, our products are worth their longer start."""
    many = plan.fuses and (torch.compiler.is_compiling() or x.shape[0] > job.TASK_ROWS)
    if many and x.dim() == 2 and x.dtype is plan.weight_dtype:
        weights = _weights(projection, nn.Linear, x.dtype, None, x.shape[1])
        if weights is not None:
            return ops.run(ops.Call(x, inward_weight=weights[0], inward_bias=weights[1])).to(x.dtype)
    check_like_weights(name, x, projection)
    return returned(projection, projection(x), x)


def feed_forward(module: Any, rows: Rows) -> Tensor:
    if rows.plan.fuses and is_plain(module, nn.Sequential) and len(module) == 3:
        widen, activation, narrow = module
        smooth = is_plain(activation, nn.GELU) and activation.approximate == "none"
        weights = (
            linear_weights(rows, widen, narrow, None) if smooth or is_plain(activation, nn.ReLU) else None
        )
        if weights is not None:
            return fused(rows, core=job.GELU if smooth else job.RELU, **weights)
    return rows.through(lambda x: returned(module, module(x), rows.tokens, whole=True))


def fused(rows: Rows, **stages: Any) -> Tensor:
    """Run the projections and the core in ``stages`` as one kernel, with the norm and residual if it can."""
    tokens, residual = rows.tokens, rows.residual
    if residual is not None and residual.condition is None:
        norm = {} if residual.norm is None else _norm_weights(rows.plan, residual.norm, tokens)
        if norm is not None:
            if residual.dropout is not None:
                stages["update_dropout"], stages["seed"] = residual.dropout
            return ops.run(ops.Call(tokens, residual=True, **norm, **stages), rows.spent)

    def alone(x: Tensor) -> Tensor:
        if x.shape[1:] != tokens.shape[1:]:
            raise ValueError(f"a norm must keep the rows' shape {tuple(tokens.shape)}, got {tuple(x.shape)}")
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        return ops.run(ops.Call(x, **stages)).to(dtype)

    return rows.through(alone)


def linear_weights(rows: Rows, inward: Any, outward: Any, roles: int | None) -> dict[str, Any] | None:
    """Return two projections' weights, if using them is the same as calling them, and their shapes fit."""
    dim, dtype = rows.tokens.shape[1], rows.plan.weight_dtype
    first = _weights(inward, nn.Linear, dtype, None if roles is None else roles * dim, dim)
    if first is None:
        return None
    second = _weights(outward, nn.Linear, dtype, dim, first[0].shape[0] // (roles or 1))
    if second is None:
        return None
    return {
        "inward_weight": first[0],
        "inward_bias": first[1],
        "outward_weight": second[0],
        "outward_bias": second[1],
    }


def _norm_weights(plan: Plan, norm: Any, x: Tensor) -> dict[str, Any] | None:
    weights = _weights(norm, nn.LayerNorm, plan.weight_dtype, x.shape[1]) if x.dim() == 2 else None
    if weights is None or weights[1] is None:
        return None
    return {"norm_weight": weights[0], "norm_bias": weights[1], "epsilon": norm.eps}


def _weights(
    module: Any, kind: type[nn.Module], dtype: torch.dtype | None, outputs: int | None, *inputs: int
) -> Any:
    """A plain module's weight and bias, if they are ordinary CPU tensors of these sizes."""
    if not is_plain(module, kind):
        return None
    weight, bias = module.weight, module.bias
    if weight is None:
        return None
    outputs = outputs or max(1, weight.shape[0])
    for each, shape in ((weight, (outputs, *inputs)), (bias, (outputs,))):
        if each is not None:
            alike = each.dtype is dtype or (dtype is None and each.is_floating_point() and each.itemsize <= 4)
            if (
                not (alike and each.is_cpu and each.shape == shape and is_ordinary(each))
                or each.layout is not torch.strided
            ):
                return None
    return weight, bias
