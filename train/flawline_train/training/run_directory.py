"""The files of a training run: run.json, the resume state, the saved models and the plots."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from flawline.common.filesystem import write_file_atomically
from flawline.errors import ConfigError
from flawline_train.checkpoint import Checkpoint, read_tensors, select_by_prefix, write_tensors
from flawline_train.data.dataset import Dataset
from flawline_train.training.plots import History, plot_history
from flawline_train.training.recipe import Recipe

RunSettings = dict[str, Any]

_CONFLICT_HINT = "pass another --out, or delete the directory"


class TrainingState(NamedTuple):
    """The objects that are saved, and restored in place, to resume a run."""

    network: nn.Module
    averaged_network: nn.Module
    optimizer: torch.optim.Optimizer


def build_run_settings(
    dataset: Dataset, recipe: Recipe, initial_checkpoint: Checkpoint | None, process_count: int
) -> RunSettings:
    """Return the values that identify a run. Runs with equal settings produce the same model."""
    data_hash = hashlib.sha256(json.dumps(dataset.classes).encode())
    for sample in dataset.train:
        data_hash.update(json.dumps([sample.path.name, sample.boxes.tolist(), sample.class_ids.tolist()]).encode())
    return {
        "data": data_hash.hexdigest()[:16],
        "bit_depth": dataset.bit_depth,
        **recipe.model_dump(mode="json"),
        "size": list(recipe.input_size),
        "network": recipe.config.model_dump(mode="json"),
        "init": _hash_parameters(initial_checkpoint.network) if initial_checkpoint else None,
        "processes": process_count,
    }


def _hash_parameters(network: nn.Module) -> str:
    content = b"".join(parameter.detach().numpy().tobytes() for parameter in network.parameters())
    return hashlib.sha256(content).hexdigest()[:16]


class RunDirectory:
    """The output directory of the run with `settings`. Only the main process may write to it."""

    def __init__(self, path: Path, settings: RunSettings) -> None:
        self._path, self._settings = path, settings
        self._record_path, self._state_path = path / "run.json", path / "resume.safetensors"
        self.model_path = path / "model.safetensors"

    def create_or_validate_run(self) -> None:
        """Start a new run.json, or raise ConfigError if the directory belongs to a different run."""
        if self._record_path.exists():
            self._check_stored_settings()
        elif self.model_path.exists():
            raise ConfigError(f"already contains a {self.model_path.name}", path=self._path, hint=_CONFLICT_HINT)
        else:
            self._path.mkdir(parents=True, exist_ok=True)
            self._write_record([])

    def has_resume_state(self) -> bool:
        return self._state_path.exists()

    def save_history(self, history: History) -> None:
        self._write_record(history)
        plot_history(history, self._path / "curves.png")

    def save_resume_state(self, state: TrainingState, history: History) -> None:
        groups = {"network": state.network.state_dict(), "average": state.averaged_network.state_dict()}
        groups |= {f"optimizer.{index}": group for index, group in state.optimizer.state_dict()["state"].items()}
        tensors = {f"{prefix}.{name}": tensor for prefix, group in groups.items() for name, tensor in group.items()}
        write_tensors(self._state_path, tensors, {"history": json.dumps(history)})

    def load_resume_state(self, state: TrainingState) -> History:
        """Restore `state` in place, and return the history that was saved with it."""
        tensors, metadata = read_tensors(self._state_path)
        try:
            state.network.load_state_dict(select_by_prefix(tensors, "network."))
        except RuntimeError as error:
            raise ConfigError(
                "tensor shapes do not match the network",
                path=self._state_path,
                hint="set the run's original widths in the recipe",
            ) from error
        state.averaged_network.load_state_dict(select_by_prefix(tensors, "average."))
        state_dict = state.optimizer.state_dict()
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        state_dict["state"] = {
            index: values for index in indices if (values := select_by_prefix(tensors, f"optimizer.{index}."))
        }
        state.optimizer.load_state_dict(state_dict)
        return json.loads(metadata["history"])

    def save_final_model(self, checkpoint: Checkpoint) -> None:
        """Save `checkpoint` at `model_path`, then delete the resume state, which marks the run as finished."""
        checkpoint.save_safetensors(self.model_path)
        self._state_path.unlink()

    def save_last_good_model(self, checkpoint: Checkpoint) -> Path:
        checkpoint.save_safetensors(path := self._path / "last-good.safetensors")
        return path

    def _write_record(self, history: History) -> None:
        write_file_atomically(
            self._record_path, json.dumps({"settings": self._settings, "history": history}, indent=1).encode()
        )

    def _check_stored_settings(self) -> None:
        try:
            stored = dict(json.loads(self._record_path.read_bytes())["settings"])
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                "corrupt or not a flawline run file", path=self._record_path, hint="pass another --out"
            ) from error
        comparisons = [(key, stored.get(key), value) for key, value in self._settings.items() if key != "network"]
        network = self._settings["network"]
        comparisons += [(slot, value, network.get(slot)) for slot, value in stored.get("network", {}).items()]
        for key, stored_value, requested_value in comparisons:
            if stored_value != requested_value:
                raise ConfigError(
                    f"contains a run with {key} {stored_value}, not {requested_value}",
                    path=self._path,
                    hint=_CONFLICT_HINT,
                )
