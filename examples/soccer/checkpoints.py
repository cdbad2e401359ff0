"""Checkpoints: tensors and plain values, with the recipe that built them and a format version."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import nn

from .files.writing import InputError, replacing
from .recipes import Recipe

# A version covers the recipe's fields, the weights' names and what each input feature means.
FORMAT_VERSION = 2
SHIPPED = Path(__file__).parent / "data" / "ours.ckpt"


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    with replacing(path) as draft:
        torch.save(checkpoint | {"format_version": FORMAT_VERSION}, draft)


def read_checkpoint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except (UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
            raise InputError(
                f"{path} is not a checkpoint, is damaged, or holds pickled code, which is never run"
            ) from error
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise InputError(f"{path} has no format version: it was not written by the train command")
    if checkpoint["format_version"] == 1:
        checkpoint["recipe"]["inputs"] = "ours" if checkpoint["recipe"].pop("anchored") else "paper"
        checkpoint["run"] = {"positions": checkpoint.pop("data_checksum", None)}
    elif checkpoint["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {checkpoint['format_version']}, and this release reads "
            f"1 to {FORMAT_VERSION}. Use a later release"
        )
    return checkpoint


def load_model(path: Path = SHIPPED) -> tuple[nn.Module, Recipe]:
    checkpoint = read_checkpoint(path)
    recipe = Recipe.from_dict(checkpoint["recipe"])
    model = recipe.build()
    model.load_state_dict({name.removeprefix("model."): w for name, w in checkpoint["state_dict"].items()})
    return model.eval(), recipe
