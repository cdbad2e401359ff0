"""Ways to make one match stand for many: other shapes and paces, other cameras, other event logs."""

from dataclasses import replace

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.ndimage import distance_transform_edt, gaussian_filter1d

from ..interpolation import centroid, fill_gaps
from ..tracking import EVENT_TYPES, FRAME_RATE, NO_EVENTS, NOBODY, PITCH_SIZE, Events, Tracking
from .camera import Pinhole, smooth_noise
from .touches import blur


def stand_in(broadcast: Tracking, guess: np.ndarray, rng: np.random.Generator) -> Tracking:
    """A simulated truth for the frames that show play: unseen players stray from the guess, as real ones do.

    Learning from detections alone would teach a model that everyone is near the picture.
    """
    waits = distance_transform_edt(~broadcast.seen, sampling=(1 / FRAME_RATE, 1e3))
    metres = gaussian_filter1d(np.sqrt(waits).clip(max=3.5), 2, axis=0) * ~broadcast.is_ball
    positions = (guess + metres[..., None] * smooth_noise(guess.shape, 2.5, rng)).astype(np.float32)
    live = broadcast.seen.any(axis=1, keepdims=True)
    return replace(broadcast, positions=positions).keep(broadcast.on_pitch & live)


def change_pace(truth: Tracking, events: Events, rng: np.random.Generator) -> tuple[Tracking, Events]:
    pace = rng.uniform(0.85, 1.3)
    frames = np.arange(0, len(truth.times) - 1, pace)
    positions = make_interp_spline(np.arange(len(truth.times)), truth.positions, k=1, check_finite=False)
    paced = replace(
        truth,
        times=np.arange(len(frames)) / FRAME_RATE,
        positions=positions(frames).astype(np.float32),
        on_pitch=truth.on_pitch[frames.astype(int)],
    )
    return paced, replace(events, times=(events.times - truth.times[0]) / pace)


def change_shape(truth: Tracking, events: Events, rng: np.random.Generator) -> tuple[Tracking, Events]:
    """Stretch the teams and move each player's place in them. The ball stays with whoever touches it."""
    tracks = np.nan_to_num(fill_gaps(truth.times, truth.positions))
    outfield = truth.is_outfield
    centre = np.nan_to_num(centroid(tracks, truth.on_pitch & outfield))[:, None]
    stretch = rng.uniform(-0.2, 0.15, 2) + rng.normal(0, 0.06, (3, 2))[truth.sides]
    places = rng.normal(0, rng.uniform(0, 3), tracks.shape[1:])
    roaming = rng.uniform(0, 2) * smooth_noise(tracks.shape, 8.0, rng)
    sway = centre * rng.uniform(-0.2, 0.2, 2) + 2 * smooth_noise(centre.shape, 15.0, rng)
    keeping = rng.uniform(-0.15, 0.1, (len(outfield), 2)) * (
        tracks - np.outer(truth.sides, PITCH_SIZE / 2 * [1, 0])
    )
    moves = np.where(outfield[:, None], stretch * (tracks - centre) + places + roaming + sway, 2 * keeping)
    limits = np.maximum(PITCH_SIZE / 2, np.abs(tracks))
    moves = np.clip(tracks + moves, -limits, limits) - tracks

    carried = np.full_like(truth.ball, np.nan)
    carried[events.frames(truth.times)] = events.of_actors(moves, truth.times)
    carried = np.nan_to_num(fill_gaps(truth.times, carried))
    moves[:, truth.is_ball] = carried[:, None]
    return (
        replace(truth, positions=(truth.positions + moves).astype(np.float32)),
        replace(events, positions=events.positions + carried[events.frames(truth.times)]),
    )


def other_camera(rng: np.random.Generator) -> Pinhole:
    return Pinhole(
        distance=rng.uniform(48, 66),
        height=rng.uniform(14, 26),
        view=rng.uniform(26, 42),
        smoothing=rng.uniform(0.6, 2),
        tilt=rng.uniform(0.6, 1),
        wander=rng.uniform(0, 3),
        cut_interval=rng.uniform(15, 60),
        noise=rng.uniform(0.1, 0.7),
        missed=rng.choice([0, 0.05, 0.15]),
        ball_seen=rng.choice([0, rng.uniform(0.3, 1)], p=[0.8, 0.2]),
    )


def lose_a_player(visible: Tracking, rng: np.random.Generator) -> Tracking:
    """One player is never seen."""
    return visible.keep(np.arange(len(visible.roles)) != rng.integers(len(visible.roles)))


def other_log(events: Events, tracking: Tracking, rng: np.random.Generator) -> Events:
    """The events as people might log them: exact, or with gaps, duels and a loose clock. Or not at all."""
    if rng.random() < 0.4:  # a player's first and last touches, placed from the video
        is_end = np.diff(events.agents, prepend=NOBODY) | np.diff(events.agents, append=NOBODY)
        return blur(events.select(is_end != 0), rng, seconds=rng.uniform(0, 0.12), metres=rng.uniform(0, 0.7))
    if rng.random() < 0.08:
        return NO_EVENTS

    def some(most: float) -> np.ndarray:
        return rng.random(len(events.times)) < rng.uniform(0, most)

    if rng.random() < 0.6:  # no receptions or carries
        events = events.select(events.types != EVENT_TYPES.index("control"))
    events = events.select(~some(0.2))

    distances = np.linalg.norm(
        tracking.positions[events.frames(tracking.times)] - events.positions[:, None], axis=-1
    )
    distances[np.isnan(distances) | (tracking.sides != -tracking.sides[events.agents, None])] = np.inf
    duels = replace(events, agents=distances.argmin(axis=1)).select(some(1) & (distances.min(axis=1) < 3))
    events = Events(*map(np.concatenate, zip(vars(events).values(), vars(duels).values(), strict=True)))
    events = events.in_order()

    seconds = np.exp(rng.uniform(np.log(0.15), np.log(1.5)))
    times = np.sort(rng.normal(events.times + rng.normal(0, seconds / 2), seconds))  # the order is right
    events = replace(
        events,
        times=times,
        positions=np.where(some(0.04)[:, None], np.nan, events.positions),
        agents=np.where(some(0.04), NOBODY, events.agents),
    )
    return blur(events, rng, seconds=0.05, metres=rng.uniform(0.3, 3.5))
