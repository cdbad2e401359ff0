"""Tracking and events: where each agent was and what they did, in metres from the centre spot."""

from dataclasses import dataclass, replace

import numpy as np

PITCH_SIZE = np.array([105.0, 68.0], dtype=np.float32)
ROLES = ("ball", "goalkeeper", "defender", "midfielder", "forward", "outfield")
FRAME_RATE = 5  # Hz, at which every system works
EVENT_TYPES = ("pass", "control", "shot", "other")
NOBODY = -1


@dataclass(frozen=True)
class Tracking:
    """One period of a match, or a part of one. The agents are the players and one ball, in any order."""

    times: np.ndarray  # (time,) seconds, increasing
    positions: np.ndarray  # (time, agents, 2), NaN where the agent is unseen
    on_pitch: np.ndarray  # (time, agents), False before coming on and after going off
    roles: np.ndarray  # (agents,) indices into ROLES
    sides: np.ndarray  # (agents,) the sign of x at the goal that the agent defends; 0 for the ball
    shirts: np.ndarray  # (agents,) numbers that say who is who; no model reads them

    @property
    def seen(self) -> np.ndarray:
        return ~np.isnan(self.positions[..., 0])

    @property
    def is_ball(self) -> np.ndarray:
        return self.roles == ROLES.index("ball")

    @property
    def ball(self) -> np.ndarray:
        """The ball's positions, (time, 2)."""
        return self.positions[:, self.is_ball.argmax()]

    @property
    def is_goalkeeper(self) -> np.ndarray:
        return self.roles == ROLES.index("goalkeeper")

    @property
    def is_outfield(self) -> np.ndarray:
        return ~self.is_ball & ~self.is_goalkeeper

    @property
    def speeds(self) -> np.ndarray:
        """Of each move from the frame before, in m/s: (time, agents). NaN if either end is unseen."""
        moves = np.linalg.norm(np.diff(self.positions, axis=0, prepend=np.nan), axis=-1)
        return moves / np.diff(self.times, prepend=np.nan)[:, None]

    def cut(self, frames: slice) -> "Tracking":
        return replace(
            self, times=self.times[frames], positions=self.positions[frames], on_pitch=self.on_pitch[frames]
        )

    def keep(self, visible: np.ndarray) -> "Tracking":
        """Forget the detections where `visible`, which broadcasts to (time, agents), is False."""
        return replace(self, positions=np.where(visible[..., None], self.positions, np.nan))

    def mirror(self, x_sign: int, y_sign: int) -> "Tracking":
        signs = np.array([x_sign, y_sign], dtype=np.float32)
        return replace(self, positions=self.positions * signs, sides=self.sides * x_sign)

    def reverse(self) -> "Tracking":
        """Play the period backwards, on a clock that is the negative of this one."""
        backwards = self.cut(slice(None, None, -1))
        return replace(backwards, times=-backwards.times)


@dataclass(frozen=True)
class Events:
    times: np.ndarray  # (length,) seconds, increasing, on the tracking's clock
    positions: np.ndarray  # (length, 2), NaN where the log has no place
    agents: np.ndarray  # (length,) who acted, as indices into the tracking's agents, or NOBODY
    types: np.ndarray  # (length,) indices into EVENT_TYPES

    def select(self, index: np.ndarray | slice) -> "Events":
        return Events(self.times[index], self.positions[index], self.agents[index], self.types[index])

    def in_order(self) -> "Events":
        return self.select(np.lexsort((*self.positions.T, self.times)))

    def during(self, times: np.ndarray) -> "Events":
        return self.select((times[0] <= self.times) & (self.times < times[-1] + 1 / FRAME_RATE))

    def mirror(self, x_sign: int, y_sign: int) -> "Events":
        return replace(self, positions=self.positions * np.array([x_sign, y_sign], dtype=np.float32))

    def reverse(self) -> "Events":
        return replace(self, times=-self.times).select(slice(None, None, -1))

    def frames(self, times: np.ndarray) -> np.ndarray:
        """The index of the frame nearest to each event."""
        return nearest_frames(self.times, times)

    def of_actors(self, tracks: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Look up (time, agents, n) for each event's actor at its moment. NaN if nobody acted."""
        return np.where((self.agents != NOBODY)[:, None], tracks[self.frames(times), self.agents], np.nan)


NO_EVENTS = Events(np.zeros(0), np.zeros((0, 2), np.float32), np.zeros(0, int), np.zeros(0, int))


def nearest_frames(moments: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The index in `times` that is nearest to each moment."""
    return np.interp(moments, times, np.arange(len(times))).round().astype(int)
