"""The command line: `python -m examples.pedestrians FOLDER`."""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor

from .data import SCENES, VALIDATION, Clip, read_folder, split
from .model import Forecaster, constant_velocity
from .plot import draw
from .training import Forecast, score, train


def main(arguments: list[str] | None = None) -> None:
    summary = "Leave out each ETH and UCY scene in turn, train on the rest, and print the errors in metres."
    parser = argparse.ArgumentParser(prog="python -m examples.pedestrians", description=summary)
    add = parser.add_argument
    add("folder", type=Path, help="holds biwi_eth.txt and the seven other standard files")
    add("--out", type=Path, default="outputs", help="folder for the picture and the weights (%(default)s)")
    add("--steps", type=int, default=5000, help="training steps for each scene (%(default)s)")
    add("--jitter", type=float, default=0.08, help="most noise on training inputs, in metres (%(default)s)")
    add("--seed", type=int, default=0, help="seed of the training (%(default)s)")
    add("--validate", action="store_true", help="hold out and score the two files that are in no scene")
    options = parser.parse_args(arguments)
    for name, least, most in (("steps", 1, math.inf), ("jitter", 0, 1), ("seed", 0, 2**32 - 1)):
        if not least <= getattr(options, name) <= most:
            parser.error(f"argument --{name}: wanted {least} to {most}, got {getattr(options, name)}")
    try:
        recordings = read_folder(options.folder)
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(f"{'ADE / FDE':10} {'single':15} {'best of 20':15} constant velocity")
    table, tested = [], dict[str, tuple[Forecast, list[Clip]]]()
    for scene, files in ({"validation": VALIDATION} if options.validate else SCENES).items():
        training, scored = split(recordings, files)
        torch.manual_seed(options.seed)
        model = Forecaster()
        train(model, training, options.steps, options.jitter, options.seed)
        table.append(torch.cat((score(model, scored), score(constant_velocity, scored))))
        _print_row(scene, table[-1])
        if not options.validate:
            torch.save(model.state_dict(), options.out / f"pedestrians-{scene}.pt")
            tested[scene] = model, scored
    if tested:
        _print_row("mean", torch.stack(table).mean(0))
        draw(tested, options.out / "pedestrians.png")
        print(f"Drew {options.out / 'pedestrians.png'}")


def _print_row(name: str, errors: Tensor) -> None:
    print(
        "{:10} {:.3f} / {:.3f}   {:.3f} / {:.3f}   {:.3f} / {:.3f}".format(name, *errors.tolist()), flush=True
    )


if __name__ == "__main__":
    main()
