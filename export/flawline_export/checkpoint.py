"""Converts a checkpoint to an ONNX graph, and verifies the graph's outputs against PyTorch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto

from flawline.bundles.onnx_graph import OUTPUT_NAMES
from flawline.bundles.reference import ReferenceModel
from flawline.errors import ParityError, require_extra
from flawline.imaging.frames import convert_frame_to_tensor
from flawline.manifest import Manifest
from flawline_export.graph.torch_export import export_onnx_graph

with require_extra("export"):
    import torch

    from flawline_train.checkpoint import load_checkpoint
    from flawline_train.models import Network

_RELATIVE_TOLERANCE = 1e-3  # fraction of the maximum absolute logit


def read_checkpoint(path: Path) -> tuple[ModelProto, Manifest, list[np.ndarray]]:
    """Return the FP32 graph, the manifest and the golden frames."""
    checkpoint = load_checkpoint(path)
    model = export_onnx_graph(checkpoint.network, checkpoint.manifest.channels)
    _check_against_pytorch(path, model, checkpoint.network, checkpoint.manifest, checkpoint.golden_images[:2])
    return model, checkpoint.manifest, checkpoint.golden_images


def _check_against_pytorch(
    path: Path, model: ModelProto, network: Network, manifest: Manifest, frames: Sequence[np.ndarray]
) -> None:
    reference = ReferenceModel(model.SerializeToString(), manifest)
    for frame in frames:
        with torch.inference_mode():
            expected_logits = network(torch.from_numpy(convert_frame_to_tensor(frame, manifest)))
        for name, expected, actual in zip(OUTPUT_NAMES, expected_logits, reference.compute_logits(frame), strict=True):
            if not expected.isfinite().all():
                raise ParityError(
                    f"the network's {name} contain NaN or infinite values", path=path, hint="train it again"
                )
            if not (error := np.abs(actual - expected[0].numpy()).max()) <= _RELATIVE_TOLERANCE * float(
                expected.abs().max()
            ):
                raise ParityError(
                    f"the ONNX graph's {name} differ from PyTorch's by {error:.3g}",
                    path=path,
                    hint="export with another version of torch, onnxscript or onnxsim",
                )
