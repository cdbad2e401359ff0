"""Work out who is on the pitch: by the log, or else by the rows, or else by the sightings."""

import re

import numpy as np

from ..interpolation import usual_step
from ..tracking import PITCH_SIZE, Tracking

TEAM_SIZE = 11
LONGEST_ABSENCE = 300.0  # s; an outfield player unseen for longer, at either end of a period, is not playing
HANDOVER = 30.0  # s for which a player and their substitute may both have rows
CHANGED = r"(?:player|sub|subbed|substitute|substituted|substitution) ?"
COMES_ON = rf"{CHANGED}(?:on|in)\b"
GOES_OFF = rf"{CHANGED}(?:off|out)\b|\bred(?:card)?\b|(?:second|2nd) ?yellow|sen[dt]\w* ?off|dismiss"
CHANGES = rf"{COMES_ON}|{GOES_OFF}|substitut|\bsub\b"


def logged_spell(times: np.ndarray, seen: np.ndarray, changes: list[tuple[float, str]]) -> np.ndarray:
    """When one player plays, from the time and type of their changes. Those of other periods are at infinity.

    A substitution that does not say which way it goes is read from the sightings.
    """
    playing = np.zeros(len(times), bool)
    for index, (time, kind) in enumerate(changes):
        later = seen[times >= time].sum() >= seen[times < time].sum()
        later = later if np.isfinite(time) else (seen.mean() > 0.02) == (time < 0)
        enters = bool(re.search(COMES_ON, kind)) or (later and not re.search(GOES_OFF, kind))
        playing = np.where(times >= time, enters, playing if index else not enters)
    is_on_bench = playing[0] and not seen.any() and changes[0][0] > times[0] + LONGEST_ABSENCE
    return playing & (not (is_on_bench and np.isfinite(changes[0][0])))  # a card may be shown there


def first_to_last(flags: np.ndarray) -> np.ndarray:
    return np.logical_or.accumulate(flags) & np.logical_or.accumulate(flags[::-1])[::-1]


def lists_only_sightings(listed: np.ndarray, seen: np.ndarray) -> bool:
    """Whether rows are left out for the unseen: many rows are missing, and most players have no empty one."""
    has_holes = (first_to_last(listed) & ~listed).sum() > 0.05 * listed.sum()
    return bool(has_holes and (listed & ~seen)[1:].any(axis=0).mean() < 0.5)


def find_spells(tracking: Tracking, listed: np.ndarray, logged: dict[int, np.ndarray]) -> np.ndarray:
    """Return (time, agents). `listed` says where there are rows, and `logged` has some agents' spells."""
    times, empty, players = tracking.times, listed & ~tracking.seen, ~tracking.is_ball
    inside = (np.abs(tracking.positions) <= PITCH_SIZE / 2).all(axis=-1)  # substitutes warm up outside
    sparse = players.any() and lists_only_sightings(listed[:, players], tracking.seen[:, players])
    allowed = first_to_last(listed) | sparse | ~players
    spells = allowed.copy()
    for team in np.flatnonzero(tracking.sides < 0), np.flatnonzero(tracking.sides > 0):
        too_many = (allowed & empty.any(axis=0))[:, team].sum(axis=1) > TEAM_SIZE
        lists_the_bench = too_many.mean() > HANDOVER / max(np.ptp(times), 2 * HANDOVER)
        guessed = [agent for agent in team.tolist() if (sparse or lists_the_bench) and agent not in logged]
        if (allowed[:, team].sum(axis=1) > TEAM_SIZE).any():
            spells[:, team] = first_to_last((inside | empty)[:, team])
        for agent in guessed:
            signs = _without_strays(times, inside[:, agent]) | (empty[:, agent] & sparse)
            spells[:, agent] = first_to_last(signs)
        for agent in logged.keys() & team.tolist():
            spells[:, agent] = allowed[:, agent] = logged[agent]
        keepers, claims = team[tracking.is_goalkeeper[team]], spells.sum(axis=0)
        if len(keepers) and not spells[:, keepers].any():
            spells[:, keepers[0]] = keepers[0] in guessed
        claims[[*logged, *keepers[claims[keepers].argsort()[-1:]]]] = len(times) + 1
        team = team[np.argsort(-claims[team], kind="stable")]
        spells[:, team] &= spells[:, team].cumsum(axis=1) <= TEAM_SIZE
        _stretch(tracking, spells, team, guessed)
        is_logged = not logged.keys().isdisjoint(team.tolist())
        for agent in guessed:  # with no log, those who are never seen make up eleven
            if not (is_logged or tracking.is_goalkeeper[agent] or spells[:, agent].any()):
                spells[:, agent] = spells[:, team].sum(axis=1).max() < TEAM_SIZE
    return spells & allowed


def _stretch(tracking: Tracking, spells: np.ndarray, team: np.ndarray, guessed: list[int]) -> None:
    """Take spells back to the start if there is room, and on while the team is no larger than it was."""
    times, patience = tracking.times, np.where(tracking.is_goalkeeper, np.inf, LONGEST_ABSENCE)
    spans = {agent: np.flatnonzero(spells[:, agent])[[0, -1]] for agent in guessed if spells[:, agent].any()}
    for agent, (first, _) in sorted(spans.items(), key=lambda span: span[1][0]):
        has_room = (spells[:first, team].sum(axis=1) < TEAM_SIZE).all()
        spells[:first, agent] = has_room and times[first] - times[0] <= patience[agent]
    for agent, (_, last) in sorted(spans.items(), key=lambda span: -span[1][1]):
        sizes = spells[:, team].sum(axis=1)
        before = min(sizes[last], sizes[spells[:, agent] & (times >= times[last] - HANDOVER)][0])
        room = sizes[last + 1 :] < before
        is_brief = np.diff(times[last:]) @ room <= patience[agent]
        spells[last + 1 :, agent] = np.logical_and.accumulate(room) & is_brief


def _without_strays(times: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """A few sightings long before or after all the others are of someone else."""
    frames, kept = np.flatnonzero(seen), seen.copy()
    for gap, few in (LONGEST_ABSENCE, np.inf), (2 * HANDOVER, 3 / usual_step(times, 1.0)):
        for run in np.split(frames, np.flatnonzero(np.diff(times[frames]) > gap) + 1):
            kept[run] &= len(run) >= min(few, 0.02 * len(frames))
    return kept
