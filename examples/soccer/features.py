"""Our inputs: each agent's smoothed track, and how it relates to the sightings, the crowd and the events.

Nothing here sees the answers. Event types and outfield roles are not read, so unknown ones do no harm.
A change to what a feature means needs a new checkpoint format.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from .inputs import Encoding, Inputs, as_inputs, join
from .interpolation import interpolate_linearly, usual_offsets
from .ours.retiming import retime
from .ours.smoother import smooth
from .ours.viewpoint import camera_side
from .simulation.camera import Pinhole
from .tracking import FRAME_RATE, NOBODY, PITCH_SIZE, Events, Tracking

TOKEN_DIM = 75
EVENT_DIM = 4 + TOKEN_DIM

# Typical sizes, which bring each feature near 1.
DISTANCE = 10.0  # m
SPEED = 3.0  # m/s

LONGEST_WAIT = 60.0  # s; longer waits for a sighting or an event, and endless ones, are cut to this


def encode(
    visible: Tracking, events: Events, backwards: bool = False, anchors: np.ndarray | None = None
) -> Inputs:
    """Encode a whole period as a batch of one, so that a window cut from it knows of sightings outside it.

    The camera should be on the side of negative y. `backwards` says that the period has been reversed.
    """
    anchors = smooth(visible, events) if anchors is None else anchors
    log = retime(visible, events)
    events = log.events

    since, motion_before = _last_sighting(visible, anchors)
    until, motion_after = (array[::-1] for array in _last_sighting(visible.reverse(), anchors[::-1]))
    since_event, event_before = _last_event(visible, events, anchors)
    until_event, event_after = (
        array[::-1] for array in _last_event(visible.reverse(), events.reverse(), anchors[::-1])
    )
    gap = _freedom(since, until)
    event_gap = _freedom(since_event, until_event)
    gap = np.where(visible.is_ball, np.minimum(gap, 2 * event_gap + 1), gap)

    tokens = join(
        gap.shape,
        *_places(visible, anchors),
        *_view(visible, anchors),
        motion_before,
        motion_after,
        event_before,
        event_after,
        np.log1p(np.stack([since, until, gap], axis=-1)) / 2,
        np.log1p(event_gap)[..., None],
        visible.seen[..., None],
        np.stack([visible.sides, visible.is_ball * 2, visible.is_goalkeeper * 2], axis=-1),
        np.array([backwards - 0.5, np.log(log.seconds) + 1, np.log(log.metres) - 1]),
    )

    # An event holds its place, and the token of its actor or else of the ball.
    frames, ball = events.frames(visible.times), visible.is_ball.argmax()
    actors = np.where(events.agents == NOBODY, ball, events.agents)
    misses = (np.nan_to_num(events.positions - anchors[frames, agents]) / SPEED for agents in (actors, ball))
    return as_inputs(
        visible,
        events,
        tokens=tokens,
        anchors=anchors,
        scales=0.3 + 1.5 * np.sqrt(gap),
        event_tokens=join(frames.shape, *misses, tokens[frames, actors]),
    )


def _freedom(since: np.ndarray, until: np.ndarray) -> np.ndarray:
    """A path pinned at both ends strays most in the middle, and not at all at either end."""
    return since * until / np.maximum(since + until, 1e-6)


def _squash(vectors: np.ndarray) -> np.ndarray:
    """Keep the detail of short offsets, and stop long ones from dominating."""
    return np.arcsinh(vectors / np.float32(DISTANCE / 2))


def _later(tracks: np.ndarray, seconds: float) -> np.ndarray:
    return tracks.take(np.arange(len(tracks)) + round(seconds * FRAME_RATE), axis=0, mode="clip")


def _places(visible: Tracking, anchors: np.ndarray) -> list[np.ndarray]:
    centre, usual = usual_offsets(visible, anchors)
    ball, offsets = anchors[:, visible.is_ball], anchors - centre
    before, after = anchors - _later(anchors, -0.6), _later(anchors, 0.6) - anchors
    return [
        anchors / (PITCH_SIZE / 3),
        visible.sides[:, None] * anchors[..., :1] / (PITCH_SIZE[0] / 3),  # depth towards their own goal
        offsets / DISTANCE,
        (usual - offsets) / DISTANCE,
        _squash(interpolate_linearly(visible) - anchors),
        _squash(ball - anchors),
        np.log1p(np.linalg.norm(ball - anchors, axis=-1, keepdims=True)) - 2.5,
        np.arcsinh((before + after) / SPEED),
        np.arcsinh(after - before),
        *(_squash(2 * (_later(centre, seconds) - centre)) for seconds in (-2, 2)),
        *(_squash(_later(ball, seconds) - ball) for seconds in (-2, 2)),
    ]


def _view(visible: Tracking, anchors: np.ndarray) -> list[np.ndarray]:
    """Where each agent would be in a typical camera's picture, beside those who are in it and the ball.

    Someone unseen is probably outside the picture, and the ball is probably near its middle.
    """
    camera = Pinhole()
    x, depth = anchors[..., 0], np.maximum(anchors[..., 1] + camera.distance, 1)
    angles = np.stack([np.arctan2(x, depth), np.arctan2(np.hypot(x, depth), camera.height)], axis=-1) * 10
    seen = (visible.seen & ~visible.is_ball)[..., None]
    is_live = seen.any(axis=1, keepdims=True)
    lowest = np.where(seen, angles, 100).min(axis=1, keepdims=True)
    highest = np.where(seen, angles, -100).max(axis=1, keepdims=True)
    aim = gaussian_filter1d(angles[:, visible.is_ball], camera.smoothing * FRAME_RATE, axis=0)
    return [
        np.tanh(angles - lowest) * is_live,
        np.tanh(highest - angles) * is_live,
        (lowest - aim) * is_live / 2,
        (highest - aim) * is_live / 2,
        (angles - aim) / 2,
        is_live,
        seen.sum(axis=1, keepdims=True) / 10,
    ]


def _last_sighting(visible: Tracking, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The seconds since each agent was seen, and their velocity then beside the way from there to here."""
    seen, times = visible.seen, visible.times
    last = np.maximum.accumulate(np.where(seen, np.arange(len(times))[:, None], 0))
    agents = np.arange(seen.shape[1])
    wait = np.where(seen[last, agents], times[:, None] - times[last], np.inf)
    place = anchors[last, agents]
    velocity = (place - anchors[np.maximum(last - 2, 0), agents]) * (FRAME_RATE / 2)
    motion = join(wait.shape, np.arcsinh(velocity / SPEED), _squash(anchors - place))
    return np.minimum(wait, LONGEST_WAIT).astype(np.float32), motion * np.isfinite(wait)[..., None]


