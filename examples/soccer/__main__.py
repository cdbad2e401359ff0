"""The command line: `python -m examples.soccer COMMAND`."""

import argparse
import logging
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import commands
from .checkpoints import SHIPPED
from .files.writing import InputError
from .recipes import RECIPES, SYSTEMS

FILES_HELP = "truth=FILE, broadcast=FILE or both, and perhaps events=FILE"
DEFAULT = "default: %(default)s"


def main(arguments: list[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    run, command = options.pop("run"), options.pop("command")
    logging.basicConfig(format="%(message)s")
    try:
        run(**options)
    except (InputError, OSError) as error:
        command.exit(2, f"{command.prog}: error: {error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.soccer")
    subparsers, count = parser.add_subparsers(required=True, metavar="COMMAND"), _whole_number(1)

    def command(run: Callable[..., None]) -> Callable[..., Any]:
        subparser = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run, command=subparser)
        return subparser.add_argument

    add = reconstruct = command(commands.reconstruct)
    add("broadcast", type=Path, help="period,time,agent,team,role,x,y: CSV, .csv.gz, .xlsx or Parquet")
    add("--out", type=_file, required=True, help="a .csv, .csv.gz or .parquet to write")

    add = command(commands.evaluate)
    add("result", type=Path, help="from reconstruct")
    add("truth", type=Path, help="the same columns; with in_play, only those rows count")

    add = check = command(commands.check)
    add("truth", type=Path, help="full-pitch tracking")
    for add in reconstruct, check:
        add("--events", type=Path, help="period,time,type,agent,team,x,y")
        add("--checkpoint", type=Path, default=SHIPPED, help="from train (default: the shipped weights)")

    add = command(commands.plot)
    add("result", type=Path, help="from reconstruct")
    add("--time", type=float, required=True, help="the moment, in seconds")
    add("--until", type=float, help="animate up to this time, into a .gif")
    add("--period", help="needed if the time is in several")
    add("--truth", type=Path, help="true positions to draw beside the filled ones")
    add("--events", type=Path, help="events to mark")
    add("--out", type=_file, required=True, help="a .png, .jpg, .svg, .pdf or .gif to write")

    add = command(commands.convert)
    add("provider", help="of the tracking, such as skillcorner, pff or tracab; a wrong one lists them all")
    add("files", nargs="*", help="the provider's files, or the id of an open match")
    add("--events", nargs="+", metavar=("PROVIDER", "FILE"), help="such as opta, statsbomb or wyscout")
    add("--out", type=_folder, required=True, help="a folder for the tables")

    add = train = command(commands.train)
    files: dict[str, Any] = {"nargs": "+", "type": _named_file, "metavar": "KIND=FILE"}
    add("--match", action="append", required=True, help=f"{FILES_HELP}; once a match", **files)
    add("--validation", help=FILES_HELP, **files)
    add("--out", type=_folder, required=True, help="a folder for checkpoints; a rerun resumes")
    add("--teacher", type=Path, help="a checkpoint that completes each broadcast that has no truth")
    add("--system", choices=SYSTEMS, help="default: event2tracking")
    add("--window", type=count, help="seconds in a clip (default: the recipe's)")

    add = table1 = command(commands.table1)
    add("data", type=Path, help="a folder with train/truth.csv.gz, and test/ with all three tables")
    add("--out", type=_folder, default="outputs/table1", help=f"a rerun resumes ({DEFAULT})")
    for add, recipe in (train, "ours"), (table1, "small"):
        add("--recipe", choices=RECIPES, default=recipe, help=DEFAULT)
        add("--steps", type=count, help="default: the recipe's")
        add("--batch-size", type=count, help="clips on each device (default: the recipe's)")
        add("--seed", type=_whole_number(0), help="default: 0")
        add("--precision", choices=["32", "bf16-mixed"], default="32", help=DEFAULT)
        add("--devices", type=count, default=1, help=f"GPUs, or CPU processes ({DEFAULT})")
        add("--nodes", type=count, default=1, help=f"machines ({DEFAULT})")

    add = command(commands.demo)
    add("--out", type=_folder, default="outputs", help=f"folder for the picture ({DEFAULT})")
    add("--seed", type=_whole_number(0), default=0, help=f"seed of the training ({DEFAULT})")
    add("--steps", type=count, default=RECIPES["demo"].steps, help=f"steps a model ({DEFAULT})")
    return parser


def _whole_number(least: int, most: int = 2**32 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"wanted a whole number from {least} to {most}, got '{text}'")
        return int(text)

    return parse


def _named_file(text: str) -> tuple[str, Path]:
    kind, _, path = text.partition("=")
    if kind not in ("truth", "broadcast", "events") or not path:
        raise argparse.ArgumentTypeError(f"wanted truth=FILE, broadcast=FILE or events=FILE, got '{text}'")
    return kind, Path(path).expanduser()


def _folder(text: str) -> Path:
    """Find out now, and not after minutes of work, whether it can be written in."""
    folder = Path(text)
    try:
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"wanted a folder to write in, got '{text}' ({error})") from error
    return folder


def _file(text: str) -> Path:
    if Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"wanted a file, got '{text}', which is a folder")
    _folder(str(Path(text).parent))
    return Path(text)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that drafts are removed
    main()
