"""How far in time a query reads."""

import math
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral, Real

from axialformer.dates import duration


@dataclass(frozen=True, init=False)
class Window:
    """A query at time ``t`` reads the keys in ``[t - past, t + future]``, both ends included.

    Args:
        past: How far back to read, in the unit of ``times``, or in frames if there are none. A
            timedelta becomes seconds, as dates do in :func:`to_grid`.
        future: How far ahead to read.

    Example:
        >>> Window(past=2.0, future=0)
        Window(past=2.0, future=0)
        >>> Window(past=timedelta(minutes=1), future=0)
        Window(past=60.0, future=0)
    """

    past: float = math.inf
    future: float = math.inf

    def __init__(self, past: float | timedelta = math.inf, future: float | timedelta = math.inf) -> None:
        for name, given in (("past", past), ("future", future)):
            reach = given if isinstance(given, int | float) else duration(name, given)
            if not isinstance(reach, Real) or reach < 0 or reach != reach:
                raise ValueError(f"{name} must be 0 or more (inf for no limit), got {given!r}")
            object.__setattr__(self, name, int(reach) if isinstance(reach, Integral) else float(reach))


#: The whole past and none of the future.
CAUSAL = Window(future=0)
