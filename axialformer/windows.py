"""How far in time a query reads."""

import math
from dataclasses import dataclass
from numbers import Integral, Real


@dataclass(frozen=True)
class Window:
    """A query at time ``t`` reads the keys in ``[t - past, t + future]``, both ends included.

    Args:
        past: How far back to read, in the unit of ``times``, or in frames if there are none.
        future: How far ahead to read.

    Example:
        >>> Window(past=2.0, future=0)
        Window(past=2.0, future=0)
    """

    past: float = math.inf
    future: float = math.inf

    def __post_init__(self) -> None:
        for name, reach in (("past", self.past), ("future", self.future)):
            if not isinstance(reach, Real) or not reach >= 0:
                raise ValueError(f"{name} must be 0 or more (inf for no limit), got {reach!r}")
            object.__setattr__(self, name, int(reach) if isinstance(reach, Integral) else float(reach))


#: The whole past and none of the future.
CAUSAL = Window(future=0)
