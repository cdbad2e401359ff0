"""Put events on the tracking's clock and axes, by how far they are from their actors."""

import logging
from dataclasses import replace
from itertools import product

import numpy as np

from ..interpolation import centroid
from ..ours.retiming import misses
from ..tracking import FRAME_RATE, NOBODY, Events, Tracking
from .writing import InputError

log = logging.getLogger(__name__)

LOOSEST_CLOCK = 5  # s; a smaller offset is corrected, and a larger one is taken for another clock
NEAR = np.arange(-LOOSEST_CLOCK * FRAME_RATE, LOOSEST_CLOCK * FRAME_RATE + 1) / FRAME_RATE
FEWEST_WITNESSES = 8  # events that can be compared with a sighting
FAR = 15.0  # m; an event's distance counts up to this
MIRRORS = {"no axis": (1, 1), "x and y": (-1, -1), "y": (1, -1), "x": (-1, 1)}
RELATED, UNRELATED = 6.5, 10.5  # m; mean distances at which events surely do, and do not, fit the tracking


def synchronise(visible: Tracking, events: Events, teams: np.ndarray, period: str) -> Events:
    """`visible` has a regular clock, and `teams` labels each event."""
    is_first = (teams == max(np.unique(teams), key=list(teams).count))[:, None]

    def mirrored(ways: tuple[str, ...]) -> Events:
        signs = np.where(is_first, *(MIRRORS[way] for way in ways)).astype(np.float32)
        return replace(events, positions=events.positions * signs)

    # If one team's events cannot tell, they go the way of the other's.
    fits = {
        each: _fit(visible, mirrored(each), NEAR).min() * 1.03 ** len({*each})
        for each in product(MIRRORS, MIRRORS)
    }
    if fits[ways := min(fits, key=fits.__getitem__)] < min(0.8 * fits["no axis", "no axis"], RELATED):
        message = "Period %s: to fit, mirrored the events of '%s' in %s, and any others in %s."
        log.warning(message, period, teams[is_first.argmax()], *ways)
        events = mirrored(ways)

    fit, (start, end) = _fit(visible, events, NEAR), visible.times[[0, -1]]
    far = np.arange(start - events.times[-1], end - events.times[0])[:15_000].round()
    far = np.append(far[np.abs(far) > LOOSEST_CLOCK], LOOSEST_CLOCK + 1)
    far_fit = _fit(visible, events.select(slice(None, None, len(events.times) // 200 + 1)), far, 2)
    if far_fit.min() < min(0.7 * fit.min(), RELATED):
        raise InputError(
            f"the events are on another clock. In period {period} they fit the tracking if "
            f"{far[far_fit.argmin()]:.0f} s is added to their times"
        )
    as_given, best = fit[len(NEAR) // 2], NEAR[[fit.argmin()]]
    here, turned = (misses(visible, each, best) for each in (events, events.mirror(-1, -1)))
    count, is_placed = len(events.during(visible.times).times), np.isnan(events.positions).mean() < 0.75
    if np.isinf(as_given):
        log.warning("Period %s: too few events are in view to check their clock and direction.", period)
    elif ((here > FAR) & (turned < RELATED)).sum() > max(0.15 * np.isfinite(here).sum(), 3):
        raise InputError(f"in period {period}, many events fit only if turned round. Give each its team")
    elif fit.min() > UNRELATED:
        raise InputError(
            f"in period {period}, the events are far from the players who made them. They are on another "
            "clock, in other coordinates or from another match"
        )
    elif as_given - fit.min() > 5 / np.sqrt(count) and (is_placed or count >= 60):  # beyond chance
        log.warning("Period %s: added %.1f s to the events' times, to fit.", period, best[0])
        return replace(events, times=events.times + best)
    elif not is_placed:
        log.warning("Period %s: with so few places, the events' clock is only roughly checked.", period)
    return events


def _fit(visible: Tracking, events: Events, shifts: np.ndarray, caution: int = 1) -> np.ndarray:
    """For each shift of the clock, the mean distance to the actors in view. Infinite if there are too few.

    With no places, the distance from the middle of the view stands in. It is about twice as far.
    """
    named, placed = events.agents != NOBODY, ~np.isnan(events.positions[:, 0])
    usable = next((each for each in (named & placed, placed) if each.mean() > 0.25), named)
    if usable is named:
        offsets = visible.positions - centroid(visible.positions, ~visible.is_ball)[:, None]
        visible = replace(visible, positions=offsets / 2)
        events = replace(events, positions=np.zeros_like(events.positions))
    events, times = events.select(usable), visible.times
    moments, distances = events.times[:, None] + shifts, misses(visible, events, shifts)
    witnessed = (times[0] <= moments) & (moments <= times[-1]) & ~np.isnan(distances)
    counts = witnessed.sum(axis=0)
    means = np.minimum(distances, FAR).sum(axis=0, where=witnessed) / np.maximum(counts, 1)
    return np.where(counts >= max(caution * FEWEST_WITNESSES, counts.max() / 4), means, np.inf)