def _last_event(visible: Tracking, events: Events, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The seconds since the last event, (time, 1), and how each agent stands to it and to its actor."""
    shape, frames = visible.seen.shape, np.arange(len(anchors))
    if len(events.times) == 0:
        return np.full((len(frames), 1), LONGEST_WAIT), np.zeros((*shape, 10), np.float32)
    index = np.searchsorted(events.times, visible.times, side="right") - 1
    last = events.select(index)
    wait = np.where(index < 0, LONGEST_WAIT, np.minimum(visible.times - last.times, LONGEST_WAIT))[:, None]
    named = (last.agents != NOBODY)[:, None, None]
    side = visible.sides[last.agents, None, None] * named
    description = join(
        shape,
        _squash(np.nan_to_num(last.positions[:, None] - anchors)),
        _squash(anchors[frames, last.agents, None] - anchors) * named,
        2 * (last.agents[:, None] == np.arange(shape[1]))[..., None],
        side,
        side * visible.sides[:, None],
        (np.diff(events.agents, append=NOBODY) == 0)[index, None, None] * named,  # the actor keeps the ball
        np.exp(-wait / 0.5)[..., None] * 2,
        np.exp(-wait / 3)[..., None] * 2,
    )
    return wait, description * (index >= 0)[:, None, None]


OURS = Encoding(TOKEN_DIM, EVENT_DIM, encode, smooth, camera_side, reversible=True, steps_per_passage=8)
