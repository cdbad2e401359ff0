"""Derive touches from the ball's track, when nobody logged any."""

from dataclasses import replace

import numpy as np

from ..tracking import EVENT_TYPES, NOBODY, Events, Tracking

MIN_VELOCITY_JUMP = 3.0  # m/s
MAX_REACH = 2.0  # m
TIME_BLUR = 0.3  # s, a standard deviation
POSITION_BLUR = 2.5  # m along each axis, a standard deviation


def derive_touches(tracking: Tracking) -> Events:
    """A touch is a peak in the change of the ball's velocity, within a player's reach.

    It is a control if the same player has the next touch, and otherwise a pass.
    """
    velocity = np.diff(tracking.ball, axis=0) / np.diff(tracking.times)[:, None]
    jump = np.pad(np.nan_to_num(np.linalg.norm(np.diff(velocity, axis=0), axis=-1)), 1)
    frames = np.flatnonzero(
        (jump >= MIN_VELOCITY_JUMP) & (jump > np.roll(jump, 1)) & (jump >= np.roll(jump, -1))
    )

    distances = np.linalg.norm(tracking.positions[frames] - tracking.ball[frames, None], axis=-1)
    distances[np.isnan(distances) | tracking.is_ball] = np.inf
    within_reach = distances.min(axis=1) <= MAX_REACH
    frames, agents = frames[within_reach], distances[within_reach].argmin(axis=1)
    keeps = np.diff(agents, append=NOBODY) == 0
    types = np.where(keeps, EVENT_TYPES.index("control"), EVENT_TYPES.index("pass"))
    return Events(tracking.times[frames], tracking.ball[frames], agents, types)


def blur(
    events: Events, rng: np.random.Generator, seconds: float = TIME_BLUR, metres: float = POSITION_BLUR
) -> Events:
    """Add noise to times and places, so that an event does not give the ball's position away."""
    times = rng.normal(events.times, seconds)
    positions = rng.normal(events.positions, metres).astype(np.float32)
    return replace(events, times=times, positions=positions).in_order()
