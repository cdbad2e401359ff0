"""The closing tables, from whatever reached the journal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.gpu.journal import Journal, Record
from benchmarks.report import markdown, milliseconds

TROUBLE = ("failed", "overran", "interrupted", "not reached")
BACKENDS = ("sdpa", "triton", "xformers")
_SPEED_HEADER = ("gain", "over", *BACKENDS, "target", "verdict")
_MOST_TROUBLES = 8  # of each kind. The journal has them all
_WIDEST_CELL = 80


class Check(NamedTuple):
    what: str
    found: str
    target: str
    verdict: str


def _stages(stages: dict[str, Record]) -> Iterator[Check]:
    for name, stage in stages.items():
        status, timed = stage["status"], "seconds" in stage
        found = [f"{stage['seconds']:.0f} s"] if timed else []
        found += [stage["note"]] if status != "passed" else []
        yield Check(f"stage: {name}", ": ".join(found), f"{stage['limit']:.0f} s" if timed else "", status)


def _grouped(outcomes: Sequence[tuple[str, Record]], unit: str) -> Iterator[Check]:
    """One line for all that ended alike."""
    counts = Counter((what, each["status"], each["note"]) for what, each in outcomes)
    checks = [
        Check(what, f"{count} {unit}: {note}", "", status) for (what, status, note), count in counts.items()
    ]
    troubles = [check for check in checks if check.verdict in TROUBLE]
    yield from (check for check in checks if check.verdict not in TROUBLE)
    yield from troubles[:_MOST_TROUBLES]
    if len(troubles) > _MOST_TROUBLES:
        yield Check("...", f"{len(troubles) - _MOST_TROUBLES} more in the journal", "", "failed")


def _tests(tests: dict[str, Record], collected: int) -> Iterator[Check]:
    counts = Counter(test["status"] for test in tests.values())
    counts["not reached"] = max(0, collected - sum("::" in name for name in tests))
    verdict = next((status for status in (*TROUBLE, "passed") if counts[status]), "skipped")
    yield Check(
        "tests", ", ".join(f"{count} {status}" for status, count in (+counts).items()), "all pass", verdict
    )
    yield from _grouped(
        [
            (name.split("[")[0].split("::")[-1] if test["status"] in TROUBLE else "tests", test)
            for name, test in tests.items()
            if test["status"] != "passed"
        ],
        "tests",
    )


def _profiles(profiles: dict[str, Record]) -> Iterator[Check]:
    for title, profile in profiles.items():
        found = profile.get("note")
        if kernels := profile.get("kernels"):
            found = f"{len(kernels)} kernels, {milliseconds(sum(taken for _, taken in kernels) / 1e6)} ms"
        yield Check(f"block on {title}", str(found), "", profile["status"])


def _absentees(races: dict[str, Record]) -> Iterator[Check]:
    results = [each for race in races.values() for each in race.get("contenders", {}).items()]
    return _grouped([(name, result) for name, result in results if result["status"] != "measured"], "rows")


def race_line(title: str, target: Record, results: dict[str, Record] | None) -> list[str]:
    """Each back end's gain over the best peer. A target is met only if every peer that can run did."""
    title, wanted = title + target["suffix"], f"{target['ratio']}x"
    if results is None:
        return [title, "", *[""] * len(BACKENDS), wanted, "not reached"]
    timed = target["measure"] == "seconds"
    costs = {
        name: median(result["seconds"]) if timed else result["peak_bytes"]
        for name, result in results.items()
        if result["status"] == "measured"
    }
    peer = min((name for name in target["peers"] if name in costs), key=costs.__getitem__, default=None)
    gains = {name: costs[peer] / costs[name] for name in target["ours"] if peer and name in costs}
    cells = {
        name.split(", ")[1]: f"{gains[name]:.2f}x" if name in gains else results[name]["status"]
        for name in target["ours"]
    }
    lost = {name for name, result in results.items() if result["status"] in TROUBLE}
    if max(gains.values(), default=0) >= target["ratio"]:
        verdict = "incomplete" if lost & set(target["peers"]) else "met"
    else:
        verdict = "incomplete" if lost & set(target["ours"]) or not gains else "missed"
    against = ""
    if peer:
        against = f"{peer}: " + (
            f"{milliseconds(costs[peer])} ms" if timed else f"{costs[peer] / 1e6:.0f} MB"
        )
    return [title, against, *(cells.get(backend, "") for backend in BACKENDS), wanted, verdict]


def _aligned(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    widths = [min(_WIDEST_CELL, max(map(len, column))) for column in zip(header, *lines, strict=True)]
    padded = [
        [cell[:width].ljust(width) for cell, width in zip(line, widths, strict=True)]
        for line in (header, *lines)
    ]
    return markdown(padded[0], padded[1:])


def summary(journal: Journal, on_gpu: bool) -> tuple[str, bool]:
    """Return the tables, and whether anything failed or ran out of time. A missed target is neither."""
    races, collection = journal.read("races"), journal.read("collection")
    checks = [
        *_stages(journal.read("stages")),
        *(_tests(journal.read("tests"), collection["tests"]["count"]) if collection else ()),
        *_profiles(journal.read("profiles")),
        *_absentees(races),
    ]
    speeds = [
        race_line(title, target, race.get("contenders"))
        for title, race in races.items()
        for target in race["targets"]
    ]
    troubled = any(line[-1] in TROUBLE for line in (*checks, *speeds))
    parts = [machine["description"] for machine in journal.read("machine").values()]
    renamed = {} if on_gpu else dict.fromkeys(("passed", "measured", "met", "missed"), "rehearsed")
    if not on_gpu:
        parts.append("A rehearsal on a CPU, at tiny sizes. It says nothing about a GPU.")
    for header, lines in ((Check._fields, checks), (_SPEED_HEADER, speeds)):
        if lines:
            parts.append(_aligned(header, [[*line[:-1], renamed.get(line[-1], line[-1])] for line in lines]))
    return "\n\n".join(parts), troubled
