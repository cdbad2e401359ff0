"""What a filled track must obey, whatever the model says: the pitch, the kick-off and a top speed."""

import numpy as np

from ..files.outliers import OFF_PITCH_MARGIN, top_speeds
from ..interpolation import on_lines
from ..tracking import PITCH_SIZE, Events, Tracking

WHOLE_HALF = 2690.0  # s
CENTRE_CIRCLE = 9.15  # m
LONGEST_SETTLING = 15.0  # s over which players leave their places at the kick-off


def enforce(positions: np.ndarray, visible: Tracking, events: Events) -> None:
    """Change (time, agents, 2) in place, where it is unseen."""
    limits, times = PITCH_SIZE / 2 + OFF_PITCH_MARGIN, visible.times
    positions.clip(-limits, limits, out=positions)
    if _starts_with_kick_off(visible, events):
        first_seen = np.where(visible.seen, times[:, None] - times[0], LONGEST_SETTLING).min(axis=0)
        fade = 1 - (times[:, None] - times[0]) / first_seen.clip(1e-6, LONGEST_SETTLING)
        moves = (_lined_up(positions[0], visible) - positions[0]) * ~visible.seen[0, :, None]
        positions += fade.clip(0)[..., None] * moves
    for agent, top_speed in enumerate(top_speeds(visible)):
        fixed = visible.seen[:, agent] if visible.seen[:, agent].any() else times == times[0]
        positions[:, agent] = _slowed(times, positions[:, agent], fixed, top_speed)


def _starts_with_kick_off(visible: Tracking, events: Events) -> bool:
    """A whole half does, and so does a period with the ball on the spot, unless someone is seen offside."""
    first = np.append(events.positions[events.times < visible.times[0] + 1], visible.ball[:1], axis=0)
    offside = (visible.positions[0, :, 0] * visible.sides < -3).any() or np.hypot(*visible.ball[0]) > 3
    return bool((np.ptp(visible.times) > WHOLE_HALF or (np.hypot(*first.T) < 1).any()) and not offside)


def _lined_up(places: np.ndarray, visible: Tracking) -> np.ndarray:
    """Each team in its half, the ball on the spot, and only the team that is nearest to it in the circle."""
    depths = np.maximum(places[:, 0] * visible.sides, 0.5)
    places = np.stack([depths * visible.sides, places[:, 1] * ~visible.is_ball], axis=-1)
    distances = np.where(visible.on_pitch[0] & ~visible.is_ball, np.hypot(*places.T), np.inf)
    waiting = visible.sides != visible.sides[distances.argmin()]
    return places * np.maximum(waiting * CENTRE_CIRCLE / distances, 1)[:, None]


def _slowed(times: np.ndarray, track: np.ndarray, fixed: np.ndarray, top_speed: float) -> np.ndarray:
    """Straighten each gap between `fixed` frames just enough."""
    line, gaps = on_lines(times, times[fixed], track[fixed]), fixed.cumsum()
    whole, straight, bend = (np.hypot(*np.diff(each, axis=0).T) for each in (track, line, track - line))
    reach, shares = top_speed * np.diff(times), np.ones(gaps[-1] + 1)
    fast = (whole > reach) & (bend > 0)
    np.minimum.at(shares, gaps[:-1][fast], (reach - straight)[fast].clip(0) / bend[fast])
    return line + shares[gaps, None] * (track - line)
