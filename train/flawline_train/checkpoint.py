"""A trained model as one safetensors file: weights, golden frames, and the manifest in its metadata."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from flawline.common.config import check_settings
from flawline.common.filesystem import write_file_atomically
from flawline.errors import ModelError
from flawline.manifest import Manifest
from flawline_train.models import Network, NetworkConfig, build_network

_WEIGHT_PREFIX, _GOLDEN_PREFIX = "network.", "golden."
_WRONG_FILE_HINT = "pass the model.safetensors that `flawline train` wrote"
_CORRUPT_FILE_HINT = "copy the file again, or retrain the model"


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    manifest: Manifest
    golden_images: list[np.ndarray]  # frames from the training split, alternating defective and good

    def save_safetensors(self, path: Path) -> None:
        tensors = {_WEIGHT_PREFIX + name: tensor for name, tensor in self.network.state_dict().items()}
        for index, frame in enumerate(self.golden_images):
            tensors[f"{_GOLDEN_PREFIX}{index:03}"] = torch.from_numpy(cv2.imencode(".png", frame)[1].ravel())
        write_tensors(path, tensors, {"manifest": self.manifest.model_dump_json()})


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    write_file_atomically(path, save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, metadata))


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return the tensors of a safetensors file, sorted by name, and its metadata."""
    if not path.is_file():
        raise ModelError("no such file", path=path, hint=_WRONG_FILE_HINT)
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in sorted(file.keys())}, file.metadata() or {}
    except SafetensorError as error:
        raise ModelError(f"corrupt or not a safetensors file ({error})", path=path, hint=_CORRUPT_FILE_HINT) from error


def select_by_prefix(tensors: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def load_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint, with its network on the CPU in evaluation mode. Raises ModelError for an invalid file."""
    tensors, metadata = read_tensors(path)
    if "manifest" not in metadata:
        raise ModelError("the metadata has no flawline manifest", path=path, hint=_WRONG_FILE_HINT)
    manifest = Manifest.parse_json(metadata["manifest"], path)
    config = check_settings(NetworkConfig, manifest.network, path)
    network = build_network(config, len(manifest.classes), manifest.channels)
    try:
        network.load_state_dict(select_by_prefix(tensors, _WEIGHT_PREFIX))
    except RuntimeError as error:
        raise ModelError("the weights do not match the manifest", path=path, hint=_CORRUPT_FILE_HINT) from error
    golden_frames = []
    for encoded_frame in select_by_prefix(tensors, _GOLDEN_PREFIX).values():
        if (frame := cv2.imdecode(encoded_frame.numpy(), cv2.IMREAD_UNCHANGED)) is None:
            raise ModelError("cannot decode a golden frame", path=path, hint=_CORRUPT_FILE_HINT)
        golden_frames.append(frame)
    return Checkpoint(network.eval(), manifest, golden_frames)
