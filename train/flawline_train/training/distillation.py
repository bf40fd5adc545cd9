"""Feature distillation: the backbone learns to predict the features of a larger, frozen network."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flawline.errors import ConfigError, ModelError, require_extra
from flawline_train.checkpoint import load_checkpoint, read_tensors
from flawline_train.models.layers import fold_norm

_IMAGENET_MODEL = "resnet18.a1_in1k"
_IMAGENET_REPOSITORY = f"timm/{_IMAGENET_MODEL}"
_RIDGE_FACTOR = 1e-3

Teacher = Callable[[Tensor], Sequence[Tensor]]  # maps images to features at strides 8, 16 and 32


def load_teacher(source: str, channels: int, device: torch.device) -> Teacher:
    """`source` is a checkpoint path, or "imagenet", which downloads ResNet-18."""
    if source == "imagenet":
        return _load_imagenet_teacher(device)
    checkpoint = load_checkpoint(Path(source))
    if checkpoint.manifest.channels != channels:
        raise ConfigError(
            f"the teacher expects {checkpoint.manifest.channels} channel(s), but the dataset has {channels}",
            path=source,
        )
    return checkpoint.network.build_fused_copy().backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _load_imagenet_teacher(device: torch.device) -> Teacher:
    with require_extra("train"):
        import timm
        from huggingface_hub import hf_hub_download

    try:  # timm's own download can fall back to a pickle file
        path = hf_hub_download(_IMAGENET_REPOSITORY, "model.safetensors")
    except OSError as error:
        raise ModelError(
            "can't be downloaded", path=_IMAGENET_REPOSITORY, hint="run once with internet access"
        ) from error
    overlay = {"state_dict": read_tensors(Path(path))[0]}
    model: Any = timm.create_model(
        _IMAGENET_MODEL, pretrained=True, pretrained_cfg_overlay=overlay, features_only=True, out_indices=(2, 3, 4)
    ).eval()
    for module in list(model.modules()):  # fold the batch norms, because the teacher runs at every step
        for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fold_norm(conv, norm))
                setattr(module, norm_name, nn.Identity())
    model.requires_grad_(False).to(device, memory_format=torch.channels_last)
    mean, std = torch.tensor([model.pretrained_cfg[key] for key in ("mean", "std")], device=device)[..., None, None]
    # Normalization also broadcasts grayscale images to three channels.
    return lambda images: model(((images - mean) / std).contiguous(memory_format=torch.channels_last))


def compute_unexplained_variance(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the fraction of the variance of `teacher` that a ridge regression on `student` leaves unexplained.

    The regression is solved for each batch, so the channel counts may differ and no projection is trained or stored.
    """
    x, y = (features.permute(0, 2, 3, 1).flatten(0, 2).float() for features in (student, teacher))
    x, y = x - x.mean(0), y - y.mean(0)
    gram, covariance = x.T @ x, x.T @ y
    ridge = (_RIDGE_FACTOR * gram.detach().diagonal().mean() + 1e-6) * torch.eye(len(gram), device=x.device)
    return 1 - (covariance * torch.linalg.solve(gram + ridge, covariance)).sum() / (y.square().sum() + 1e-6)
