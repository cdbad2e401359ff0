"""Training on Lightning, in rounds. A checkpoint ends each round, and a rerun carries on from it exactly."""

import logging
import warnings
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader

from axialformer import collate

from ..checkpoints import read_checkpoint, write_checkpoint
from ..files.writing import InputError
from ..inference import reconstruct
from ..inputs import Inputs
from ..recipes import Recipe
from ..task import Task
from .learning import make_optimizer, position_loss
from .sampling import Match, Round, grown
from .scoring import compare, score

log = logging.getLogger(__name__)

ROUND_STEPS = 64
ROUNDS_PER_VALIDATION = 5


class Learner(lightning.LightningModule):
    def __init__(
        self, recipe: Recipe, matches: list[Match], validation: list[Task], run: dict[str, Any]
    ) -> None:
        super().__init__()
        self.recipe, self.matches, self.validation, self.run = recipe, matches, validation, run
        self.model = recipe.build()

    def train_dataloader(self) -> DataLoader:
        seed = [self.recipe.seed, self.global_step, self.global_rank]
        steps = min(ROUND_STEPS, max(self.recipe.steps - self.global_step, 1))
        recipe = grown(self.recipe, self.global_step)
        return DataLoader(Round(self.matches, recipe, steps, seed), recipe.batch_size, collate_fn=collate)

    def on_train_epoch_start(self) -> None:
        if self.current_epoch + 1 == self.trainer.max_epochs:  # the last round is always validated
            self.trainer.check_val_every_n_epoch = 1

    def training_step(self, batch: tuple[Inputs, Tensor, Tensor]) -> Tensor:
        inputs, targets, is_ball = batch
        weights = inputs.mask * torch.where(is_ball, self.recipe.ball_weight, 1.0)[:, None]
        loss = position_loss(self.model(inputs), targets, weights, self.recipe.loss == "squared")
        self.log("loss", loss, prog_bar=True, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        return loss

    def val_dataloader(self) -> DataLoader:
        return DataLoader(range(len(self.validation)), batch_size=None)  # type: ignore[arg-type]

    def validation_step(self, index: int) -> None:
        task = self.validation[index]
        errors = score(compare(reconstruct(self.model, self.recipe, task.visible, task.events), task))
        ball_share = self.recipe.ball_weight / (self.recipe.ball_weight + 22)
        overall = np.nansum([(1 - ball_share) * errors.players, ball_share * errors.ball])
        figures = {"players": errors.players, "ball": errors.ball, "error": float(overall)}
        self.log_dict(figures, prog_bar=True, batch_size=int(task.answers.seen.sum()), sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        recipe, optimizer = self.recipe, make_optimizer(self.parameters(), self.recipe)
        if not recipe.annealed:
            return optimizer
        warm_up = recipe.steps // 30 + 1
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm_up, 1 - step / recipe.steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(recipe=asdict(self.recipe), run=self.run)


class _SafeFiles(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


def train(
    recipe: Recipe, matches: list[Match], out: Path, validation: Match | None = None, **options: Any
) -> nn.Module:
    """Train into the folder `out`, or carry on with what is there. `options` go to Lightning's Trainer."""
    last, run = out / "last.ckpt", _describe_run(matches, validation or [], options)
    if last.exists():
        recipe, run = _resumed(last, recipe, run)
    torch.manual_seed(recipe.seed)
    tasks = [footage.film(np.random.default_rng(0)) for footage in validation or []]
    learner = Learner(recipe, matches, tasks, run)

    files: dict[str, Any] = {"dirpath": out, "enable_version_counter": False}
    callbacks: list[Callback] = [ModelCheckpoint(filename="last", save_on_train_epoch_end=True, **files)]
    if tasks:
        callbacks.append(ModelCheckpoint(filename="best", monitor="error", save_weights_only=True, **files))
    if options.get("enable_progress_bar", True):
        callbacks.append(TQDMProgressBar(refresh_rate=8))
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    trainer = lightning.Trainer(
        max_epochs=-(-recipe.steps // ROUND_STEPS),
        reload_dataloaders_every_n_epochs=1,
        check_val_every_n_epoch=ROUNDS_PER_VALIDATION,
        limit_val_batches=1.0 if tasks else 0,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,  # each process films its own clips
        gradient_clip_val=1.0 if recipe.annealed else None,
        callbacks=callbacks,
        plugins=[_SafeFiles()],
        logger=CSVLogger(out, name="logs"),
        log_every_n_steps=1,
        enable_model_summary=False,
        accelerator="cuda" if torch.cuda.is_available() else "cpu",  # Apple's GPUs lack float64
        devices=options.pop("devices", 1),
        **options,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(many workers|exists and is not empty|LeafSpec)")
        trainer.fit(learner, ckpt_path=last if last.exists() else None)
    return learner.model.eval()


def _describe_run(matches: list[Match], validation: Match, options: dict[str, Any]) -> dict[str, Any]:
    """Whatever shapes the weights, beside the recipe."""

    def checksum(periods: Match, *names: str) -> int:
        parts = [vars(part) for each in periods for part in (each.truth, each.broadcast, each.events) if part]
        arrays = (part[name] for part in parts for name in names or part if name != "shirts")
        return zlib.crc32(b"".join(np.nan_to_num(array).tobytes() for array in arrays))

    periods = [footage for match in matches for footage in match]
    return {
        "positions": checksum(periods, "positions"),
        "times, line-ups or events": [checksum(match) for match in matches],
        "teacher": options.pop("teacher", None),
        "validation data": checksum(validation),
        "devices": options.get("devices", 1) * options.get("num_nodes", 1),
        "precision": options.get("precision", "32"),
    }


def _resumed(path: Path, recipe: Recipe, run: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """A run of format 1 recorded only its positions. It keeps its recipe, for the named ones have changed."""
    checkpoint = read_checkpoint(path)
    stored = Recipe.from_dict(checkpoint["recipe"])
    changed = [name for name, value in vars(recipe).items() if vars(stored)[name] != value]
    if "devices" not in checkpoint["run"] and {"system", "inputs", "seed"}.isdisjoint(changed) and changed:
        log.warning("%s is from an earlier release, and keeps its own %s.", path, ", ".join(changed))
        changed = []
    changed += [name for name, value in checkpoint["run"].items() if run[name] != value]
    if changed:
        raise InputError(
            f"{path} is from a run with other settings ({', '.join(changed)}). Choose another --out"
        )
    return stored, checkpoint["run"]
