"""Make a reconstruction task, with answers, from broadcast tracking alone."""

from dataclasses import dataclass

import numpy as np

from .camera import Camera, follow_players
from .events import Events, blur, derive_touches
from .tracking import Tracking


@dataclass(frozen=True)
class Task:
    """A system may read `visible` and `events`. It is scored on `hidden`."""

    visible: Tracking
    events: Events
    hidden: Tracking
    camera: Camera


def make_task(detections: Tracking, rng: np.random.Generator) -> Task:
    camera = follow_players(detections, rng)
    visible = camera.film(detections)
    return Task(visible, blur(derive_touches(detections), rng), detections.keep(~visible.seen), camera)
