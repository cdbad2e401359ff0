"""The command line: `python -m examples.soccer demo`."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from .demo import RECIPE, run_demo


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.soccer")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train STT and Event2Tracking on a real match, print their errors and draw a moment"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--out", type=Path, default="outputs", help="folder for the picture (%(default)s)")
    demo.add_argument("--seed", type=_whole_number(0), default=0, help="seed of the training (%(default)s)")
    demo.add_argument(
        "--steps", type=_whole_number(1), default=RECIPE.steps, help="training steps a model (%(default)s)"
    )
    options = parser.parse_args(arguments)

    # Find out now, not after minutes of training.
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.out).close()
    except OSError as error:
        demo.error(f"argument --out: wanted a folder to write in, got '{options.out}' ({error.strerror})")
    run_demo(options.out, options.seed, options.steps)


def _whole_number(least: int, most: int = 2**32 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"wanted a whole number from {least} to {most}, got '{text}'")
        return int(text)

    return parse


if __name__ == "__main__":
    main()
