"""Read the ETH and UCY files, and cut them into clips."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from axialformer import Grid, to_grid

OBSERVED, PREDICTED = 8, 12  # steps of 0.4 s
FRAMES_PER_STEP = 10
SCENES = {
    "eth": ["biwi_eth.txt"],
    "hotel": ["biwi_hotel.txt"],
    "univ": ["students001.txt", "students003.txt"],
    "zara1": ["crowds_zara01.txt"],
    "zara2": ["crowds_zara02.txt"],
}
VALIDATION = ["crowds_zara03.txt", "uni_examples.txt"]  # in no test scene
FILES = [*(name for names in SCENES.values() for name in names), *VALIDATION]


class Clip(NamedTuple):
    """Twenty steps of everybody who is seen in the first eight."""

    positions: Tensor  # (time, agents), complex: x + iy in metres
    mask: Tensor  # (time, agents)


def read_recording(path: Path) -> Grid:
    rows: list[float] = []
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        cells = re.findall(r'[^\s,;"]+', line.lower())
        try:
            row = [float(cell) for cell in cells]
        except ValueError:
            reorders = "x" in cells and cells[-2:] != ["x", "y"]
            is_heading = not rows and re.match(r"\W*[A-Za-z]{2}", line) and not reorders
            row = [] if is_heading else [math.nan]
        if row and not (len(row) == 4 and all(map(math.isfinite, row))):
            raise ValueError(
                f"line {number} is {line[:80]!r}, but each line must be four numbers: frame, pedestrian, "
                "x and y, in that order and with decimal points"
            )
        rows += row
    table = torch.tensor(rows, dtype=torch.float64).view(-1, 4)
    return to_grid(table[:, 0], table[:, 1], table[:, 2:].float())


def cut_clips(recording: Grid) -> list[Clip]:
    """Return every run of twenty steps through which at least one pedestrian stays."""
    clips, length = [], OBSERVED + PREDICTED
    for start in range(len(recording.times) - length + 1):
        x, mask, times = (field[start : start + length] for field in recording[:3])
        if (times.diff() == FRAMES_PER_STEP).all() and mask.all(0).any():
            seen = mask[:OBSERVED].any(0)
            clips.append(Clip(torch.view_as_complex(x[:, seen]), mask[:, seen]))
    return clips


def read_folder(folder: Path) -> dict[str, list[Clip]]:
    """Return the clips of each standard file, in time order."""
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(
            f"{folder} must be a folder of the ETH and UCY files, but has no {', '.join(missing)}"
        )
    recordings = {}
    for name in FILES:
        try:
            recordings[name] = cut_clips(read_recording(folder / name))
        except (OSError, ValueError) as error:
            raise ValueError(f"{folder / name}: {error}") from error
        if not recordings[name]:
            raise ValueError(f"{folder / name}: nobody stays for 20 steps, {FRAMES_PER_STEP} frames apart")
    return recordings


def split(recordings: dict[str, list[Clip]], scored: list[str]) -> tuple[list[list[Clip]], list[Clip]]:
    """Return the clips of each other file, to train on, and the clips to score."""
    others = [clips for name, clips in recordings.items() if name not in scored]
    return others, [clip for name in scored for clip in recordings[name]]
