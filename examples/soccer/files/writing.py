"""The error for a file that cannot be used, and writing that never leaves half a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


class InputError(ValueError):
    """Something is wrong with what the user gave. The command line prints it without a traceback."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft of the same name to write. It takes the place of `path` only if all goes well."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a file was wanted")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".draft-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
