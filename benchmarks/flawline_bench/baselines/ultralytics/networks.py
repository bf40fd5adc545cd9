"""Ultralytics' networks in its formats. Nothing is downloaded: the weights are seeded, then calibrated on frames."""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import yaml

from flawline.bundles.bundle import Bundle
from flawline.bundles.ultralytics_import import import_ultralytics_model
from flawline.common.imports import import_openvino
from flawline.common.sequences import subsample_evenly
from flawline.imaging.frames import convert_window_to_tensor
from flawline.imaging.windows import Window
from flawline_bench.baselines.ultralytics.offline import import_ultralytics
from flawline_bench.harness.cache import get_or_build_directory
from flawline_bench.harness.seeded_models import CLASS_COUNT, calibrate_batch_norms

_WEIGHTS_FILE = "seeded.pt"  # Ultralytics downloads a file with a name like yolov5n.pt, even when offline
_THRESHOLD_LOGIT = math.log(0.25 / 0.75)  # the default confidence threshold of `predict`
_CALIBRATION_FRAME_COUNT, _PARITY_FRAME_COUNT = 8, 2


def build_untrained_network(name: str, channels: int = 3) -> Any:
    import_ultralytics()
    from ultralytics.nn.tasks import DetectionModel, RTDETRDetectionModel

    torch.manual_seed(0)
    model_class = RTDETRDetectionModel if name.startswith("rtdetr") else DetectionModel
    return model_class(f"{name}.yaml", ch=channels, nc=CLASS_COUNT, verbose=False)


@dataclass(frozen=True, eq=False)
class UltralyticsBaseline:
    """An Ultralytics network whose exports are built on demand and cached."""

    name: str  # such as "yolov8n"
    size: int
    frames: Sequence[np.ndarray]  # uint8, either all grayscale or all BGR

    def export_checkpoint(self) -> Path:
        """Return the checkpoint's path. The ONNX export (.onnx) and reference logits (.npy) have the same stem."""
        return self._get_or_build_export("", self._write_checkpoint) / _WEIGHTS_FILE

    def export_openvino(self, int8: bool = False) -> Path:
        """Convert the ONNX export. Ultralytics' OpenVINO export needs `torch.jit.trace`, which PyTorch has removed."""
        name, suffix = f"{self.name}_openvino_model", "-int8" if int8 else "-openvino"
        return self._get_or_build_export(suffix, lambda directory: self._write_openvino(directory / name, int8)) / name

    def export_bundle(self) -> Bundle:
        """Convert the ONNX export to a flawline bundle."""

        def write_bundle(directory: Path) -> None:
            model, manifest = import_ultralytics_model(self.export_checkpoint().with_suffix(".onnx"))
            golden_frames = subsample_evenly(self.frames, _PARITY_FRAME_COUNT)
            Bundle.write_directory(directory, model.SerializeToString(), manifest, golden_frames)

        return Bundle.open_directory(self._get_or_build_export("-bundle", write_bundle))

    def load_reference(self) -> tuple[torch.Tensor, np.ndarray]:
        """Return the parity check's input batch, and PyTorch's class logits for it."""
        return self._create_batch(_PARITY_FRAME_COUNT), np.load(self.export_checkpoint().with_suffix(".npy"))

    def _get_or_build_export(self, suffix: str, build: Callable[[Path], None]) -> Path:
        versions = [import_ultralytics().__version__, metadata.version("openvino")]
        return get_or_build_directory("peers", f"{self.name}-{self.size}{suffix}", [*versions, *self.frames], build)

    def _create_batch(self, max_count: int) -> torch.Tensor:
        frames, input_size = subsample_evenly(self.frames, max_count), (self.size, self.size)
        tensors = [
            convert_window_to_tensor(frame, Window.from_full_frame(frame.shape[1::-1], input_size), 255)
            for frame in frames
        ]
        return torch.from_numpy(np.stack(tensors))

    def _write_checkpoint(self, directory: Path) -> None:
        ultralytics, path = import_ultralytics(), directory / _WEIGHTS_FILE
        images, thread_count = self._create_batch(_CALIBRATION_FRAME_COUNT), torch.get_num_threads()
        network = build_untrained_network(self.name, images.shape[1])
        _calibrate_network(network, images)
        torch.save({"model": network, "train_args": {"task": "detect", "imgsz": self.size}}, path)
        ultralytics.YOLO(path).export(format="onnx", imgsz=self.size, device="cpu", simplify=False)
        model = ultralytics.YOLO(path)
        model.predict(self.frames[0], imgsz=self.size, device="cpu", verbose=False)
        np.save(path.with_suffix(".npy"), compute_class_logits(model, self._create_batch(_PARITY_FRAME_COUNT)))
        torch.set_num_threads(thread_count)

    def _write_openvino(self, directory: Path, int8: bool) -> None:
        openvino, onnx_path = import_openvino(), self.export_checkpoint().with_suffix(".onnx")
        model = openvino.convert_model(onnx_path)
        directory.mkdir()
        model = self._quantize_model(model) if int8 else model
        openvino.save_model(model, directory / "model.xml", compress_to_fp16=False)
        properties = {entry.key: entry.value for entry in onnx.load(onnx_path).metadata_props}
        (directory / "metadata.yaml").write_text(yaml.safe_dump(properties))

    def _quantize_model(self, model: Any) -> Any:
        """Apply NNCF's mixed preset, except to the decoding after the head's convolutions, as Ultralytics does."""
        import nncf

        decode_node_names, pending_nodes = set(), [model.get_result()]
        while pending_nodes:
            node = pending_nodes.pop()
            name = node.get_friendly_name()
            if name not in decode_node_names and "/cv2." not in name and "/cv3." not in name:
                decode_node_names.add(name)
                pending_nodes += [value.get_node() for value in node.input_values()]
        inputs = self._create_batch(_CALIBRATION_FRAME_COUNT).numpy()[:, None]
        nncf.set_log_level(logging.ERROR)
        with redirect_stdout(sys.stderr):  # NNCF prints progress bars
            return nncf.quantize(
                model,
                nncf.Dataset(list(inputs)),
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(inputs),
                ignored_scope=nncf.Scope(names=sorted(decode_node_names), validate=False),
            )


@torch.no_grad()
def compute_class_logits(model: Any, images: torch.Tensor) -> np.ndarray:
    """Run `images` on the backend of `model`, a `YOLO` whose `predict` has been called at least once."""
    outputs = (model.predictor.model(image[None]) for image in images)
    scores = torch.cat([output[0] if isinstance(output, list | tuple) else output for output in outputs])[:, 4:]
    return scores.float().logit(1e-7).numpy()


@torch.no_grad()
def _calibrate_network(network: Any, images: torch.Tensor) -> None:
    """Scale each level to have candidates in a quarter of `images`, so there are boxes to decode, as on real parts."""

    def rescale_logits(layer: Any, _: object, logits: torch.Tensor) -> None:
        centered = logits - logits.mean((0, 2, 3), keepdim=True)
        gain = 1 / centered.std()
        peaks = centered.amax((1, 2, 3)) * gain
        layer.bias.copy_((layer.bias - logits.mean((0, 2, 3))) * gain + _THRESHOLD_LOGIT - peaks.quantile(0.75))
        layer.weight.mul_(gain)

    hooks = [branch[-1].register_forward_hook(rescale_logits) for branch in network.model[-1].cv3]
    calibrate_batch_norms(network, images)
    for hook in hooks:
        hook.remove()
    network.eval()
