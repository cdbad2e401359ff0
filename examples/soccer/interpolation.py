"""Straight lines between sightings: the paper's baseline, and helpers for tracks with gaps."""

import numpy as np

from .tracking import Events, Tracking


def usual_step(times: np.ndarray, if_alone: float) -> float:
    """The median seconds between frames, or `if_alone` for a single frame."""
    return float(np.median(np.diff(times))) if len(times) > 1 else if_alone


def on_lines(times: np.ndarray, known_times: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Follow straight lines through `points`, (known, 2), holding the ends."""
    return np.stack([np.interp(times, known_times, axis) for axis in points.T], axis=-1)


def fill_gaps(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Interpolate the NaNs along the first axis, holding the ends. A series that is all NaN stays so."""
    series = values.reshape(len(times), -1).T.copy()
    for row in series:
        known = ~np.isnan(row)
        if known.any():
            row[~known] = np.interp(times[~known], times[known], row[known])
    return series.T.reshape(values.shape)


def centroid(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average (time, agents, 2) over the agents, ignoring NaNs. It is NaN in a frame with no weight."""
    known = ~np.isnan(points[..., 0])
    weights = (weights * known).astype(points.dtype)[:, None]
    with np.errstate(invalid="ignore"):
        return (weights @ np.where(known[..., None], points, 0))[:, 0] / weights.sum(axis=-1)


def interpolate_linearly(tracking: Tracking) -> np.ndarray:
    """Return every agent's position in every frame, (time, agents, 2).

    A player who is never seen stands at their team's centroid. Failing that, and for a ball that is never
    seen, the centroid of everyone serves, and then the centre spot.
    """
    lines = fill_gaps(tracking.times, tracking.positions)
    everyone = np.nan_to_num(centroid(lines, tracking.on_pitch))
    positions = lines.copy()
    for agent in np.flatnonzero(~tracking.seen.any(axis=0)):
        team = centroid(lines, tracking.on_pitch & (tracking.sides == tracking.sides[agent]))
        positions[:, agent] = np.where(np.isnan(team), everyone, team)
    return positions


def straight_lines(visible: Tracking, events: Events) -> np.ndarray:
    """The baseline: players on lines between their sightings, and the ball on lines between the events."""
    positions, placed = interpolate_linearly(visible), events.select(~np.isnan(events.positions[:, 0]))
    ball = on_lines(visible.times, placed.times, placed.positions) if len(placed.times) else np.zeros((1, 2))
    positions[:, visible.is_ball] = ball[:, None]
    return positions


def usual_offsets(tracking: Tracking, tracks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outfield players' centroid, (time, 1, 2), and each agent's mean offset from it, (agents, 2)."""
    crowd = np.nan_to_num(centroid(tracks, tracking.on_pitch & tracking.is_outfield))[:, None]
    return crowd, np.nan_to_num(centroid((tracks - crowd).swapaxes(0, 1), tracking.on_pitch.T))
