"""Turn visible tracking and events into the models' inputs. Nothing here sees the answers."""

import numpy as np
import torch

from .events import Events
from .inputs import Inputs
from .interpolation import centroid, fill_gaps, interpolate_linearly
from .tracking import PITCH_SIZE, ROLES, Tracking

TOKEN_DIM = 25 + len(ROLES)
EVENT_DIM = 4 + TOKEN_DIM

# Typical sizes, which bring each feature near 1.
DISTANCE = 10.0  # m
SPEED = 3.0  # m/s

LONGEST_WAIT = 60.0  # s; longer waits for a sighting, and endless ones, are cut to this


def encode(visible: Tracking, events: Events) -> Inputs:
    """Encode a whole period as a batch of one, so that a window cut from it knows of sightings outside it."""
    anchors = interpolate_linearly(visible)
    since, motion_before = _last_sighting(visible, anchors)
    until, motion_after = (array[::-1] for array in _last_sighting(visible.reverse(), anchors[::-1]))
    # A path pinned at both ends strays most in the middle, and not at all at a sighting.
    gap = since * until / np.maximum(since + until, 1e-6)

    centre = centroid(anchors, visible.on_pitch)[:, None]
    in_view = centroid(visible.positions, visible.on_pitch)
    on_screen = np.nan_to_num(fill_gaps(visible.times, in_view))[:, None]
    features = [
        anchors / (PITCH_SIZE / 4),
        (anchors - centre) / DISTANCE,
        (on_screen - anchors) / DISTANCE,
        _pull_to_usual_place(visible, anchors - centre) / DISTANCE,
        _drift(visible, anchors, since + until) / DISTANCE,
        motion_before,
        motion_after,
        np.log1p(np.stack([since, until, gap], axis=-1)) / 2,
        visible.seen[..., None],
        visible.seen.mean(axis=1)[:, None, None] * 2,  # how full the picture is
        visible.sides[:, None],
        visible.sides[:, None] * anchors[..., :1] / (PITCH_SIZE[0] / 4),  # depth towards their own goal
        np.eye(len(ROLES))[visible.roles],
    ]
    tokens = np.concatenate(
        [np.broadcast_to(part, (*gap.shape, part.shape[-1])) for part in features], axis=-1, dtype=np.float32
    )

    # An event holds its place, and the token of the player who acted.
    frames = np.interp(events.times, visible.times, np.arange(len(visible.times))).round().astype(int)
    event_features = [
        (events.positions - centre[frames, 0]) / DISTANCE,
        (events.positions - anchors[frames, events.agents]) / DISTANCE,
        tokens[frames, events.agents],
    ]
    arrays = {
        "tokens": tokens,
        "mask": visible.on_pitch,
        "times": visible.times,
        "anchors": anchors,
        "scales": np.sqrt(gap) * 2,
        "events": np.concatenate(event_features, axis=-1, dtype=np.float32),
        "event_mask": np.ones(len(frames), dtype=bool),
        "event_times": events.times,
    }
    return Inputs(**{name: torch.from_numpy(array.copy())[None] for name, array in arrays.items()})


def _last_sighting(visible: Tracking, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The seconds since each agent was seen, and their velocity then beside the way from there to here."""
    seen, times = visible.seen, visible.times
    last = np.maximum.accumulate(np.where(seen, np.arange(len(times))[:, None], 0))
    earlier = np.maximum(last - 2, 0)
    agents = np.arange(seen.shape[1])
    wait = np.where(seen[last, agents], times[:, None] - times[last], np.inf)
    elapsed = np.maximum(times[last] - times[earlier], 1e-6).astype(np.float32)
    place = anchors[last, agents]
    velocity = (place - anchors[earlier, agents]) / elapsed[..., None]
    motion = np.concatenate([velocity / SPEED, (anchors - place) / DISTANCE], axis=-1)
    return np.minimum(wait, LONGEST_WAIT).astype(np.float32), motion


def _drift(visible: Tracking, anchors: np.ndarray, unseen_for: np.ndarray) -> np.ndarray:
    """How far the crowd of players has left its own straight line between an agent's sightings."""
    steps = np.diff(anchors, axis=0, prepend=anchors[:1])
    # The shorter an agent's gap, the more their step is trusted.
    crowd = centroid(steps, visible.on_pitch / (unseen_for + 0.2)).cumsum(axis=0)[:, None]
    return np.nan_to_num(crowd - fill_gaps(visible.times, np.where(visible.seen[..., None], crowd, np.nan)))


def _pull_to_usual_place(visible: Tracking, offsets: np.ndarray) -> np.ndarray:
    """The way from an agent's offset from the centre to its average over their time on the pitch."""
    on_pitch = visible.on_pitch[..., None]
    return (offsets * on_pitch).sum(axis=0) / np.maximum(on_pitch.sum(axis=0), 1).astype(np.float32) - offsets
