"""Move tracking between a file's own clock and the regular one that the systems work on."""

from dataclasses import replace

import numpy as np

from ..interpolation import on_lines, usual_step
from ..tracking import FRAME_RATE, Tracking, nearest_frames

JOIN_SECONDS = 0.6  # how soon a filled track forgets its distance from the nearest sighting


def regular_clock(times: np.ndarray) -> np.ndarray:
    return times[0] + np.arange(np.ceil((times[-1] - times[0]) * FRAME_RATE - 1e-3) + 1) / FRAME_RATE


def resample(tracking: Tracking, times: np.ndarray) -> Tracking:
    """An agent is seen within half a frame of a sighting, and between two in consecutive frames."""
    step = usual_step(tracking.times, if_alone=0.0)
    positions = np.full((len(times), len(tracking.roles), 2), np.nan, dtype=np.float32)
    for agent, seen in enumerate(tracking.seen.T):
        if seen.any():
            since, until = _waits(times, tracking.times[seen])
            known = (np.minimum(since, until) <= 0.5 / FRAME_RATE) | (since + until <= 1.5 * step)
            track = on_lines(times[known], tracking.times[seen], tracking.positions[seen, agent])
            positions[known, agent] = track
    on_pitch = tracking.on_pitch[nearest_frames(times, tracking.times)] | ~np.isnan(positions[..., 0])
    return replace(tracking, times=times, positions=positions, on_pitch=on_pitch)


def back_to_sightings(positions: np.ndarray, times: np.ndarray, sightings: Tracking) -> np.ndarray:
    """Put complete `positions` on the clock of `sightings`, and bend them smoothly to pass through each."""
    tracks = np.stack([on_lines(sightings.times, times, track) for track in positions.swapaxes(0, 1)], axis=1)
    for agent in np.flatnonzero(sightings.seen.any(axis=0)):
        seen = sightings.seen[:, agent]
        misses = sightings.positions[seen, agent] - tracks[seen, agent, :2]
        wait = np.minimum(*_waits(sightings.times, sightings.times[seen]))
        fade = np.exp(-((wait[:, None] / JOIN_SECONDS) ** 2) / 2)
        tracks[:, agent, :2] += fade * on_lines(sightings.times, sightings.times[seen], misses)
    return tracks


def _waits(times: np.ndarray, sighted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The seconds since the last sighting, and until the next."""
    padded = np.concatenate([[-np.inf], sighted, [np.inf]])
    following = np.searchsorted(padded, times)
    return times - padded[following - 1], padded[following] - times
