"""Read and write the tables: CSV, gzipped CSV, Excel, Parquet or data frames, as people save them."""

import csv
import gzip
import io
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from ..tracking import PITCH_SIZE
from .writing import InputError, replacing

TRACKING_COLUMNS = ("period", "time", "agent", "team", "role", "x", "y")
EVENT_COLUMNS = ("period", "time", "type", "agent", "team", "x", "y")
OPTIONAL_COLUMNS = ("frame", "name", "number", "in_play", "rejected", "radius", "seen")

SEPARATORS = ",;\t|"
HEADER_WITHIN = 30  # lines
LARGEST_TEXT = 10**9  # bytes
NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "-")
FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
CLOCK = r"^(?:0 days )?(?:([0-9]+):)?([0-9]+):([0-5][0-9](?:\.[0-9]*)?)$"
SURROUNDS = 8.0  # m around the pitch in which positions are believable


@dataclass(frozen=True)
class Table:
    """`rows` is indexed by line or row. It has numbers for time, x and y, and the rest as it came."""

    name: str
    unit: str
    rows: pd.DataFrame

    def error(self, problem: str, line: int | None = None) -> InputError:
        return InputError(f"{self.name}{'' if line is None else f', {self.unit} {line}'}: {problem}")

    def labels(self, column: str) -> pd.Series:
        """A column as categories, for comparing. See `as_labels`."""
        codes, values = pd.factorize(self.rows[column], use_na_sentinel=False)
        return pd.Series(pd.Categorical(as_labels(pd.Series(values)))[codes], self.rows.index)

    def numbers(self, name: str) -> pd.Series:
        if self.rows[name].dtype.kind in "iuf":
            numbers = self.rows[name].astype(float)
        else:
            text = _text(self.rows[name]).str.replace("\N{MINUS SIGN}", "-")
            if text.str.contains(".", regex=False).any():
                self.refuse(text.str.contains(",", regex=False), name, "must not mix points and commas")
            text = text.str.replace(",", ".").mask(text.str.lower().isin(NO_VALUE))
            if name == "time" and text.str.contains(":", regex=False).any():
                codes, clocks = text.factorize(use_na_sentinel=False)
                parts = pd.Series(clocks).str.extract(CLOCK).astype(float).fillna({0: 0})
                numbers = pd.Series((parts.to_numpy() @ [3600, 60, 1]).round(9)[codes], text.index)
                self.refuse(numbers.isna(), name, "must be seconds throughout, or mm:ss or hh:mm:ss")
                return numbers
            unit = "seconds" if name == "time" else "metres"
            self.refuse(text.notna() & ~text.str.fullmatch(NUMBER), name, f"must be a number of {unit}")
            numbers = text.astype("float64[pyarrow]").astype(float)
        self.refuse(numbers.abs() == np.inf, name, "must be finite")
        return numbers

    def results(self, rows: np.ndarray) -> np.ndarray:
        """Look up x, y and any radius by the rows' places in the table. Row -1 gives NaN."""
        columns = [self.numbers(name) for name in ("x", "y", "radius") if name in self.rows]
        return np.pad(np.stack(columns, axis=-1), [(0, 1), (0, 0)], constant_values=np.nan)[rows]

    def flags(self, column: str, default: bool) -> np.ndarray:
        if column not in self.rows:
            return np.full(len(self.rows), default)
        labels = self.labels(column)
        self.refuse(~labels.isin(list(FLAGS)), column, "must be 1 or 0, or true or false")
        return labels.isin([name for name, flag in FLAGS.items() if flag]).to_numpy()

    def refuse(self, wrong: pd.Series, column: str, rule: str) -> None:
        if wrong.any():
            line = wrong.index[wrong][0]
            value = _text(self.rows[column].loc[[line]]).iloc[0]
            raise self.error(f"{column} {rule}, got {repr(value) if value else 'nothing'}", line)


def as_labels(values: pd.Series) -> pd.Series:
    """In lower case, with accents composed, without spaces around, and with 7.0 as 7."""
    text = _text(values).str.casefold().str.normalize("NFC")
    return text.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)


