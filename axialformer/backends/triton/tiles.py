"""How the work is cut up: pure functions of the sizes, with no autotuning."""

from typing import NamedTuple

# Enough programs to give each multiprocessor of a large GPU several.
BUSY_PROGRAMS = 1024
# A shorter share of a loop would not pay for writing out its partial sum.
MIN_STEPS_PER_SPLIT = 4


class Tiles(NamedTuple):
    """A program of ``warps`` holds ``own`` positions of one axis and walks the other by ``walked``."""

    own: int
    walked: int
    warps: int
    stages: int = 2  # of the loop's pipeline


def register_pressure(
    head_dim: int, *, half: bool, aligned: bool, bias_bytes: int, dropout: bool, window: bool, turns: bool
) -> int:
    """Rank inputs by the registers that a tile of them takes, from 0 up. Set from the compiler's counts."""
    if bias_bytes:  # With a bias, a head of 16 takes more registers than one of 32.
        base = 1 if 16 < head_dim <= 32 else 2 if head_dim <= 64 else 4
    else:
        base = (head_dim > 32) + (head_dim > 64) + window
    base += turns * (1 + (head_dim > 64))
    return base + dropout + 2 * (bias_bytes > 4) + 2 * (not half) + 3 * (not aligned)


def choose_tiles(own: int, walked: int, pressure: int) -> Tiles:
    """Return the tiles that fit axes of these lengths, as large as they can be without spilling."""
    if pressure >= 4:
        return Tiles(16, 16, 4 if pressure == 4 else 8)
    if own > 32 and pressure <= 1:
        return Tiles(64, 64 if walked > 32 and pressure == 0 else 32, 4)
    return Tiles(32 if own > 16 else 16, 32 if max(own, walked) > 16 else 16, 2 if pressure <= 1 else 4)


def choose_splits(programs: int, steps: int) -> int:
    """Say how many programs share a loop of ``steps``, when ``programs`` alone would leave the GPU idle."""
    return max(1, min(BUSY_PROGRAMS // programs, steps // MIN_STEPS_PER_SPLIT))


def choose_pair_tiles(width: int) -> Tiles:
    """Give a thread about 16 numbers of a tile of pairs whose vectors are this wide."""
    warps = 1 if width <= 32 else 2 if width <= 64 else 4 if width <= 128 else 8
    return Tiles(1, 16 if width <= 256 else 8, warps)
