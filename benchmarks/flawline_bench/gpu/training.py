"""The `training` step: a short training run on the GPU."""

import tempfile
from pathlib import Path
from statistics import median

import torch

from flawline_bench.gpu.runner import StepResult
from flawline_train.data.augmentation.simulation import write_simulated_dataset
from flawline_train.data.loader import load_dataset
from flawline_train.losses.detection import LOSS_TERMS
from flawline_train.training.recipe import Recipe
from flawline_train.training.trainer import Trainer, select_mixed_precision

_MAX_LOSS_RATIO = 0.8  # of the last epoch's loss to the first epoch's


def check_training(recipe: Recipe, image_count: int) -> StepResult:
    """Train on `image_count` simulated parts. Reports the median images/s, and fails unless the loss decreases."""
    with tempfile.TemporaryDirectory() as directory:
        write_simulated_dataset(Path(directory, "data"), image_count)
        trainer = Trainer(load_dataset(Path(directory, "data")), recipe, Path(directory, "run"))
        trainer.run_training()
    losses = [round(sum(epoch[term] for term in LOSS_TERMS), 3) for epoch in trainer.history]
    result = {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "mixed_precision": select_mixed_precision(),
        **recipe.model_dump(include={"model", "size", "batch", "crop"}),
        "images_per_second": round(median(epoch["images_per_second"] for epoch in trainer.history), 1),
        "losses": losses,
        "map50": round(trainer.history[-1]["map50"], 3),
    }
    if losses[-1] <= _MAX_LOSS_RATIO * losses[0]:
        return result
    error = f"the loss went from {losses[0]} to {losses[-1]}; expected at most {_MAX_LOSS_RATIO} times the first value"
    return result | {"passed": False, "error": error}
