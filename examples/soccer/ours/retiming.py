"""Judge how exact a log of events is, and move each event to when its actor was at its place."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..simulation.touches import POSITION_BLUR, TIME_BLUR
from ..tracking import FRAME_RATE, NOBODY, Events, Tracking

DELAYS = np.arange(-4 * FRAME_RATE, 4 * FRAME_RATE + 1) / FRAME_RATE
# The standard deviations that are tried. Each is judged by how likely it makes the log.
SECONDS = np.geomspace(0.15, 2, 9)
METRES = np.geomspace(0.8, 5, 9)
STRAY = 2e-5  # the density, for each square metre, of places that have nothing to do with the actor


class Log(NamedTuple):
    events: Events
    seconds: float  # the standard deviation of the logged times
    metres: float  # the same of the logged places about the actors, along each axis


def misses(visible: Tracking, events: Events, delays: np.ndarray) -> np.ndarray:
    """(events, delays): how far each event's place is from its actor so much later, or with no actor from
    the nearest player. NaN if they are unseen."""
    frames = np.round((events.times[:, None] - visible.times[0]) * FRAME_RATE) + np.round(delays * FRAME_RATE)
    frames, places = frames.astype(int).clip(0, len(visible.times) - 1), events.positions[:, None]
    distances = np.linalg.norm(visible.positions[frames, events.agents[:, None]] - places, axis=-1)
    for event in np.flatnonzero(events.agents == NOBODY):
        everyone = np.linalg.norm(visible.positions[frames[event]] - places[event], axis=-1)
        distances[event] = np.fmin.reduce(everyone, axis=-1)
    return distances


def retime(visible: Tracking, events: Events) -> Log:
    """Only events whose actor is in view around their time can be judged or moved."""
    named = np.flatnonzero(events.agents != NOBODY)
    squares = misses(visible, events.select(named), DELAYS) ** 2
    in_view = ~np.isnan(squares[:, np.abs(DELAYS) <= 0.61]).any(axis=1)
    witnessed, squares = named[in_view], squares[in_view]

    timings = np.exp(-((DELAYS / SECONDS[:, None]) ** 2) / 2)  # (seconds, delays)
    variances = METRES[:, None, None] ** 2
    fits = np.nan_to_num(np.exp(-squares / (2 * variances)) / (2 * np.pi * variances) + STRAY)
    likelihoods = fits @ timings.T / (~np.isnan(squares) @ timings.T)  # (metres, events, seconds)
    # A weak prior settles a short log.
    prior = np.log(METRES / POSITION_BLUR)[:, None] ** 2 + np.log(SECONDS / TIME_BLUR) ** 2 / 2
    evidence = np.log(likelihoods).sum(axis=1) - prior
    belief = np.exp(evidence - evidence.max())
    belief /= belief.sum()

    seconds, metres = belief.sum(axis=0) @ SECONDS, belief.sum(axis=1) @ METRES
    chances = np.einsum("ms,med,sd->ed", belief, fits, timings, optimize=True)
    times = events.times.copy()
    # A tight clock is better than what the places say, since the ball is never quite at its actor.
    times[witnessed] += np.interp(seconds, (0.4, 0.8), (0, 1)) * chances @ DELAYS / chances.sum(axis=1)
    return Log(replace(events, times=times).in_order(), float(seconds), float(metres))
