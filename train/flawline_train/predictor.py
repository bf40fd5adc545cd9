"""Inference with a PyTorch network, using the runtime's letterbox and decoding."""

from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
import torch

from flawline.imaging.frames import convert_to_model_pixels, convert_window_to_tensor
from flawline.imaging.windows import Fit, Window, plan_windows
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import Decoder, Detections
from flawline.tasks.detection.tile_merge import merge_windows
from flawline_train.models import Network

_BATCH_SIZE = 8


class Predictor:
    """Runs in FP32 on the network's device, at the manifest's thresholds."""

    def __init__(self, network: Network, manifest: Manifest) -> None:
        self._network = network.build_fused_copy().to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        self._manifest, self._decoder = manifest, Decoder(manifest)

    def __call__(self, frames: Iterable[np.ndarray]) -> list[Detections]:
        """Return each frame's detections, in frame pixels. `frames` is consumed lazily."""
        return [self._detect_frame(convert_to_model_pixels(frame, self._manifest)) for frame in frames]

    def _detect_frame(self, pixels: np.ndarray) -> Detections:
        fit: Fit = "tile" if self._manifest.trained_on_tiles else "resize"
        windows = plan_windows((pixels.shape[1], pixels.shape[0]), self._manifest, fit)
        return merge_windows(windows, list(self._detect_windows(pixels, windows)))

    @torch.inference_mode()
    def _detect_windows(self, pixels: np.ndarray, windows: Iterable[Window]) -> Iterator[Detections]:
        full_scale, device = self._manifest.full_scale, self._network.head.bin_steps.device
        inputs = (convert_window_to_tensor(pixels, window, full_scale) for window in windows)
        for batch in batched(inputs, _BATCH_SIZE):
            logits = (output.cpu().numpy() for output in self._network(torch.from_numpy(np.stack(batch)).to(device)))
            yield from map(self._decoder, *logits)
