"""Detections that cannot be right."""

import numpy as np

from ..tracking import PITCH_SIZE, Tracking

OFF_PITCH_MARGIN = 5.0  # m
TOP_SPEED, TOP_DETECTED_SPEED, TOP_BALL_SPEED = 11.5, 15.0, 45.0  # m/s
JITTER = 1.5  # m between detections in consecutive frames


def top_speeds(tracking: Tracking, players: float = TOP_SPEED) -> np.ndarray:
    return np.where(tracking.is_ball, TOP_BALL_SPEED, players)


def drop_wild(tracking: Tracking) -> Tracking:
    """For training: forget detections far off the pitch, and both ends of an impossibly fast move."""
    plausible = _near_the_pitch(tracking)
    for agent, top_speed in enumerate(top_speeds(tracking, TOP_DETECTED_SPEED)):
        frames = np.flatnonzero(plausible[:, agent])
        distances = np.linalg.norm(np.diff(tracking.positions[frames, agent], axis=0), axis=-1)
        too_fast = np.flatnonzero(distances > top_speed * np.diff(tracking.times[frames]))
        plausible[frames[[*too_fast, *too_fast + 1]], agent] = False
    return tracking.keep(plausible)


def drop_contradictions(tracking: Tracking) -> Tracking:
    """For filling: keep detections that a run can join. Where none can, the shorter stretch gives way."""
    plausible = _near_the_pitch(tracking) & tracking.on_pitch
    for agent, top_speed in enumerate(top_speeds(tracking)):
        while True:
            frames = np.flatnonzero(plausible[:, agent])
            distances = np.linalg.norm(np.diff(tracking.positions[frames, agent], axis=0), axis=-1)
            reach = top_speed * np.diff(tracking.times[frames]) + JITTER * (np.diff(frames) == 1)
            if len(breaks := np.flatnonzero(distances > reach)) == 0:
                break
            lengths = np.diff(breaks, prepend=-1, append=len(frames) - 1)
            plausible[frames[breaks + (lengths[1:] <= lengths[:-1])], agent] = False
    return tracking.keep(plausible)


def _near_the_pitch(tracking: Tracking) -> np.ndarray:
    return (np.abs(tracking.positions) <= PITCH_SIZE / 2 + OFF_PITCH_MARGIN).all(axis=-1)
