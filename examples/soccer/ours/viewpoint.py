"""Where a broadcast's main camera stands: beside the halfway line, on one side of the pitch."""

import numpy as np

from ..tracking import Tracking

CAMERA_DISTANCE = 54.0  # m from the centre spot


def camera_side(visible: Tracking) -> int:
    """The sign of y at the camera, which is -1 if nothing tells.

    Players come into view and leave it at the picture's edges: seen from the right side, they are outermost.
    """
    seen = visible.seen & ~visible.is_ball
    is_live = seen.any(axis=1, keepdims=True)
    crossing = np.zeros_like(seen)
    crossing[:-1] |= seen[:-1] & ~seen[1:] & is_live[1:]
    crossing[1:] |= seen[1:] & ~seen[:-1] & is_live[:-1]

    def outermost(side: int) -> int:
        bearings = np.arctan2(visible.positions[..., 0], CAMERA_DISTANCE - side * visible.positions[..., 1])
        edges = bearings.min(axis=1, where=seen, initial=9), bearings.max(axis=1, where=seen, initial=-9)
        return sum((crossing & (bearings == edge[:, None])).sum() for edge in edges)

    return max(-1, 1, key=outermost)
