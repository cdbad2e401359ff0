"""Training clips, filmed afresh for every round from whatever exists of each period."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..inputs import Inputs, cut_window
from ..ours.smoother import smooth
from ..recipes import Recipe
from ..simulation import augmentation
from ..simulation.camera import Pinhole
from ..simulation.touches import blur, derive_touches
from ..task import Task, make_task
from ..tracking import FRAME_RATE, Events, Tracking

PASSAGE_FRAMES = 8 * 60 * FRAME_RATE  # how much is filmed at a time
TRUTH_PREFERENCE = 5  # how much more often a match with a truth is drawn than one with no guess at it
SHORTEST_CLIP = 5.0  # s, from which clips grow
# The share of passages that gets each variation, for each of a recipe's augmentations.
VARIATIONS = {
    "shapes": {"shape": 0.85},
    "everything": {"completed": 0.8, "shape": 0.85, "camera": 0.4, "lost player": 0.1, "log": 0.7},
}


@dataclass(frozen=True)
class Footage:
    """One period. It needs a truth, a broadcast or both, with the same frames and agents."""

    truth: Tracking | None = None
    broadcast: Tracking | None = None
    events: Events | None = None  # None: derive them from the ball
    guess: Tracking | None = None  # at the truth of a broadcast alone, by a model

    @property
    def fullest(self) -> Tracking:
        tracking = self.truth or self.broadcast
        assert tracking is not None
        return tracking

    def cut(self, frames: slice) -> "Footage":
        tracks = {name: part.cut(frames) for name, part in vars(self).items() if isinstance(part, Tracking)}
        return Footage(events=self.events and self.events.during(self.fullest.times[frames]), **tracks)

    def mirror(self, x_sign: int, y_sign: int) -> "Footage":
        return Footage(*(part and part.mirror(x_sign, y_sign) for part in vars(self).values()))

    def film(self, rng: np.random.Generator, varied: str = "none") -> Task:
        """Simulate what is missing, with the variations of a recipe's augmentation."""

        def by_chance(variation: str) -> bool:
            return variation in VARIATIONS.get(varied, {}) and rng.random() < VARIATIONS[varied][variation]

        truth, events = self.fullest, self.events or derive_touches(self.fullest)
        if self.truth and self.broadcast:
            task = Task(self.broadcast, events, truth)
        elif self.broadcast and not (self.guess or by_chance("completed")):
            task = make_task(truth, rng)
        else:
            if self.broadcast:
                guess = self.guess.positions if self.guess else smooth(truth, events)
                truth = augmentation.stand_in(truth, guess, rng)
                events = self.events or derive_touches(truth)
            if by_chance("shape"):
                truth, events = augmentation.change_shape(*augmentation.change_pace(truth, events, rng), rng)
            camera = augmentation.other_camera(rng) if by_chance("camera") else Pinhole()
            task = Task(camera.film(truth, rng), events, truth)
        if by_chance("lost player"):
            task = replace(task, visible=augmentation.lose_a_player(task.visible, rng))
        if by_chance("log"):
            return replace(task, events=augmentation.other_log(events, truth, rng))
        return replace(task, events=events if self.events else blur(events, rng))


Match = list[Footage]


def grown(recipe: Recipe, step: int) -> Recipe:
    """Early clips are short and many, for attention finds its neighbours sooner among few frames."""
    left = max(1 - step / (recipe.growing * recipe.steps), 0) if recipe.growing else 0
    pieces = max(round((recipe.window / SHORTEST_CLIP) ** left), 1)
    return replace(recipe, window=recipe.window / pieces, batch_size=recipe.batch_size * pieces)


class Round(Dataset[tuple[Inputs, Tensor, Tensor]]):
    """The clips of some steps, each with its answers and which agent is the ball. The seed fixes them all."""

    def __init__(self, matches: list[Match], recipe: Recipe, steps: int, seed: list[int]) -> None:
        rng = np.random.default_rng(seed)
        self.recipe = recipe
        count = -(-steps // recipe.encoding.steps_per_passage)
        self.passages = [self._passage(matches, rng) for _ in range(count)]
        self.places = rng.random(steps * recipe.batch_size)

    def _passage(self, matches: list[Match], rng: np.random.Generator) -> tuple[Inputs, Tracking]:
        """A match is drawn whatever its length, and its periods by how much they have to learn from."""
        shares = (TRUTH_PREFERENCE if match[0].truth or match[0].guess else 1 for match in matches)
        tickets = [match for match, share in zip(matches, shares, strict=True) for _ in range(share)]
        periods = tickets[rng.integers(len(tickets))] if len(matches) > 1 else matches[0]
        detected = [np.flatnonzero(period.fullest.seen.any(axis=1)) for period in periods]
        counts = np.array(list(map(len, detected)))
        chosen = rng.choice(len(periods), p=counts / counts.sum())
        footage = periods[chosen]
        footage = footage.cut(_around(rng.choice(detected[chosen]), PASSAGE_FRAMES, footage.fullest))

        encoding, backwards = self.recipe.encoding, False
        if self.recipe.augmentation != "none":
            x_sign, y_sign = rng.choice([-1, 1], size=2)
            # A given broadcast keeps its camera's side, unless a simulated one films it again.
            footage = footage.mirror(x_sign, 1 if footage.truth and footage.broadcast else y_sign)
            backwards = encoding.reversible and rng.random() < 0.5
        task = footage.film(rng, self.recipe.augmentation)
        task = task.mirror(1, -encoding.camera_side(task.visible))
        if backwards:
            task = task.reverse()
        return encoding.encode(task.visible, self.recipe.readable(task.events), backwards, None), task.answers

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> tuple[Inputs, Tensor, Tensor]:
        period, answers = self.passages[index % len(self.passages)]
        answered = np.flatnonzero(answers.seen.any(axis=1))
        middle = answered[int(self.places[index] * len(answered))] if len(answered) else 0
        frames = _around(middle, self.recipe.window_frames, answers, self.recipe.stride)
        clip = Inputs(*(tensor[0] for tensor in cut_window(period, frames)))
        return clip, torch.from_numpy(answers.positions[frames].copy()), torch.from_numpy(answers.is_ball)


def _around(middle: int, length: int, tracking: Tracking, stride: int = 1) -> slice:
    start = max(min(middle - length // 2, len(tracking.times) - length), 0)
    return slice(start, start + length, stride)
