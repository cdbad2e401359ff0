"""What is raced, who takes part, and the targets."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import NamedTuple

import torch

from benchmarks.gpu.table import BACKENDS
from benchmarks.workloads import DEVICE, SHAPES, Shape, titled

DTYPE = torch.bfloat16
OURS = tuple(f"ours, {backend}" for backend in BACKENDS)
OURS_COMPILED = ("ours, sdpa, compiled", "ours, triton, compiled")
EAGER_STOCK = ("stock", "stock, eval mode")
TUNED_PEERS = ("stock, compiled", "FlexAttention, compiled", "xformers")
CORE_PEERS = ("SDPA", "FlexAttention, compiled", "xformers")
ALL_PEERS = (*EAGER_STOCK, "SDPA", *TUNED_PEERS)

MAIN_SHAPE = replace(SHAPES["soccer"], batch=32)


class Target(NamedTuple):
    """The best of ``ours`` should beat the best of ``peers`` by ``ratio``."""

    ratio: float
    peers: tuple[str, ...] = ALL_PEERS
    ours: tuple[str, ...] = OURS
    measure: str = "seconds"
    suffix: str = ""


@dataclass(frozen=True)
class Row:
    """``subject`` is "stack", or the layer whose attention core runs alone."""

    title: str
    subject: str
    shape: Shape
    trains: bool
    targets: tuple[Target, ...]

    def __str__(self) -> str:
        return titled(self.title, self.trains)

    def contenders(self) -> list[str]:
        names = dict.fromkeys(name for target in self.targets for name in (*target.ours, *target.peers))
        return [name for name in names if not (self.trains and name == "stock, eval mode")]

    def skip_reason(self, name: str) -> str | None:
        for package in ("triton", "xformers"):
            if package in name and not find_spec(package):
                return f"{package} is not installed"
        if ("triton" in name or "Flex" in name) and self.shape.dim < 16 * self.shape.heads:
            return "needs a head size of 16 or more"
        if DEVICE == "cpu" and ("xformers" in name or ("Flex" in name and self.trains)):
            return "needs a GPU"
        return None


def sized(shape: Shape, width: int = 1) -> Shape:
    """Without a GPU, shrink to what Triton's interpreter runs at once: ``width`` clips and heads."""
    if DEVICE == "cuda":
        return shape
    dim = width * min(shape.dim // shape.heads, 16)
    return replace(shape, batch=width, time=3, agents=2, events=min(shape.events, 3), dim=dim, heads=width)


def rows() -> list[Row]:
    """In order of importance, since the last are dropped if time runs out."""
    half_absent, found = replace(MAIN_SHAPE, absent=0.5), []
    for trains in (False, True):
        targets = (
            Target(2, TUNED_PEERS, suffix=", over tuned peers"),
            Target(2, TUNED_PEERS, OURS_COMPILED, suffix=", the same compiled"),
            Target(4, EAGER_STOCK, suffix=", over eager stock"),
            Target(1),
            *[Target(2, ("stock",), measure="peak_bytes", suffix=", peak memory")] * trains,
        )
        found.append(Row("stack", "stack", sized(MAIN_SHAPE), trains, targets))
    cores = [
        ("spatial core", "spatial", sized(MAIN_SHAPE, 2), Target(3, CORE_PEERS)),
        ("cross core", "cross", sized(MAIN_SHAPE, 2), Target(3, CORE_PEERS)),
        ("masked temporal core", "temporal", sized(half_absent, 2), Target(1.5, CORE_PEERS)),
    ]
    shapes = {
        "batch 1": replace(MAIN_SHAPE, batch=1),
        "dim 256": replace(MAIN_SHAPE, dim=256),
        "dim 512": replace(MAIN_SHAPE, dim=512),
        "half absent": half_absent,
        **SHAPES,
    }
    stacks = [(title, "stack", sized(shape), Target(1)) for title, shape in shapes.items()]
    return found + [
        Row(title, subject, shape, trains, (target,))
        for title, subject, shape, target in cores + stacks
        for trains in (False, True)
    ]
