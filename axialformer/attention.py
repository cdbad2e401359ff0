"""The one implementation behind temporal, spatial and cross attention."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from axialformer import backends, linking
from axialformer.backends.cpu import job
from axialformer.converting import attention_settings, copy_qkv
from axialformer.dropout import Dropout
from axialformer.encodings import RotaryTime, rotate
from axialformer.plain import is_plain
from axialformer.plan.call import Plan
from axialformer.plan.checks import check_dropout, check_optional, check_sizes, returned
from axialformer.plan.clocks import Reach, rotation_clock
from axialformer.plan.inputs import Inputs
from axialformer.plan.modes import is_watched
from axialformer.plan.readings import Reading
from axialformer.stream.cache import Memory
from axialformer.sublayer import Rows, Scope, fused, linear_weights, normed, projected
from axialformer.windows import Window


class Source(NamedTuple):
    """What a layer's queries read, and how they are turned first."""

    reading: Reading
    # Each row's (count, head_dim) turns or (count, 1) time for a module. For a kernel, each frame's turns.
    rotation: Tensor | None = None
    items: Tensor | None = None  # (rows, heads, 2, head_dim) keys and values, unless they are the tokens' own
    memory: Memory | None = None  # in a step: what is remembered, once the tokens' own keys have joined it


class Attention(nn.Module):
    """What the layers share. Queries, keys and values are ``(rows, heads, head_dim)``."""

    out_proj: nn.Linear
    pair_proj: nn.Linear | None
    pair_norm: nn.Module | None
    gate: nn.Module | None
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

    def _add_options(
        self, pair_dim: int | None, pair_norm: nn.Module | None, gate: nn.Module | None, bias: bool
    ) -> None:
        check_optional("pair_norm", pair_norm, nn.Module)
        check_optional("gate", gate, nn.Module)
        if pair_dim is not None:
            check_sizes(pair_dim=pair_dim)
        elif pair_norm is not None:
            raise ValueError("pair_norm needs pair_dim: without it pairs have no features")
        self.pair_dim, self.pair_norm, self.gate = pair_dim, pair_norm, gate
        self.pair_proj = None if pair_dim is None else nn.Linear(pair_dim, 2 * self.dim, bias=bias)

    @classmethod
    def from_torch(cls, multihead_attention: nn.MultiheadAttention, **options: Any) -> Self:
        """Copy the weights, dropout, dtype, device and mode of an ``nn.MultiheadAttention``.

        Args:
            multihead_attention: The layer to copy. Its ``batch_first`` does not matter.
            **options: Other arguments for this class, such as ``window`` or ``backend``.
        """
        source = multihead_attention
        settings = attention_settings(source, "kv_proj" in cls._projections, options)
        layer = cls(source.embed_dim, source.num_heads, **settings).to(source.out_proj.weight)
        layer.out_proj.load_state_dict(source.out_proj.state_dict())
        separate = (source.q_proj_weight, source.k_proj_weight, source.v_proj_weight)
        layer.load_qkv(
            separate if source.in_proj_weight is None else source.in_proj_weight, source.in_proj_bias
        )
        return layer.train(source.training)

    def load_qkv(
        self, weight: Tensor | Sequence[Tensor], bias: Tensor | Sequence[Tensor] | None = None
    ) -> None:
        """Copy in query, key and value weights that are in the usual order. Ours run head by head.

        Args:
            weight: ``(3 * dim, dim)``, with all queries' rows, then keys', then values'. Or the three apart.
            bias: The same for the biases. None means 0.
        """
        copy_qkv(self, weight, bias)

    def extra_repr(self) -> str:
        window = "" if self.window is None else f", window={self.window}"
        return f"{self.dim}, {self.num_heads}{window}, dropout={self.dropout}, backend={self.backend!r}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Stored models may lack the options, or name a back end whose work "auto" has taken over.
        if "pair_dim" not in state:
            state = state | dict.fromkeys(("pair_dim", "pair_norm", "pair_proj", "gate"))
        super().__setstate__(state | {"backend": "auto"} if state["backend"] == "matmul" else state)

    def _call(self, x: Tensor | Rows, inputs: Inputs, scope: Scope | None) -> Tensor:
        """The forward pass: rows for rows from a block, and a grid for a grid from anybody else."""
        rows = x if isinstance(x, Rows) else self._rows(x, inputs, scope)
        source, dropout = self._source(rows), rows.plan.dropout(self, rows.place)
        result = self._as_one_kernel(rows, source, dropout)
        if result is None:
            result = rows.through(lambda tokens: self._attend(rows.plan, tokens, source, dropout))
        if self.pair_dim is not None and torch.is_grad_enabled() and self._features(source.reading) is None:
            # Every parameter gets a gradient.
            idle = [
                each
                for part in (self.pair_norm, self.pair_proj)
                if part is not None
                for each in part.parameters()
            ]
            result = result + sum(each.flatten()[:0].sum() for each in idle)
        if source.memory is not None:
            source.memory.keep()
        return result if isinstance(x, Rows) else rows.plan.packing.unpack(result)

    def _attend(self, plan: Plan, tokens: Tensor, source: Source, dropout: Dropout | None) -> Tensor:
        _, pattern, reads, listed = source.reading
        heads = self._project(plan, tokens)
        if listed is not None:
            roles, features = self._roles(plan, heads, source), self._normed_features(plan, source.reading)
            mixed = linking.attend(self.backend, *roles, listed.links, features, self.pair_proj, dropout)
        elif self._hands_over(plan, source.rotation) and not backends.is_empty(pattern):
            mixed = backends.attend_projected(
                self.backend, heads, source.items, pattern, dropout, source.rotation
            )
        else:
            mixed = backends.attend(self.backend, *self._roles(plan, heads, source), pattern, dropout)
        mixed = mixed.flatten(1)
        if self.gate is not None:
            mixed = returned(self.gate, self.gate(mixed, tokens), mixed)
        result = projected(plan, "x", self.out_proj, mixed)
        return result if reads is None else result.where(reads, 0)  # and not the projection's bias

    def _features(self, reading: Reading) -> Tensor | None:
        features = None if reading.listed is None else reading.listed.features
        if features is not None and features.shape[1] != self.pair_dim:
            raise ValueError(
                f"the pairs' features have size {features.shape[1]}, but {type(self).__name__} has "
                f"pair_dim={self.pair_dim}"
            )
        return features

    def _normed_features(self, plan: Plan, reading: Reading) -> Tensor | None:
        features = self._features(reading)
        return (
            features if features is None or self.pair_norm is None else normed(plan, self.pair_norm, features)
        )

    def _project(self, plan: Plan, tokens: Tensor) -> Tensor:
        projection, roles = self._inward()
        return self._heads(projected(plan, "x", projection, tokens), roles)

    def _hands_over(self, plan: Plan, rotation: Tensor | None) -> bool:
        """Whether the back end splits the projection into its roles, and turns them."""
        fixed = rotation is None or (rotation.shape[-1] != 1 and not rotation.requires_grad)
        return fixed and plan.cache is None and backends.takes_projections(self.backend)

    def _roles(self, plan: Plan, heads: Tensor, source: Source) -> tuple[Tensor, Tensor, Tensor]:
        if source.rotation is not None and source.rotation.dim() == 3:
            source = source._replace(rotation=plan.packing.spread(source.rotation))
        if source.items is not None:
            key, value = source.items.unbind(2)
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
        (_, pattern, reads, listed), turns, items, memory = source
        if (
            not rows.plan.fuses
            or listed is not None
            or self.gate is not None
            or rows.tokens.shape[1] != self.dim
        ):
            return None
        if turns is not None and (turns.shape[1] == 1 or turns.requires_grad):
            return None
        if items is None and not torch.compiler.is_compiling():
            batch, groups, length = pattern.queries.rows.shape
            if length > job.TASK_ROWS and 2 * batch * groups <= torch.get_num_threads():
                return None  # a thread takes whole sequences, so most would be idle
        projection, roles = self._inward()
        stages = linear_weights(rows, projection, self.out_proj, roles)
        if stages is not None and items is None and memory is not None:
            # The kernel writes the new keys into the stream's memory, which autograd and tracers would miss.
            unseen = not (torch.is_grad_enabled() or is_watched()) and rows.plan.weight_dtype is torch.float32
            items = memory.reserve(rows.tokens.shape[0]) if unseen else None
            stages = None if items is None else stages
        if stages is None:
            return None
        if items is not None:
            stages["key"], stages["value"] = items.unbind(2)
        if dropout is not None:
            stages["weight_dropout"], stages["seed"] = dropout
        stages |= backends.cpu.fields(pattern)
        return fused(
            rows,
            core=job.SELF if items is None else job.CROSS,
            heads=self.num_heads,
            reads=reads,
            turns=turns,
            **stages,
        )

    def _weights(self, x: Tensor, inputs: Inputs, scope: Scope | None) -> Tensor:
        """Return ``(batch, group, heads, queries, keys)``, with a group for each agent or frame."""
        rows = self._rows(x, inputs, scope, dense=True)
        source = self._source(rows)
        query, key, _ = self._roles(rows.plan, self._project(rows.plan, rows.tokens), source)
        axis, pattern, _, listed = source.reading
        if listed is None:
            weights = backends.reference.weights(query, key.to(query.dtype), pattern)
        else:
            features = self._normed_features(rows.plan, source.reading)
            weights = linking.weights(query, key, pattern, listed, features, self.pair_proj)
        if axis != "clip":
            return weights
        return rows.plan.packing.ungrouped(axis, weights.transpose(2, 3)).permute(0, 2, 3, 1, 4)

    def _rows(self, x: Tensor, inputs: Inputs, scope: Scope | None, dense: bool = False) -> Rows:
        cache, future = (None, math.inf) if scope is None else scope.opened()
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

    def _heads(self, rows: Tensor, roles: int) -> Tensor:
        return rows.unflatten(1, (self.num_heads, roles, self.dim // self.num_heads))

    def _rotation_key(self) -> tuple[object, ...]:
        """Layers with equal keys turn alike."""
        rotary = self.rotary
        assert rotary is not None
        return rotary.min_period, rotary.max_period, self.dim // self.num_heads, is_plain(rotary, RotaryTime)

    def _rotation(self, plan: Plan, times: Tensor, real: Tensor | None, name: str) -> Tensor:
        """Return ``(batch or 1, length, head_dim)`` turns, or with a last axis of 1, times for a module."""
        rotary = self.rotary
        assert rotary is not None
        if not plan.on_host:
            times = rotation_clock(times, real, name, rotary.min_period, plan.blind)
        elif times.numel():
            rotation_clock(*plan.clock(name), name, rotary.min_period, plan.blind)
            times = times if real is None else times.where(real, 0)
        if not is_plain(rotary, RotaryTime):
            return times.unsqueeze(2)
        return rotary._turns(
            times, self.dim // self.num_heads, torch.promote_types(plan.x.dtype, torch.float32)
        )

    def _frame_rotation(self, plan: Plan) -> Tensor:
        def compute() -> Tensor:
            times = plan.frame_times() if plan.inputs.times is not None else plan.frame_times().double()
            return self._rotation(plan, times, plan.frames_exist(), "times")

        turns = plan.once(("frame turns", *self._rotation_key()), compute)
        if self._hands_over(plan, turns):
            return turns
        return plan.once(("row turns", *self._rotation_key()), plan.packing.spread, turns)

    def _rotated(self, heads: Tensor, rotation: Tensor | None) -> Tensor:
        """Turn ``(rows, heads, roles, head_dim)``."""
        if rotation is None or self.rotary is None:
            return heads
        if rotation.shape[1] != 1:
            return rotate(heads, rotation[:, None, None])
        return returned(self.rotary, self.rotary(heads, rotation[:, None]), heads, whole=True)
