"""A simulated broadcast: a camera that follows the ball, cuts and noisy detections."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from ..interpolation import centroid, fill_gaps
from ..ours.viewpoint import CAMERA_DISTANCE
from ..tracking import FRAME_RATE, Tracking

ASPECT = 16 / 9
CUT_SECONDS = (2.0, 8.0)
NOISE_SECONDS = 0.6  # detections stay wrong in one direction for about this long


@dataclass(frozen=True)
class Pinhole:
    distance: float = CAMERA_DISTANCE  # m from the centre spot, on the side of negative y
    height: float = 20.0  # m
    view: float = 32.0  # degrees across the picture
    smoothing: float = 1.0  # s over which the aim averages the ball's track
    tilt: float = 0.9  # the share of the ball's y that the aim follows
    wander: float = 0.0  # m by which the aim strays from the ball
    cut_interval: float = 30.0  # s between cuts, on average
    noise: float = 0.5  # m along each axis
    missed: float = 0.0  # the share of players in view that go undetected
    ball_seen: float = 0.0  # the share of frames in view in which the ball is detected

    def film(self, truth: Tracking, rng: np.random.Generator) -> Tracking:
        """Return what a broadcast would have detected."""
        shares = np.where(truth.is_ball, self.ball_seen, 1 - self.missed)
        spells = smooth_noise(truth.seen.shape, 1.0, rng).argsort(axis=0).argsort(axis=0)
        detected = spells < shares * len(truth.times)
        seen = self.sees(truth, self.follow(truth, rng)) & detected & ~self._cuts(truth.times, rng)[:, None]
        noise = self.noise * smooth_noise(truth.positions.shape, NOISE_SECONDS, rng)
        return replace(truth, positions=truth.positions + noise).keep(seen)

    def follow(self, truth: Tracking, rng: np.random.Generator) -> np.ndarray:
        """Aim at the ball, or else the players. Return the picture's right, up and forward, (time, 3, 3)."""
        followed = truth.ball if truth.seen[:, truth.is_ball].any() else centroid(truth.positions, truth.seen)
        followed = np.nan_to_num(fill_gaps(truth.times, followed))
        aim = gaussian_filter1d(followed, self.smoothing * FRAME_RATE, axis=0) * [1, self.tilt]
        aim += self.wander * smooth_noise(aim.shape, 2.0, rng)

        forward = self._from_camera(aim)
        right = np.cross(forward, [0, 0, 1])
        axes = np.stack([right, np.cross(right, forward), forward], axis=-1)
        return axes / np.linalg.norm(axes, axis=1, keepdims=True)

    def sees(self, truth: Tracking, axes: np.ndarray) -> np.ndarray:
        across, up, depth = np.moveaxis(self._from_camera(truth.positions) @ axes, -1, 0)
        half_width = depth * np.tan(np.radians(self.view / 2))
        return (np.abs(across) <= half_width) & (np.abs(up) <= half_width / ASPECT)

    def corners(self, axes: np.ndarray) -> np.ndarray:
        """Where the corners of the picture meet the ground, (time, 4, 2)."""
        half = np.tan(np.radians(self.view / 2)) * np.array([1, 1 / ASPECT, 0])
        rays = (half * [[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]] + [0, 0, 1]) @ axes.mT
        return rays[..., :2] * self.height / np.maximum(-rays[..., 2:], 0.01) - [0, self.distance]

    def _from_camera(self, points: np.ndarray) -> np.ndarray:
        return np.insert(points, 2, 0, axis=-1) - [0, -self.distance, self.height]

    def _cuts(self, times: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        starts = rng.uniform(times[0], times[-1], rng.poisson((times[-1] - times[0]) / self.cut_interval))
        ends = starts + rng.uniform(*CUT_SECONDS, len(starts))
        return ((starts <= times[:, None]) & (times[:, None] < ends)).any(axis=1)


def smooth_noise(shape: tuple[int, ...], seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Noise of unit variance that varies smoothly along the first axis, which is time."""
    width = seconds * FRAME_RATE
    white = rng.standard_normal(shape, dtype=np.float32)
    return gaussian_filter1d(white, width, axis=0, mode="wrap") * float(2 * np.sqrt(np.pi) * width) ** 0.5
