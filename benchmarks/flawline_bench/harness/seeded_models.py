"""Seeded networks that need no training or download, with their FP32 reference outputs from the CPU."""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
import torch
from torch import nn

from flawline.imaging.frames import convert_to_network_input
from flawline.inference.backend import HeadOutputs
from flawline.inference.golden import Golden
from flawline.manifest import FrameProfile, Manifest
from flawline.tasks.detection.decode import apply_sigmoid
from flawline_train.models import Network, build_network, get_network_config
from flawline_train.models.heads import HeadLevel

CLASS_COUNT, CHANNEL_COUNT = 5, 3  # as in the AHF paper
_MAX_CANDIDATES = 30  # anchors above the threshold per frame, as with a few real defects
_CALIBRATION_FRAME_SIZE = 128
# Keeps activations in their nearly linear range. Around 0, a random network diverges on inputs outside its batch
# norm statistics.
_NORM_GAIN, _NORM_BIAS = 0.25, 1


@dataclass(frozen=True, eq=False)
class BenchmarkModel:
    network: Network
    manifest: Manifest
    golden: Golden


def create_seeded_model(architecture: str, size: int) -> BenchmarkModel:
    """Build a model for `size` x `size` frames, with batch norms calibrated so that its outputs depend on the frame."""
    config = get_network_config(architecture)
    torch.manual_seed(0)
    network = _calibrate_network(build_network(config, CLASS_COUNT, CHANNEL_COUNT)).build_fused_copy()
    profile = FrameProfile(width=(size, size), height=(size, size), brightness=(0, 1), contrast=(0, 1), scale=1)
    manifest = Manifest(
        architecture=architecture,
        classes=[f"class {index}" for index in range(CLASS_COUNT)],
        input_size=(size, size),
        channels=3,
        box_bins=config.box_bins,
        thresholds=[0.5] * CLASS_COUNT,
        training_frames=profile,
    )
    frames = [generate_frame(size, seed) for seed in range(2)]
    golden = Golden.from_reference(frames, partial(_compute_logits, network), manifest)
    sorted_logits = np.sort(golden.class_logits.astype(np.float32).max(2), axis=1)
    threshold = float(apply_sigmoid(sorted_logits[:, -_MAX_CANDIDATES:][:, 0]).max())
    return BenchmarkModel(network, manifest.model_copy(update={"thresholds": [threshold] * CLASS_COUNT}), golden)


def generate_frame(size: int, seed: int) -> np.ndarray:
    """Return a uint8 BGR frame of shape (size, size, 3): low-frequency noise with three spots."""
    rng = np.random.default_rng(seed)
    frame = cv2.resize(rng.normal(120, 25, (size // 8, size // 8, CHANNEL_COUNT)), (size, size))
    for center in rng.integers(size, size=(3, 2)):
        cv2.circle(frame, center.tolist(), 6, rng.uniform(40, 200, CHANNEL_COUNT).tolist(), -1)
    return (frame + rng.normal(0, 4, frame.shape)).clip(0, 255).astype(np.uint8)


@torch.no_grad()
def calibrate_batch_norms(network: nn.Module, images: torch.Tensor) -> None:
    """Without this, an untrained network's activations vanish, and its output is the same for every frame."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.fill_(_NORM_GAIN)
            layer.bias.fill_(_NORM_BIAS)
    network.train()(images)


@torch.no_grad()
def _calibrate_network(network: Network) -> Network:
    for layer in network.modules():
        if isinstance(layer, HeadLevel):
            layer.class_out.weight.mul_(8)  # so that two frames' logits differ by more than the parity tolerance
    frames = np.stack(
        [convert_to_network_input(generate_frame(_CALIBRATION_FRAME_SIZE, seed), 255) for seed in range(2, 6)]
    )
    calibrate_batch_norms(network, torch.from_numpy(frames))
    return network


@torch.no_grad()
def _compute_logits(network: Network, frame: np.ndarray) -> HeadOutputs:
    box_logits, class_logits = network(torch.from_numpy(convert_to_network_input(frame, 255))[None])
    return box_logits[0].numpy(), class_logits[0].numpy()
