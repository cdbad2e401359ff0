"""How Numba compiles the kernels, and keeps them on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import cfunc, njit
from numba.extending import register_jitable

# A function that only other kernels call.
kernel: Callable[[Callable[..., Any]], Any] = register_jitable(error_model="numpy", _nrt=False)
# The same for a large one with one caller. Numba optimises all that a function calls once more with it.
inlined: Callable[[Callable[..., Any]], Any] = njit(inline="always")


def sources_digest() -> str:
    """For an entry point's closure: Numba's cache notices a change there, but not in what it calls."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()


def compiled(function: Callable[[int], None]) -> Any:
    try:
        return cfunc("void(int64)", cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # there is nowhere to write
        return cfunc("void(int64)", error_model="numpy")(function)
