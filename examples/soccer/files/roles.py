"""Work out what a table does not say: the roles, and the ends that the teams defend."""

import re

import numpy as np

from ..interpolation import centroid
from ..tracking import ROLES

GOALKEEPER_DEPTH = 28.0  # m from the halfway line, on average: no outfield player stays so deep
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
    lead = np.nan_to_num(centroid(positions, teams > 0) - centroid(positions, teams < 0))[:, 0].mean()
    usual = _usual_x(positions)
    goalkeepers = np.nansum(usual * teams * (np.abs(usual) > GOALKEEPER_DEPTH + 10))
    return teams if lead + goalkeepers / 40 >= 0 else -teams


def find_goalkeepers(positions: np.ndarray, sides: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """A team with no named goalkeeper gets its deepest player if they are deep enough, or one never seen."""
    roles, goalkeeper = roles.copy(), ROLES.index("goalkeeper")
    depths = np.nan_to_num(_usual_x(positions) * sides, nan=GOALKEEPER_DEPTH)
    for team in sides == -1, sides == 1:
        deepest = np.where(team, depths, -np.inf).argmax()
        if goalkeeper not in roles[team] and team[deepest] and depths[deepest] >= GOALKEEPER_DEPTH:
            roles[deepest] = goalkeeper
    return roles


def _usual_x(positions: np.ndarray) -> np.ndarray:
    return centroid(positions.swapaxes(0, 1), np.ones(len(positions)))[:, 0]
