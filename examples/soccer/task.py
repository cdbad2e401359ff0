"""A reconstruction task, with answers."""

from dataclasses import dataclass

import numpy as np

from .simulation.camera import Pinhole
from .simulation.touches import blur, derive_touches
from .tracking import Events, Tracking

NARROW = Pinhole(view=26, wander=6, cut_interval=np.inf, noise=0)


@dataclass(frozen=True)
class Task:
    """A system may read `visible` and `events`. It is scored wherever `answers` has a position."""

    visible: Tracking
    events: Events
    answers: Tracking
    view: np.ndarray | None = None  # (time, 4, 2) the corners of the picture on the ground, for drawing

    def mirror(self, *signs: int) -> "Task":
        return Task(self.visible.mirror(*signs), self.events.mirror(*signs), self.answers.mirror(*signs))

    def reverse(self) -> "Task":
        return Task(self.visible.reverse(), self.events.reverse(), self.answers.reverse())


def make_task(detections: Tracking, rng: np.random.Generator) -> Task:
    """From broadcast tracking alone: a narrower camera hides some detections, which become the answers.

    It follows the players. Following the ball would tell the models where that is.
    """
    players = detections.keep(~detections.is_ball)
    axes = NARROW.follow(players, rng)
    visible = players.keep(NARROW.sees(players, axes))
    events = blur(derive_touches(detections), rng)
    return Task(visible, events, detections.keep(~visible.seen), NARROW.corners(axes))
