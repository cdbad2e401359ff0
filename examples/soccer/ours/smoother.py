"""The most likely tracks under a model of springs: the anchors that our model corrects.

Each agent dislikes accelerating, moves with its neighbours and keeps its usual place among them. Sightings
pin the players, and an event pins the ball to its place and to its actor. Every term is a weighted square,
so one banded linear system for each axis gives the whole period. The weights are inverse variances. Stored
checkpoints correct these very tracks, so other weights, as from `fitting.py`, need a new checkpoint format.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import solveh_banded

from ..interpolation import interpolate_linearly, usual_offsets
from ..tracking import FRAME_RATE, NOBODY, Events, Tracking
from .retiming import Log, retime


class Springs(NamedTuple):
    """The weights of one quantity: on each agent alone, and on its difference within each kind of pair."""

    outfield: float
    goalkeeper: float
    ball: float
    everyone: float  # two outfield players
    teammates: float
    near: float  # two outfield players, fading with their distance
    near_teammates: float
    with_goalkeeper: float
    with_ball: float


SPRINGS = np.array(  # on velocity, then on place; each along the pitch, then across it
    [
        Springs(6e-3, 0.13, 5e-3, 2.4e-3, 2e-4, 0.02, 2e-3, 7e-3, 5e-4),
        Springs(4e-3, 0.025, 0.02, 4e-4, 6e-4, 9e-3, 0.055, 8e-4, 2e-4),
        Springs(4e-5, 1e-4, 1e-6, 1.2e-5, 1.2e-5, 7e-6, 0, 1e-5, 2e-6),
        Springs(6e-5, 7e-4, 1e-6, 2e-6, 2e-6, 5e-5, 0, 2e-5, 2e-6),
    ]
).reshape(2, 2, -1)
NEAR = (6.0, 10.0)  # m
PLAYER_ACCELERATION, BALL_ACCELERATION = 0.09, 1.5e-3
UNSEEN_GOALKEEPER = np.array([42.0, 0.0])  # m: the usual place of one who is never seen
SIGHTING = 25.0
TOUCH = 2.0  # on the ball's distance from the actor
EVENT, EVENT_FLOOR = 4.0, 2.5  # on its distance from the logged place: EVENT / (variance + EVENT_FLOOR)


def smooth(visible: Tracking, events: Events, springs: np.ndarray = SPRINGS) -> np.ndarray:
    """Return every agent's position in every frame, (time, agents, 2). The clock must be regular."""
    log, lines = retime(visible, events), interpolate_linearly(visible)
    usual = _usual_places(visible, lines)
    # Who is near whom changes slowly, so it is judged once a second.
    distances = np.linalg.norm(lines[::FRAME_RATE, :, None] - lines[::FRAME_RATE, None], axis=-1)
    tracks = []
    for axis in 0, 1:
        nearness = np.exp(-distances / NEAR[axis])
        velocity, place = (
            _stiffness(Springs(*each), visible, nearness) for each in springs[:, axis].tolist()
        )
        tracks.append(_solve(visible, log, velocity * FRAME_RATE**2, place, usual[:, axis], axis))
    return np.stack(tracks, axis=-1)


def _usual_places(visible: Tracking, lines: np.ndarray) -> np.ndarray:
    """Each agent's average offset from the crowd while on the pitch, from the crowd's average place."""
    crowd, offsets = usual_offsets(visible, lines)
    usual = crowd.mean(axis=0) + offsets * ~visible.is_ball[:, None]
    in_goal = visible.sides[:, None] * UNSEEN_GOALKEEPER
    return np.where((visible.is_goalkeeper & ~visible.seen.any(axis=0))[:, None], in_goal, usual)


def _stiffness(springs: Springs, visible: Tracking, nearness: np.ndarray) -> np.ndarray:
    """The matrix of the springs' energy in each second, (seconds, agents, agents)."""
    outfield, teammates = visible.is_outfield, visible.sides[:, None] == visible.sides
    others = springs.with_goalkeeper * visible.is_goalkeeper + springs.with_ball * visible.is_ball
    pairs = np.outer(outfield, outfield) * (
        springs.everyone
        + springs.teammates * teammates
        + (springs.near + springs.near_teammates * teammates) * nearness
    )
    pairs += np.outer(outfield, others) + np.outer(others, outfield)
    on_pitch = visible.on_pitch[::FRAME_RATE]
    pairs *= -1.0 * (on_pitch[:, :, None] & on_pitch[:, None])
    alone = np.select([outfield, visible.is_ball], [springs.outfield, springs.ball], springs.goalkeeper)
    _diagonal(pairs)[:] += alone - pairs.sum(axis=-1)
    return pairs


def _solve(
    visible: Tracking, log: Log, velocity: np.ndarray, place: np.ndarray, usual: np.ndarray, axis: int
) -> np.ndarray:
    frames, agents = visible.seen.shape
    seconds = np.arange(frames) // FRAME_RATE
    # Each frame's row of blocks: with itself, with the next frame and with the one after.
    blocks = np.zeros((frames, agents, 3 * agents))
    here, following, after = np.split(blocks, 3, axis=-1)

    moves = velocity[seconds[:-1]]
    here[:] = place[seconds]
    here[:-1] += moves
    here[1:] += moves
    following[:-1] -= moves

    # An acceleration is the sum of three frames times 1, -2 and 1. These are the terms of its square.
    bend = np.where(visible.is_ball, BALL_ACCELERATION, PLAYER_ACCELERATION) * FRAME_RATE**4
    for block, terms in (here, (1, 4, 1)), (following, (-2, -2)), (after, (1,)):
        for first, term in enumerate(terms):
            _diagonal(block)[first : first + max(frames - 2, 0)] += term * bend

    _diagonal(here)[:] += SIGHTING * visible.seen
    pulls = (place @ usual)[seconds] + SIGHTING * np.nan_to_num(visible.positions[..., axis])
    _pin_ball(here, pulls, visible, log, axis)

    # Read each row from its diagonal on, which is the layout that LAPACK takes.
    frame_stride, row_stride, item = blocks.strides
    band = as_strided(blocks, (frames, agents, 2 * agents + 1), (frame_stride, row_stride + item, item))
    band = band.reshape(frames * agents, -1).T
    solution = solveh_banded(band, pulls.ravel(), lower=True, overwrite_ab=True, check_finite=False)
    return solution.reshape(frames, agents).astype(np.float32)


def _pin_ball(here: np.ndarray, pulls: np.ndarray, visible: Tracking, log: Log, axis: int) -> None:
    events, ball = log.events, visible.is_ball.argmax()
    frames, places = events.frames(visible.times), events.positions[:, axis]
    weights = ~np.isnan(places) * EVENT / (log.metres**2 + EVENT_FLOOR)
    np.add.at(here, (frames, ball, ball), weights)
    np.add.at(pulls, (frames, ball), weights * np.nan_to_num(places))
    frames, actors = frames[events.agents != NOBODY], events.agents[events.agents != NOBODY]
    for row, column, sign in (ball, ball, 1), (actors, actors, 1), (ball, actors, -1), (actors, ball, -1):
        np.add.at(here, (frames, row, column), sign * TOUCH)


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    """A view that can be written to."""
    return np.einsum("tii->ti", matrices)
