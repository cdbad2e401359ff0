"""What the models read, and how to cut it into windows and batch them."""

from dataclasses import dataclass, fields

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

EVENT_MARGIN = 2.0  # s: events just outside a window still say where the ball is at its edges


@dataclass(frozen=True)
class Inputs:
    """A model predicts `anchors + scales * correction`. With zero anchors it is absolute."""

    tokens: Tensor  # (batch, time, agents, token_dim)
    mask: Tensor  # (batch, time, agents), True while the agent is on the pitch, seen or not
    times: Tensor  # (batch, time) seconds
    anchors: Tensor  # (batch, time, agents, 2) metres
    scales: Tensor  # (batch, time, agents) metres
    events: Tensor  # (batch, length, event_dim)
    event_mask: Tensor  # (batch, length), False for padding
    event_times: Tensor  # (batch, length) on the clock of `times`, in any order


def cut_window(period: Inputs, frames: slice) -> Inputs:
    """Cut a batch of one, and start its clock at the window's first frame."""
    times = period.times[:, frames]
    start, end = times[0, 0], times[0, -1]
    near = (period.event_times[0] >= start - EVENT_MARGIN) & (period.event_times[0] <= end + EVENT_MARGIN)
    return Inputs(
        tokens=period.tokens[:, frames],
        mask=period.mask[:, frames],
        times=times - start,
        anchors=period.anchors[:, frames],
        scales=period.scales[:, frames],
        events=period.events[:, near],
        event_mask=period.event_mask[:, near],
        event_times=period.event_times[:, near] - start,
    )


def collate(windows: list[Inputs]) -> Inputs:
    """Join batches of one with equally many agents. Missing frames and events are padded and masked."""
    return Inputs(
        *(
            pad_sequence([getattr(window, field.name)[0] for window in windows], batch_first=True)
            for field in fields(Inputs)
        )
    )
