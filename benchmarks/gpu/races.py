"""Race the rows in waves: many workers compile at once, and then each is timed while the rest stand still.

No process holds two contenders, so one that crashes or hangs takes no other with it.
"""

import re
import sys
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.gpu.entries import build_all, measure
from benchmarks.gpu.journal import Journal, Record, gist
from benchmarks.gpu.rows import Row, rows
from benchmarks.racing import Worker, agree

COMPILERS_PER_WAVE = 24  # more than the cores, so that few idle while the slowest finishes
TIMING_SECONDS_PER_ROW = 1.5
MEASURING_PATIENCE = 30
REFERENCE = "SDPA"
TOLERANCE = 0.1  # of the norm, between two results in bfloat16

Post = tuple[str, Hashable]  # a worker's contender, and the graph that it compiles if it does


def post(row: Row, name: str) -> Post:
    if not name.endswith("compiled"):
        return name, None
    shape = replace(row.shape, absent=row.shape.absent > 0, scattered=False)
    return name, (row.subject, row.trains, shape)


def posts(wave: Sequence[Row]) -> dict[Post, list[Row]]:
    found: dict[Post, list[Row]] = {}
    for row in wave:
        for name in row.contenders():
            if not row.skip_reason(name):
                found.setdefault(post(row, name), []).append(row)
    return found


def waves(chosen: Sequence[Row]) -> Iterator[list[Row]]:
    wave: list[Row] = []
    for row in chosen:
        if sum(graph is not None for _, graph in posts([*wave, row])) > COMPILERS_PER_WAVE:
            yield wave
            wave = []
        wave.append(row)
    yield wave


class Crew:
    """A worker that, once lost, answers every request with the reason."""

    def __init__(self, name: str, own_rows: Sequence[Row]) -> None:
        self.worker = Worker(partial(build_all, own_rows, name))
        self.loss: Record | None = None

    def ask(self, patience: float, *request: Any) -> Any:
        if self.loss is None:
            try:
                self.worker.send(*request)
                return self.worker.receive(patience)
            except (OSError, EOFError, RuntimeError) as error:
                self.loss = {
                    "status": "overran" if isinstance(error, TimeoutError) else "failed",
                    "note": gist(error),
                }
                self.close()
        return self.loss

    def close(self) -> None:
        self.worker.close()


def cross_checked(results: dict[str, Record]) -> dict[str, Record]:
    """A wrong result wins nothing, however fast."""
    samples = {name: result.pop("sample") for name, result in results.items() if "sample" in result}
    expected = samples.get(REFERENCE)
    for name, sample in samples.items():
        if expected is None:
            results[name] |= {"status": "failed", "note": f"no result from {REFERENCE} to check it by"}
        elif not agree(sample, expected, TOLERANCE):
            results[name] |= {"status": "failed", "note": f"its result differs from {REFERENCE}'s"}
    return results


def run_wave(wave: Sequence[Row], built_by: float, journal: Journal) -> None:
    start = time.time()
    with ExitStack() as stack:
        crews = {key: stack.enter_context(closing(Crew(key[0], own))) for key, own in posts(wave).items()}
        for crew in crews.values():
            crew.ask(max(0.2, built_by - time.time()), len)
        print(f"{len(crews)} workers built {len(wave)} rows in {time.time() - start:.0f} s", flush=True)
        for row in wave:
            results = {
                name: {"status": "skipped", "note": reason}
                if (reason := row.skip_reason(name))
                else crews[post(row, name)].ask(MEASURING_PATIENCE, measure, row, name)
                for name in row.contenders()
            }
            journal.write("races", str(row), contenders=cross_checked(results))


def main(journal: Journal, pattern: str, deadline: float) -> None:
    seconds = deadline - time.time()
    chosen = [row for row in rows() if re.search(pattern, str(row))]
    if not chosen:
        sys.exit(f"no row matches {pattern!r}")
    for row in chosen:
        journal.write("races", str(row), targets=[target._asdict() for target in row.targets])
    for wave in waves(chosen):
        # A compiler that hangs may use up half of the stage, but never the time to measure the rest.
        building = min(seconds / 2, deadline - time.time() - TIMING_SECONDS_PER_ROW * len(wave))
        if building > 0:
            run_wave(wave, time.time() + building, journal)


if __name__ == "__main__":
    main(Journal(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
