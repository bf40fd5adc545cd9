"""The training loop."""

import math
import os
import time
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from torch.utils.data import DataLoader

from flawline.errors import FlawlineError
from flawline.imaging.geometry import Size, compute_box_areas
from flawline.tasks.detection.decode import build_anchor_grid
from flawline_train.checkpoint import Checkpoint
from flawline_train.data.dataset import Dataset
from flawline_train.evaluation.metrics import score_detections
from flawline_train.losses.assign import Targets
from flawline_train.losses.detection import LOSS_TERMS, DetectionLoss
from flawline_train.models import STRIDES, build_network
from flawline_train.training.batches import Batch, BatchDataset, compute_input_scale
from flawline_train.training.checkpoint_metadata import build_checkpoint, build_training_manifest, detect_samples
from flawline_train.training.distillation import compute_unexplained_variance, load_teacher
from flawline_train.training.optimizers import WeightAverage, build_optimizer, compute_learning_rate_factor
from flawline_train.training.plots import History
from flawline_train.training.recipe import Recipe
from flawline_train.training.run_directory import RunDirectory, TrainingState, build_run_settings
from flawline_train.training.weight_transfer import transfer_weights

_MAX_GRADIENT_NORM = 10.0
_TEACHER_LOSS_WEIGHT = 4.0
_VALIDATION_COUNT = 4
_SAVE_INTERVAL_SECONDS = 10


class DivergedError(FlawlineError):
    """The loss or the gradient is not finite."""


def select_mixed_precision() -> str:
    """Return Accelerate's name for the device's fastest training precision: "bf16", "fp16" or "no"."""
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "no"


