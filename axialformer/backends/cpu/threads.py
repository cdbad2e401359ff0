"""Run a C function on several threads at once.

They are torch's own OpenMP threads where those can be reached. Others would have to share the cores with
them, since they spin for a while after each of torch's operations.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_LEAST_WORK = 2**18
_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _team is not None:
    _team.argtypes, _team.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None


def _leave_team() -> None:
    """A forked child would wait for ever for its parent's threads."""
    global _team
    _team = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_team)


def worth(multiplications: int, threads: int) -> int:
    """How many of the threads to give this much work."""
    return max(1, min(threads, multiplications // _LEAST_WORK))


def run(function: Any, job: ctypes.Structure, threads: int) -> None:
    argument = ctypes.addressof(job)
    if threads == 1:
        function.ctypes(argument)
    elif _team is not None:
        _team(function.address, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            for _ in range(threads - 1):
                pool.submit(function.ctypes, argument)
            function.ctypes(argument)
