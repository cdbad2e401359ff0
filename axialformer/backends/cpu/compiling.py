"""How Numba compiles the kernels, and keeps them on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite.binding import add_symbol
from numba import cfunc, njit, types
from numba.extending import register_jitable

# A function that only other kernels call.
kernel: Callable[[Callable[..., Any]], Any] = register_jitable(error_model="numpy", _nrt=False)
# The same for a large one with one caller. Numba optimises all that a function calls once more with it.
inlined: Callable[[Callable[..., Any]], Any] = njit(inline="always")
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:16]
_linked: list[Any] = []


def compiled(function: Callable[..., None], signature: Any = "void(int64)") -> Any:
    """Return a C function."""
    function.__qualname__ += f"_{_VERSION}"  # Numba's cache would not notice a change in what it calls
    try:
        return cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # there is nowhere to write
        return cfunc(signature, error_model="numpy")(function)


def linked(function: Callable[..., None]) -> Any:
    """A large kernel of numbers alone that many others call. It is compiled once, and found by name."""
    kinds = [types.float32 if kind is float else types.int64 for kind in function.__annotations__.values()]
    name, signature = f"axialformer_{function.__name__}", types.none(*kinds[:-1])
    _linked.append(compiled(function, signature))
    add_symbol(name, _linked[-1].address)
    return types.ExternalFunction(name, signature)
