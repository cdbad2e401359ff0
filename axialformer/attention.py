"""The one implementation behind temporal, spatial and cross attention."""

import copy
import math
from typing import Any, ClassVar, NamedTuple, Self

import torch
from einops import rearrange
from torch import Tensor, nn

from axialformer import backends
from axialformer.backends.cpu import job
from axialformer.dropout import Dropout
from axialformer.encodings import RotaryTime, rotate
from axialformer.plain import is_plain
from axialformer.plan.call import Plan
from axialformer.plan.checks import check_dropout, check_optional, check_sizes
from axialformer.plan.clocks import Reach, rotation_clock
from axialformer.plan.inputs import Inputs
from axialformer.plan.readings import Reading
from axialformer.stream.cache import Memory
from axialformer.sublayer import Rows, Scope, check_like_weights, fused, linear_weights
from axialformer.windows import Window


class Source(NamedTuple):
    """What a layer's queries read, and how they are turned first."""

    reading: Reading
    rotation: Tensor | None = None  # for each row: (count, head_dim) turns, or a (count,) time for a module
    pairs: Tensor | None = None  # (rows, heads, 2, head_dim) keys and values, unless they are the tokens' own
    memory: Memory | None = None  # in a step: what is remembered, once the tokens' own keys have joined it


class Attention(nn.Module):
    """What the layers share. Queries, keys and values are ``(rows, heads, head_dim)``."""

    out_proj: nn.Linear
    # Each input projection, with the roles that it computes, side by side within each head.
    _projections: ClassVar[dict[str, str]]

    def __init__(
        self,
        dim: int,
        num_heads: int,
        window: Window | None,
        rotary: RotaryTime | None,
        dropout: float,
        backend: str,
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, num_heads=num_heads)
        if dim % num_heads:
            raise ValueError(f"num_heads must divide dim={dim}, got {num_heads}")
        check_optional("window", window, Window)
        check_optional("rotary", rotary, RotaryTime)
        if rotary is not None and dim // num_heads % 2:
            raise ValueError(f"rotary needs an even head size, got dim={dim} over num_heads={num_heads}")
        check_dropout(dropout)
        backends.check_name(backend)
        self.dim = dim
        self.num_heads = num_heads
        self.window = window
        # It has no state, and tools that count parameters stumble over a module with several parents.
        self.rotary = copy.deepcopy(rotary) if is_plain(rotary, RotaryTime) else rotary
        self.dropout = dropout
        self.backend = backend

    @classmethod
    def from_torch(cls, multihead_attention: nn.MultiheadAttention, **options: Any) -> Self:
        """Copy the weights, dropout, dtype, device and mode of an ``nn.MultiheadAttention``.

        Args:
            multihead_attention: The layer to copy. Its ``batch_first`` does not matter.
            **options: Other arguments for this class, such as ``window`` or ``backend``.
        """
        source = multihead_attention
        if not isinstance(source, nn.MultiheadAttention):
            raise TypeError(
                f"multihead_attention must be an nn.MultiheadAttention, got {type(source).__name__}"
            )
        if source.bias_k is not None or source.add_zero_attn:
            raise ValueError(
                "multihead_attention must have add_bias_kv and add_zero_attn off: both add a key"
            )
        if source.kdim != source.vdim:
            raise ValueError(
                f"multihead_attention must have kdim == vdim, got {source.kdim} and {source.vdim}"
            )
        fixed: dict[str, Any] = {"bias": source.in_proj_bias is not None}
        if "kv_proj" in cls._projections:
            fixed["context_dim"] = source.kdim
        elif source.kdim != source.embed_dim:
            raise ValueError(f"multihead_attention must have kdim={source.embed_dim} here, got {source.kdim}")
        for name, value in fixed.items():
            if options.get(name, value) != value:
                raise ValueError(f"{name} must be {value}, as in multihead_attention, got {options[name]}")

        separate = (source.q_proj_weight, source.k_proj_weight, source.v_proj_weight)
        parts = {"weight": separate if source.in_proj_weight is None else source.in_proj_weight.chunk(3)}
        if fixed["bias"]:
            parts["bias"] = source.in_proj_bias.chunk(3)
        state = source.out_proj.state_dict(prefix="out_proj.")
        for name, roles in cls._projections.items():
            for kind, qkv in parts.items():
                chosen = [qkv["qkv".index(role)] for role in roles]
                state[f"{name}.{kind}"] = rearrange(chosen, "r (h d) ... -> (h r d) ...", h=source.num_heads)
        layer = cls(source.embed_dim, source.num_heads, **{"dropout": source.dropout, **options, **fixed})
        layer.to(source.out_proj.weight).load_state_dict(state)
        return layer.train(source.training)

    def extra_repr(self) -> str:
        window = "" if self.window is None else f", window={self.window}"
        return f"{self.dim}, {self.num_heads}{window}, dropout={self.dropout}, backend={self.backend!r}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Stored models may name a back end whose work "auto" has taken over.
        super().__setstate__(state | {"backend": "auto"} if state["backend"] == "matmul" else state)

    def _call(self, x: Tensor | Rows, inputs: Inputs, scope: Scope | None) -> Tensor:
        """The forward pass: rows for rows from a block, and a grid for a grid from anybody else."""
        rows = x if isinstance(x, Rows) else self._rows(x, inputs, scope)
        source, dropout = self._source(rows), rows.plan.dropout(self, rows.place)
        result = self._as_one_kernel(rows, source, dropout)
        if result is None:
            result = rows.through(lambda tokens: self._attend(tokens, source, dropout))
        if source.memory is not None:
            source.memory.keep()
        return result if isinstance(x, Rows) else rows.plan.packing.unpack(result)

    def _attend(self, tokens: Tensor, source: Source, dropout: Dropout | None) -> Tensor:
        _, pattern, reads = source.reading
        mixed = backends.attend(self.backend, *self._project(tokens, source), pattern, dropout)
        result = self.out_proj(mixed.flatten(1))
        return result if reads is None else result.where(reads, 0)  # and not the projection's bias

    def _project(self, tokens: Tensor, source: Source) -> tuple[Tensor, Tensor, Tensor]:
        projection, roles = self._inward()
        check_like_weights("x", tokens, projection)
        heads = self._heads(projection(tokens), roles)
        if source.pairs is not None:
            key, value = source.pairs.unbind(2)
            return self._rotated(heads, source.rotation).squeeze(2), key, value
        if source.rotation is None:
            query, key, value = heads.unbind(2)
        else:
            turning, value = heads.split_with_sizes((2, 1), 2)
            (query, key), value = self._rotated(turning, source.rotation).unbind(2), value.squeeze(2)
        if source.memory is not None:
            key, value = source.memory.add(torch.stack((key, value), 2)).unbind(2)
        return query, key, value

    def _as_one_kernel(self, rows: Rows, source: Source, dropout: Dropout | None) -> Tensor | None:
        """The same as ``_attend`` inside its residual, unless somebody could tell the difference."""
        (_, pattern, reads), turns, pairs, memory = source
        if not rows.plan.fuses or (pairs is None and memory is not None):
            return None
        if turns is not None and (turns.dim() == 1 or turns.requires_grad):
            return None
        batch, groups, _ = pattern.queries.rows.shape
        if (
            pairs is None
            and not torch.compiler.is_compiling()
            and 2 * batch * groups <= torch.get_num_threads()
        ):
            return None  # a thread takes whole sequences, so most would be idle
        projection, roles = self._inward()
        weights = linear_weights(rows, projection, self.out_proj, roles)
        if weights is None:
            return None
        if pairs is not None:
            weights["key"], weights["value"] = pairs.unbind(2)
        if dropout is not None:
            weights["weight_dropout"], weights["seed"] = dropout
        core = job.SELF if pairs is None else job.CROSS
        return fused(
            rows,
            core=core,
            heads=self.num_heads,
            reads=reads,
            turns=turns,
            **backends.cpu.fields(pattern),
            **weights,
        )

    def _weights(self, x: Tensor, inputs: Inputs, scope: Scope | None) -> Tensor:
        """Return ``(batch, group, heads, queries, keys)``, with a group for each agent or frame."""
        rows = self._rows(x, inputs, scope, dense=True)
        source = self._source(rows)
        query, key, _ = self._project(rows.tokens, source)
        axis, pattern, _ = source.reading
        weights = backends.reference.weights(query, key.to(query.dtype), pattern)
        if axis != "clip":
            return weights
        return rows.plan.packing.ungrouped(axis, weights.transpose(2, 3)).permute(0, 2, 3, 1, 4)

    def _rows(self, x: Tensor, inputs: Inputs, scope: Scope | None, dense: bool = False) -> Rows:
        cache, future = scope or Scope()
        plan = Plan(x, inputs.checked(x, self.dim), [self], cache, dense)
        return Rows(plan.packing.pack(x), plan, future=future)

    def _prepare(self, plan: Plan, future: float) -> Any:
        """Work out, or fetch from the plan, all that does not depend on the tokens or the weights."""
        raise NotImplementedError

    def _source(self, rows: Rows) -> Source:
        raise NotImplementedError

    def _inward(self) -> tuple[nn.Module, int]:
        """The projection that the tokens go through, and how many roles it computes."""
        raise NotImplementedError

    def _reach(self, future: float = math.inf) -> Reach | None:
        window = self.window
        reach = Reach(math.inf, future) if window is None else Reach(window.past, window.future)
        return None if reach.past == reach.future == math.inf else reach

    def _heads(self, projected: Tensor, roles: int) -> Tensor:
        return projected.unflatten(1, (self.num_heads, roles, self.dim // self.num_heads))

    def _rotation_key(self) -> tuple[object, ...]:
        """Layers with equal keys turn alike."""
        rotary = self.rotary
        assert rotary is not None
        return rotary.min_period, rotary.max_period, self.dim // self.num_heads, is_plain(rotary, RotaryTime)

    def _rotation(self, plan: Plan, times: Tensor, real: Tensor | None, name: str) -> Tensor:
        """Return ``(batch or 1, length, head_dim)`` turns, or with a last axis of 1, times for a module."""
        rotary = self.rotary
        assert rotary is not None
        times = rotation_clock(times, real, name, rotary.min_period)
        if not is_plain(rotary, RotaryTime):
            return times.unsqueeze(2)
        return rotary._turns(
            times, self.dim // self.num_heads, torch.promote_types(plan.x.dtype, torch.float32)
        )

    def _frame_rotation(self, plan: Plan) -> Tensor:
        def compute() -> Tensor:
            times = plan.frame_times() if plan.inputs.times is not None else plan.frame_times().double()
            return plan.packing.spread(self._rotation(plan, times, plan.frames_exist(), "times")).squeeze(1)

        return plan.once(("frame turns", *self._rotation_key()), compute)

    def _rotated(self, heads: Tensor, rotation: Tensor | None) -> Tensor:
        """Turn ``(rows, heads, roles, head_dim)``."""
        if rotation is None or self.rotary is None:
            return heads
        return (self.rotary if rotation.dim() == 1 else rotate)(heads, rotation[:, None, None])
