"""A call's condition: few rows to project, and which of them each token takes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from axialformer.plan.call import Plan
from axialformer.plan.checks import Shape, check_floating, check_shape


class Condition(NamedTuple):
    rows: Tensor  # (conditions, condition_dim), after SiLU
    takes: Tensor | None  # (count,), unless there is one row for all, or one for each

    def spread(self, projected: Tensor) -> Tensor:
        return projected if self.takes is None else projected.index_select(0, self.takes)


def prepared_condition(plan: Plan, condition_dim: int) -> Condition:
    condition, packing = plan.inputs.condition, plan.packing
    batch, time, agents = packing.rows.shape
    if condition is None:
        raise ValueError(f"condition is needed, because a block has condition_dim={condition_dim}, got None")
    check_floating("condition", condition)
    shape: Shape = {"batch": batch, "time": time, "agents": agents, "condition_dim": condition_dim}
    check_shape("condition", condition, plan.x.device, shape)
    shared = [axis for axis in range(3) if condition.shape[axis] == 1]
    if not shared:
        return Condition(F.silu(packing.pack(condition)), None)
    if packing.mask is not None:
        condition = condition.where(packing.mask.any(shared, keepdim=True).unsqueeze(3), 0)
    rows = F.silu(condition.flatten(0, 2))
    if len(shared) == 3:
        return Condition(rows, None)
    index = torch.arange(rows.shape[0], device=rows.device).view(*condition.shape[:3], 1)
    return Condition(rows, packing.pack(index.expand(batch, time, agents, 1))[:, 0])
