"""The paper's inputs: coordinates and one-hot labels, with nothing interpolated."""

import numpy as np

from ..inputs import Encoding, Inputs, as_inputs, join
from ..tracking import EVENT_TYPES, NOBODY, PITCH_SIZE, ROLES, Events, Tracking

OFF_PITCH = np.array([-70.0, -50.0], dtype=np.float32)  # m: where an unseen agent is put
UNIT = float(PITCH_SIZE[0]) / 4  # m: coordinates go in and come out in this unit
# Defenders, midfielders and forwards. One more class stands for any other formation, or an unknown one.
FORMATIONS = np.array([(4, 4, 2), (4, 3, 3), (4, 5, 1), (3, 5, 2), (3, 4, 3), (5, 3, 2), (5, 4, 1)])

LABEL_DIM = len(ROLES) + 3 + len(FORMATIONS) + 1
TOKEN_DIM = 2 + LABEL_DIM
EVENT_DIM = 2 + len(EVENT_TYPES) + LABEL_DIM


def encode(visible: Tracking, events: Events, *_: object) -> Inputs:
    """Encode a whole period as a batch of one. The anchors are 0, so the model gives whole positions."""
    labels = join(
        visible.seen.shape,
        np.eye(len(ROLES))[visible.roles],
        np.eye(3)[visible.sides + 1],
        np.eye(len(FORMATIONS) + 1)[_formations(visible)],
    )
    actors = labels[events.frames(visible.times), events.agents] * (events.agents != NOBODY)[:, None]
    return as_inputs(
        visible,
        events,
        tokens=join(visible.seen.shape, _coordinates(visible.positions), labels),
        anchors=np.zeros_like(visible.positions),
        scales=np.full(visible.seen.shape, UNIT),
        event_tokens=join(
            events.times.shape, _coordinates(events.positions), np.eye(len(EVENT_TYPES))[events.types], actors
        ),
    )


def _coordinates(positions: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(positions), OFF_PITCH, positions) / UNIT


def _formations(visible: Tracking) -> np.ndarray:
    """The formation of each agent's team in each frame, from the roles of those on the pitch."""
    lines = visible.roles[:, None] == [ROLES.index(role) for role in ("defender", "midfielder", "forward")]
    formations = np.full(visible.seen.shape, len(FORMATIONS))
    for team in visible.sides == -1, visible.sides == 1:
        counts = (visible.on_pitch & team).astype(int) @ lines
        matches = (counts[:, None] == FORMATIONS).all(axis=-1)
        formations[:, team] = np.where(matches.any(axis=1), matches.argmax(axis=1), len(FORMATIONS))[:, None]
    return formations


PAPERS = Encoding(TOKEN_DIM, EVENT_DIM, encode)
