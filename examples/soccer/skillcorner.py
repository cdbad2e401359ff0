"""Write the embedded match from SkillCorner's files in kloppy: `python -m examples.soccer.skillcorner`."""

from dataclasses import replace
from pathlib import Path

import kloppy

from .datasets import tracking_rows
from .files.outliers import drop_wild
from .files.periods import split_periods
from .files.tables import read_table
from .providers import load
from .storage import EMBEDDED_MATCH, save_match
from .tracking import Tracking

SAMPLES = Path(kloppy.__file__).parent / "tests" / "files"


def extract_match() -> list[Tracking]:
    """At 5 Hz, on the match's clock, with the agents in order of team and number."""
    files = (SAMPLES / f"skillcorner_{name}_data.json" for name in ("match", "structured"))
    rows = tracking_rows(load("skillcorner", *files))
    rows["time"] += 2700 * (rows.period - 1)
    rows["team"] = rows.team.replace({"home": "a", "away": "b"})
    rows["agent"] = rows.number.astype("str").str.zfill(2)
    table, halves = read_table(rows), []
    for period in split_periods(table):
        half = replace(period.tracking, positions=table.results(period.rows))
        halves.append(drop_wild(replace(half, shirts=half.shirts.clip(0))).cut(slice(None, None, 2)))
    return halves


if __name__ == "__main__":
    save_match(extract_match(), EMBEDDED_MATCH)
    print(f"Wrote {EMBEDDED_MATCH} ({EMBEDDED_MATCH.stat().st_size / 1e6:.2f} MB)")