@cache
def _get_anchors(size: Size, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(build_anchor_grid(size, STRIDES)).to(device)


class Trainer:
    """Trains a model in `output_directory`, or resumes the run there if its settings are the same."""

    def __init__(
        self, dataset: Dataset, recipe: Recipe, output_directory: Path, initial_checkpoint: Checkpoint | None = None
    ) -> None:
        recipe = recipe.resolve_size(dataset)
        self._dataset, self._recipe = dataset, recipe
        precision = select_mixed_precision()
        self._accelerator = accelerator = Accelerator(mixed_precision=precision, cpu=not torch.cuda.is_available())
        self._console = Console(stderr=True, markup=False, highlight=False, quiet=not accelerator.is_main_process)
        self._batches = BatchDataset(dataset, recipe, accelerator.process_index, accelerator.num_processes)
        self._manifest = build_training_manifest(dataset, recipe)
        settings = build_run_settings(dataset, recipe, initial_checkpoint, accelerator.num_processes)
        self._run_directory = RunDirectory(output_directory, settings)

        torch.manual_seed(recipe.seed)
        network = build_network(recipe.config, len(self._manifest.classes), dataset.channels)
        if initial_checkpoint:
            copied_count, total_count = transfer_weights(initial_checkpoint, network, self._manifest.classes)
            self._console.print(f"Initialized {copied_count} of {total_count} tensors from the checkpoint")
        self._network = network.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._average = WeightAverage(network)
        optimizer = build_optimizer(network, recipe, torch.bfloat16 if precision == "bf16" else torch.float32)
        self._prepared_network, self._optimizer = accelerator.prepare(network, optimizer)
        self._state = TrainingState(network, self._average.network, self._optimizer)

        box_sizes = [
            np.sqrt(compute_box_areas(sample.boxes)) * compute_input_scale(sample, recipe) for sample in dataset.train
        ]
        mean_box_size = float(np.concatenate(box_sizes).mean())
        self._loss = DetectionLoss(recipe.config.box_loss, mean_box_size, network.head.bin_steps)
        self._teacher = load_teacher(recipe.teacher, dataset.channels, accelerator.device) if recipe.teacher else None
        self._loss_names = (*LOSS_TERMS, "teacher") if self._teacher else LOSS_TERMS
        self.history: History = []

    def run_training(self) -> Path:
        """Train the remaining epochs, and return the checkpoint's path."""
        directory = self._run_directory
        with self._accelerator.main_process_first():
            directory.create_or_validate_run()
        if directory.has_resume_state():
            self.history = directory.load_resume_state(self._state)
            self._console.print(f"Resuming after epoch {len(self.history)}")
        elif directory.model_path.exists():
            self._console.print("This run is already finished")
            return directory.model_path
        self._train_epochs()
        if self._accelerator.is_main_process:
            directory.save_final_model(build_checkpoint(self._average.network, self._manifest, self._dataset))
        self._accelerator.wait_for_everyone()
        return directory.model_path

    def _train_epochs(self) -> None:
        steps_per_epoch, epoch_count = self._batches.steps_per_epoch, self._recipe.epochs
        images_per_epoch = steps_per_epoch * self._recipe.batch * self._accelerator.num_processes
        steps = range(len(self.history) * steps_per_epoch, len(self._batches))
        on_gpu = self._accelerator.device.type == "cuda"
        worker_count = min(12, (os.cpu_count() or 1) // torch.cuda.device_count()) if on_gpu else 0
        loader = DataLoader(self._batches, None, sampler=steps, num_workers=worker_count, pin_memory=on_gpu)
        batch_stream, last_save_time = zip(steps, loader, strict=True), 0.0
        with Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=self._console) as progress:
            task = progress.add_task("Training", total=len(self._batches), completed=steps.start)
            for epoch in range(len(self.history) + 1, epoch_count + 1):
                start_time, step_losses = time.perf_counter(), []
                for step, batch in islice(batch_stream, steps_per_epoch):
                    step_losses.append(self._train_step(step, batch))
                    progress.update(task, advance=1, description=f"Epoch {epoch}/{epoch_count}")
                throughput = images_per_epoch / (time.perf_counter() - start_time)
                mean_losses = dict(zip(self._loss_names, np.mean(step_losses, 0).tolist(), strict=True))
                self.history.append({"epoch": epoch, **mean_losses, "images_per_second": throughput})
                if not self._accelerator.is_main_process:
                    continue
                if epoch == epoch_count or epoch % max(25, epoch_count // _VALIDATION_COUNT) == 0:
                    self._validate_epoch()
                if epoch == epoch_count or time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                    self._run_directory.save_resume_state(self._state, self.history)
                    last_save_time = time.monotonic()
                summary = "  ".join(f"{key} {value:.4g}" for key, value in self.history[-1].items())
                self._console.print(summary, soft_wrap=True)

    def _train_step(self, step: int, batch: Batch) -> list[float]:
        for group in self._optimizer.param_groups:
            group["lr"] = self._recipe.learning_rate * compute_learning_rate_factor(step, len(self._batches))
        images, targets = send_to_device(batch, self._accelerator.device, non_blocking=True)
        losses = self._compute_losses(images.contiguous(memory_format=torch.channels_last), targets)
        # Averaged over the processes, so that all of them detect divergence at the same step.
        loss_values = self._accelerator.reduce(losses.detach(), "mean").tolist()
        for name, value in zip(self._loss_names, loss_values, strict=True):
            if not math.isfinite(value):
                self._abort_training(f"the {name} loss is {value} at step {step + 1}")
        self._accelerator.backward(losses.sum())
        norm = self._accelerator.clip_grad_norm_(self._network.parameters(), _MAX_GRADIENT_NORM)
        if self._accelerator.scaler is None and not math.isfinite(norm):  # in FP16 the scaler skips such a step
            self._abort_training(f"the gradient norm is {norm} at step {step + 1}")
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._average.update_weights(step)
        return loss_values

    def _compute_losses(self, images: torch.Tensor, targets: Targets) -> torch.Tensor:
        features: list[torch.Tensor] = []
        with self._network.backbone.register_forward_hook(lambda _module, _inputs, outputs: features.extend(outputs)):
            box_logits, class_logits = self._prepared_network(images)
        anchors = _get_anchors((images.shape[3], images.shape[2]), images.device)
        losses = self._loss(box_logits, class_logits, anchors, targets)
        if self._teacher is None:
            return losses
        with torch.no_grad(), self._accelerator.autocast():
            teacher_features = self._teacher(images)
        level_losses = [compute_unexplained_variance(*pair) for pair in zip(features, teacher_features, strict=True)]
        return torch.cat([losses, _TEACHER_LOSS_WEIGHT * torch.stack(level_losses).sum(0, keepdim=True)])

    def _abort_training(self, cause: str) -> NoReturn:
        """Save the last resume state as a model, if there is one, and raise DivergedError."""
        reason, directory = f"training diverged: {cause}", self._run_directory
        if self._accelerator.is_main_process and directory.has_resume_state():
            self.history = directory.load_resume_state(self._state)
            checkpoint = build_checkpoint(self._average.network, self._manifest, self._dataset)
            reason += f"; epoch {len(self.history)} is saved as {directory.save_last_good_model(checkpoint)}"
        self._accelerator.wait_for_everyone()
        raise DivergedError(reason, hint=f"start a new run with a learning_rate below {self._recipe.learning_rate:g}")

    def _validate_epoch(self) -> None:
        if samples := self._dataset.val:
            scores = score_detections(
                samples, detect_samples(self._average.network, self._manifest, samples), self._manifest
            )
            self.history[-1] |= {"map50": scores.map50, "map50_95": scores.map50_95}
        self._run_directory.save_history(self.history)
