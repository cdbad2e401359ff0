"""Events, and how to derive touches from the ball's track when nobody logged any."""

from dataclasses import dataclass

import numpy as np

from .tracking import Tracking

MIN_VELOCITY_JUMP = 3.0  # m/s
MAX_REACH = 2.0  # m
TIME_BLUR = 0.3  # s, a standard deviation
POSITION_BLUR = 2.5  # m along each axis, a standard deviation


@dataclass(frozen=True)
class Events:
    times: np.ndarray  # (length,) seconds, increasing, on the tracking's clock
    positions: np.ndarray  # (length, 2)
    agents: np.ndarray  # (length,) who acted, as indices into the tracking's agents


def derive_touches(tracking: Tracking) -> Events:
    """A touch is a peak in the change of the ball's velocity, within a player's reach."""
    velocity = np.diff(tracking.ball, axis=0) / np.diff(tracking.times)[:, None]
    jump = np.pad(np.nan_to_num(np.linalg.norm(np.diff(velocity, axis=0), axis=-1)), 1)
    frames = np.flatnonzero(
        (jump >= MIN_VELOCITY_JUMP) & (jump > np.roll(jump, 1)) & (jump >= np.roll(jump, -1))
    )

    distances = np.linalg.norm(tracking.positions[frames] - tracking.ball[frames, None], axis=-1)
    distances[np.isnan(distances) | tracking.is_ball] = np.inf
    within_reach = distances.min(axis=1) <= MAX_REACH
    frames = frames[within_reach]
    return Events(tracking.times[frames], tracking.ball[frames], distances[within_reach].argmin(axis=1))


def blur(events: Events, rng: np.random.Generator) -> Events:
    """Add noise to times and places, so that an event does not give the ball's position away."""
    times = rng.normal(events.times, TIME_BLUR)
    positions = rng.normal(events.positions, POSITION_BLUR).astype(np.float32)
    order = np.argsort(times)
    return Events(times[order], positions[order], events.agents[order])


def ball_between_events(events: Events, times: np.ndarray) -> np.ndarray:
    """The ball on straight lines from each event to the next, (time, 2). NaN if there are no events."""
    if len(events.times) == 0:
        return np.full((len(times), 2), np.nan, dtype=np.float32)
    return np.stack([np.interp(times, events.times, axis) for axis in events.positions.T], axis=-1)
