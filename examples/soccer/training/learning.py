"""What training minimises, and the optimiser that does it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..recipes import Recipe

COVERAGE = 0.9  # the share of true positions that lie within the radius
SMALLEST_MATRIX = 16  # rows and columns; the heads, which have fewer, stay with Adam


def position_loss(given: Tensor, targets: Tensor, weights: Tensor, squared: bool = False) -> Tensor:
    """The weighted mean distance, or squared distance, to the targets that are not NaN.

    A radius adds the pinball loss of its logarithm, which is least at the distance's 90% quantile.
    """
    weights = weights * ~targets[..., 0].isnan()
    errors = given[..., :2] - targets.nan_to_num()
    distances = torch.linalg.vector_norm(errors, dim=-1)
    losses = errors.square().sum(dim=-1) if squared else distances
    beyond = distances.detach()[..., None].clamp(min=1e-3).log() - given[..., 2:].clamp(min=1e-3).log()
    losses = losses + (beyond.relu() - (1 - COVERAGE) * beyond).sum(dim=-1)
    return (weights * losses).sum() / weights.sum().clamp(min=1)


class Muon(torch.optim.AdamW):
    """AdamW, but each matrix steps along its orthogonalised momentum (Jordan et al., 2024).

    Matrices of one shape go together: on small models, `torch.optim.Muon` takes a fifth of each step.
    """

    def step(self, closure: Any = None) -> Any:
        loss, [group] = closure and closure(), self.param_groups
        matrices = [w for w in group["params"] if w.ndim == 2 and min(w.shape) >= SMALLEST_MATRIX]
        for shape in dict.fromkeys(each.shape for each in matrices):
            alike = [each for each in matrices if each.shape == shape]
            gradients, state = torch.stack([each.grad for each in alike]), self.state[alike[0]]
            state.setdefault("step", torch.zeros(()))  # AdamW looks for it in a checkpoint
            momentum = state.setdefault("momentum", torch.zeros_like(gradients)).lerp_(gradients, 0.05)
            moves = _orthogonalised(gradients.lerp(momentum, 0.95)) * 0.2 * max(shape) ** 0.5  # Adam's size
            for weight, move in zip(alike, moves, strict=True):
                weight.detach().mul_(1 - group["lr"] * group["weight_decay"]).sub_(move, alpha=group["lr"])
                weight.grad = None  # so AdamW passes over it
        super().step()
        return loss


def _orthogonalised(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring every singular value of (count, rows, columns) near 1."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalised(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def make_optimizer(weights: Iterable[Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    kind = Muon if recipe.optimizer == "muon" else torch.optim.AdamW
    return kind(weights, recipe.learning_rate, weight_decay=recipe.weight_decay, foreach=True)
