"""Work out what a table does not say: the roles, the ends that the teams defend, and who is on the pitch."""

import re

import numpy as np

from ..interpolation import centroid
from ..tracking import PITCH_SIZE, ROLES, Tracking

TEAM_SIZE = 11
GOALKEEPER_DEPTH = 28.0  # m from the halfway line, on average: no outfield player stays so deep
LONGEST_ABSENCE = 300.0  # s; an outfield player unseen for longer, at either end of a period, is not playing
HANDOVER = 30.0  # s for which a player and their substitute may both have rows
ROLE_PATTERNS = {
    "goalkeeper": r"gk|goal ?keeper|keeper|goalie",
    "defender": r"df|def|[lcr]{1,2}w?b|.*(defender|back)",
    "midfielder": r"mf|mid|[lcrda]{1,3}m|.*midfield(er)?",
    "forward": r"fw|st|[lcr]{1,2}[fw]|.*(forward|striker|attacker|wing(er)?)",
}


def role_index(name: str) -> int:
    """A name that is not recognised is an outfield player's."""
    matches = (role for role, pattern in ROLE_PATTERNS.items() if re.fullmatch(pattern, name))
    return ROLES.index(next(matches, "outfield"))


def find_sides(positions: np.ndarray, teams: np.ndarray) -> np.ndarray:
    """`teams` is -1 or 1, and 0 for the ball. A team stands nearer to its own goal than its opponents do."""
    x = positions[..., 0]
    lead = np.nan_to_num(centroid(positions, teams > 0) - centroid(positions, teams < 0))[:, 0].mean()
    usual = _mean(x, axis=0)
    goalkeepers = np.nansum(usual * teams * (np.abs(usual) > GOALKEEPER_DEPTH + 10))
    return teams if lead + goalkeepers / 40 >= 0 else -teams


def find_goalkeepers(positions: np.ndarray, sides: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """A team with no named goalkeeper gets its deepest player if they are deep enough, or one never seen."""
    roles, goalkeeper = roles.copy(), ROLES.index("goalkeeper")
    depths = np.nan_to_num(_mean(positions[..., 0], axis=0) * sides, nan=GOALKEEPER_DEPTH)
    for team in sides == -1, sides == 1:
        deepest = np.where(team, depths, -np.inf).argmax()
        if goalkeeper not in roles[team] and team[deepest] and depths[deepest] >= GOALKEEPER_DEPTH:
            roles[deepest] = goalkeeper
    return roles


def first_to_last(flags: np.ndarray) -> np.ndarray:
    return np.logical_or.accumulate(flags) & np.logical_or.accumulate(flags[::-1])[::-1]


def lists_only_sightings(listed: np.ndarray, seen: np.ndarray) -> bool:
    """Whether rows are left out for the unseen: some players lack rows, and most have no empty one."""
    has_holes = (first_to_last(listed) & ~listed).any()
    return bool(has_holes and (listed & ~seen)[1:].any(axis=0).mean() < 0.5)


def find_spells(tracking: Tracking, listed: np.ndarray, logged: dict[int, np.ndarray]) -> np.ndarray:
    """Who is on the pitch, (time, agents): by the log, or else by the rows, or else by the sightings."""
    times, empty, players = tracking.times, listed & ~tracking.seen, ~tracking.is_ball
    inside = (np.abs(tracking.positions) <= PITCH_SIZE / 2).all(axis=-1)  # substitutes warm up outside
    sparse = players.any() and lists_only_sightings(listed[:, players], tracking.seen[:, players])
    allowed = first_to_last(listed) | sparse | ~players
    spells = allowed.copy()
    for team in np.flatnonzero(tracking.sides < 0), np.flatnonzero(tracking.sides > 0):
        too_many = (allowed & empty.any(axis=0))[:, team].sum(axis=1) > TEAM_SIZE
        lists_the_bench = too_many.mean() > HANDOVER / max(np.ptp(times), 2 * HANDOVER)
        guessed = [agent for agent in team.tolist() if (sparse or lists_the_bench) and agent not in logged]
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
    for agent in sorted({*guessed} - {*spans}):
        spells[:, agent] = not tracking.is_goalkeeper[agent] and spells[:, team].sum(axis=1).max() < TEAM_SIZE


def _without_strays(times: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """A few sightings long before or after all the others are of someone else."""
    frames = np.flatnonzero(seen)
    kept = seen.copy()
    for run in np.split(frames, np.flatnonzero(np.diff(times[frames]) > LONGEST_ABSENCE) + 1):
        kept[run] = len(run) >= 0.02 * len(frames)
    return kept


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.isfinite(values).sum(axis)
