"""Named configurations: what a model is, what it reads and how it is trained."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from .features import OURS
from .inputs import Encoding
from .models import PAPER, STT, Architecture, Event2Tracking
from .paper.baselines import GraphImputer, IndependentTransformer
from .paper.features import PAPERS
from .tracking import FRAME_RATE, NO_EVENTS, Events

SYSTEMS = {
    "transformer": "Independent Transformer",
    "graph-imputer": "Graph Imputer",
    "stt": "STT",
    "event2tracking": "Event2Tracking",
}


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's, but for the batch size and the steps, which it does not give."""

    system: str = "event2tracking"
    architecture: Architecture = PAPER
    inputs: Literal["paper", "ours"] = "paper"
    window: float = 60.0  # s in a training clip
    growing: float = 0.0  # the share of the steps over which clips grow to that length
    stride: int = 1  # frames from one token to the next
    loss: Literal["squared", "distance"] = "squared"
    ball_weight: float = 11.0
    optimizer: Literal["adam", "muon"] = "adam"
    learning_rate: float = 1e-4
    weight_decay: float = 0.0
    annealed: bool = False  # warm up, decay to 0 and clip the gradients
    augmentation: Literal["none", "symmetries", "shapes", "everything"] = "none"
    batch_size: int = 16  # on each device
    steps: int = 100_000
    seed: int = 0

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Recipe":
        return replace(cls(**stored), architecture=Architecture(**stored["architecture"]))

    @property
    def window_frames(self) -> int:
        return round(self.window * FRAME_RATE)

    @property
    def encoding(self) -> Encoding:
        return {"paper": PAPERS, "ours": OURS}[self.inputs]

    def build(self) -> nn.Module:
        sizes = self.encoding
        if self.system == "event2tracking":
            return Event2Tracking(sizes.token_dim, sizes.event_dim, self.architecture)
        blind = {"transformer": IndependentTransformer, "graph-imputer": GraphImputer, "stt": STT}
        return blind[self.system](sizes.token_dim, self.architecture)

    def readable(self, events: Events) -> Events:
        """Only Event2Tracking may know of the events, even through its anchors."""
        return events if self.system == "event2tracking" else NO_EVENTS


RECIPES = {"paper": Recipe()}
RECIPES["small"] = Recipe(
    architecture=Architecture(dim=32, ff_dim=64, num_heads=2, depth=2, event_depth=2, reach=60),
    growing=0.8,
    loss="distance",
    optimizer="muon",
    learning_rate=1.5e-2,
    weight_decay=0.03,
    annealed=True,
    augmentation="shapes",
    batch_size=1,
    steps=5120,
)
RECIPES["ours"] = replace(
    RECIPES["small"],
    architecture=Architecture(96, 192, 6, depth=4, event_depth=1, reach=30, proximity=True, radius=True),
    inputs="ours",
    window=96,
    growing=0.0,
    stride=8,
    ball_weight=6,
    learning_rate=4e-3,
    weight_decay=0.1,
    augmentation="everything",
    batch_size=4,
    steps=15_360,
)
RECIPES["demo"] = replace(
    RECIPES["ours"],
    architecture=replace(RECIPES["ours"].architecture, dim=32, ff_dim=64, num_heads=2, depth=2),
    window=64,
    learning_rate=1e-2,
    augmentation="symmetries",
    steps=640,
)
