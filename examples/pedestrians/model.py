"""Forecasters: from (batch, time, agents) complex positions to the twelve that follow the wanted ones."""

import torch
from torch import Tensor, nn

from axialformer import CAUSAL, AxialBlock, AxialStack, Pairs, RotaryTime, SpatialAttention, TemporalAttention

from .data import OBSERVED, PREDICTED

MODES = 20  # forecasts for each person, besides the single one
NEIGHBOURS = 8  # the nearest people that each one reads, themselves included
LAGS = OBSERVED - 1


def _recent_steps(positions: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the steps that led to each position, latest first and 0 if unknown, and which are known."""
    positions, mask = (
        nn.functional.pad(each, (0, 0, LAGS, 0)).unfold(1, LAGS + 1, 1).flip(-1) for each in (positions, mask)
    )
    known = mask[..., :-1] & mask[..., 1:]
    return -positions.diff().where(known, 0), known


def _describe(vectors: Tensor) -> Tensor:
    """Coordinates, and log lengths, which tell a millimetre from a centimetre."""
    return torch.cat((vectors.real, vectors.imag, (vectors.abs() + 0.02).log() / 2), -1)


def _relative_poses(positions: Tensor, step: Tensor, heading: Tensor, mask: Tensor) -> tuple[Pairs, Tensor]:
    """Return pairs of neighbours, and the other's place, velocity and heading as the reader sees them."""
    pairs = Pairs.near(torch.view_as_real(positions), k=NEIGHBOURS, mask=mask)
    reader, read = (pairs.batch, pairs.time, pairs.agent), (pairs.batch, pairs.time, pairs.other)
    state = torch.stack((positions / 2, 5 * step), -1)
    pose = torch.cat((state[read] - state[reader], heading[read][:, None]), -1)
    return pairs, _describe(pose * heading[reader].conj()[:, None])


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def constant_velocity(positions: Tensor, mask: Tensor, wanted: Tensor) -> Tensor:
    step = _recent_steps(positions, mask)[0][wanted][:, :1]
    return (positions[wanted][:, None] + step * torch.arange(1, PREDICTED + 1))[:, None]


class Forecaster(nn.Module):
    """A causal STT that corrects constant velocity. It sees and answers in each person's own frame."""

    def __init__(self, dim: int = 64, heads: int = 4, depth: int = 1, pair_dim: int = 16) -> None:
        super().__init__()
        self.embed = _mlp(4 * LAGS, 2 * dim, dim)
        self.embed_pair = nn.Sequential(nn.Linear(9, pair_dim), nn.ReLU())
        rotary = RotaryTime(min_period=4, max_period=64)  # in steps
        blocks = [
            AxialBlock(
                dim,
                temporal=TemporalAttention(dim, heads, window=CAUSAL, rotary=rotary),
                spatial=SpatialAttention(dim, heads, pair_dim=pair_dim),
                feed_forward=_mlp(dim, 2 * dim, dim),
            )
            for _ in range(depth)
        ]
        self.stt = AxialStack(blocks, norm=nn.LayerNorm(dim))
        self.single = _mlp(dim, dim, 2 * PREDICTED)
        self.modes = _mlp(dim, 2 * dim, 2 * MODES * PREDICTED)

    def forward(self, positions: Tensor, mask: Tensor, wanted: Tensor) -> Tensor:
        """Return (wanted, 21, 12) positions: the single forecast, and then the twenty."""
        steps, known = _recent_steps(positions, mask)
        step = steps[..., :1]
        heading = step.sgn().where(step != 0, 1)
        changes = steps.diff() * known[..., 1:]
        own = _describe(torch.cat((2 * step, 10 * changes), -1) * heading.conj())
        pairs, poses = _relative_poses(positions, step[..., 0], heading[..., 0], mask)
        pairs = pairs.with_features(self.embed_pair(poses))
        tokens = self.stt(self.embed(torch.cat((own, known), -1)), mask=mask, spatial_pairs=pairs)[wanted]

        output = torch.cat((self.single(tokens), self.modes(tokens)), 1)
        corrections = torch.view_as_complex(output.view(-1, 1 + MODES, PREDICTED, 2))
        # The faster the walk and the later the step, the larger the unit.
        unit = (heading * (step.abs() + 0.2))[wanted] * torch.arange(1, PREDICTED + 1) / 2
        return constant_velocity(positions, mask, wanted) + corrections * unit[:, None]