def read_table(source: Path | pd.DataFrame, columns: tuple[str, ...] = TRACKING_COLUMNS) -> Table:
    name = str(source) if isinstance(source, Path) else "the log" if "type" in columns else "the tracking"
    try:
        if isinstance(source, pd.DataFrame) or source.suffix.lower() in (".parquet", ".pq"):
            rows, unit = pd.read_parquet(source) if isinstance(source, Path) else source, "row"
            rows = rows.reset_index(drop={*rows.index.names} <= {None, *rows.columns})
            rows.index += 1
        else:
            rows, unit = _read_csv(_read_text(source), columns), "line"
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}") from error
    except (ValueError, KeyError, EOFError, csv.Error, zlib.error, BadZipFile) as error:
        raise InputError(
            f"{name} cannot be read as CSV, .csv.gz, .xlsx or .parquet: {str(error).strip()}"
        ) from error

    names = [_header(each) if _header(each) in (*columns, *OPTIONAL_COLUMNS) else each for each in rows]
    if missing := [each for each in columns if each not in names]:
        raise InputError(
            f"{name} has no column {' or '.join(map(repr, missing))}. It needs {', '.join(columns)}, "
            f"and has {', '.join(map(str, names)) or 'none'}"
        )
    if twice := [each for each in names if names.count(each) > 1]:
        raise InputError(f"{name} has more than one column named {twice[0]!r}")
    rows = rows.set_axis(names, axis="columns")
    untimed = rows[rows.time.isna() if unit == "row" else rows.time.str.strip() == ""][list(columns)]
    table = Table(name, unit, rows.drop(untimed.index[(untimed.apply(_text) == "").all(axis=1)]))

    for column in "time", "x", "y":
        table.rows[column] = table.numbers(column)
    table.refuse(table.rows.time.isna(), "time", "must be given in every row")
    table.refuse(table.labels("period") == "", "period", "must be given in every row")
    for one, other in "xy", "yx":
        table.refuse(table.rows[one].isna() & table.rows[other].notna(), one, f"must be given if {other} is")
    _check_centred_metres(table)
    return table


def write_table(rows: pd.DataFrame, path: Path) -> None:
    with replacing(path) as draft:
        if path.suffix.lower() == ".parquet":
            rows.to_parquet(draft, index=False)
        elif path.suffix.lower() == ".gz":
            rows.to_csv(draft, index=False, compression={"method": "gzip", "compresslevel": 3})
        else:
            rows.to_csv(draft, index=False)


def _header(name: object) -> str:
    return str(name).strip().casefold()


def _text(column: pd.Series) -> pd.Series:
    return column.astype("str").fillna("").str.strip()


def _read_text(path: Path) -> str:
    if path.suffix.lower() == ".xlsx":
        sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False, engine="openpyxl")
        return sheet.to_csv(header=False, index=False)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = file.read(LARGEST_TEXT + 1)
    if len(data) > LARGEST_TEXT:
        raise ValueError("it holds more than 1 GB of text. Use Parquet, or a file for each period")
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or "" if data else ""


def _read_csv(text: str, columns: tuple[str, ...]) -> pd.DataFrame:
    """The header is the early line that, split at one of the separators, names the most of `columns`."""
    file = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")
    splits = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(islice(file, HEADER_WITHIN))
        for separator in SEPARATORS
    ]
    if not splits:
        return pd.DataFrame()
    above, sep, names = max(splits, key=lambda split: len({*map(_header, split[2])} & {*columns}))
    file.seek(0)
    plainly: dict = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    rows = pd.read_csv(file, sep=sep, skiprows=above, header=None, **plainly)
    rows.index += above + 1
    rows = rows.iloc[1:].set_axis(names, axis="columns")
    # A spreadsheet may save empty columns after the last.
    return rows.loc[:, [bool(str(name).strip() or (column != "").any()) for name, column in rows.items()]]


def _check_centred_metres(table: Table) -> None:
    points = table.rows[["x", "y"]].dropna().to_numpy()
    outside = (np.abs(points) > PITCH_SIZE / 2 + SURROUNDS).any(axis=1).sum()
    huddled = len(points) > 5 and np.percentile(np.abs(points), 95) <= 1.1
    if outside > 1 + 0.05 * len(points) or huddled:
        (left, low), (right, high) = points.min(axis=0), points.max(axis=0)
        raise table.error(
            f"x runs from {left:g} to {right:g} and y from {low:g} to {high:g}. Coordinates must be metres "
            "from the centre spot, with x along the pitch: about -52.5 to 52.5, and -34 to 34"
        )
