"""Store the periods of a match as plain arrays in one compressed file."""

from dataclasses import fields
from pathlib import Path

import numpy as np

from .tracking import Tracking

EMBEDDED_MATCH = Path(__file__).parent / "data" / "skillcorner.npz"
_UNSEEN = np.iinfo(np.int16).min


def save_match(periods: list[Tracking], path: Path) -> None:
    """Write `periods`, with positions rounded to centimetres."""
    arrays = {}
    for index, period in enumerate(periods):
        centimetres = np.nan_to_num(np.round(period.positions * 100), nan=_UNSEEN).astype(np.int16)
        for name, array in (vars(period) | {"positions": centimetres}).items():
            arrays[f"{name}_{index}"] = array
    np.savez_compressed(path, allow_pickle=False, periods=len(periods), **arrays)


def load_match(path: Path = EMBEDDED_MATCH) -> list[Tracking]:
    periods = []
    with np.load(path, allow_pickle=False) as file:
        for index in range(int(file["periods"])):
            arrays = {field.name: file[f"{field.name}_{index}"] for field in fields(Tracking)}
            centimetres = arrays.pop("positions")
            metres = np.where(centimetres == _UNSEEN, np.nan, centimetres / 100).astype(np.float32)
            periods.append(Tracking(positions=metres, **arrays))
    return periods
