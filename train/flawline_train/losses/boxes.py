"""Box regression losses.

Each accepts `predicted` and `target` boxes, (N, 4) xyxy in FP32 pixels, and the dataset's `mean_box_size` in pixels,
and returns (N,) losses. Equation numbers refer to the YOLOv8-AHF paper unless marked.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_EPSILON = 1e-7


def _get_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _get_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] + boxes[..., :2]) / 2


def _get_enclosing_sizes(predicted: Tensor, target: Tensor) -> Tensor:
    return torch.maximum(predicted[..., 2:], target[..., 2:]) - torch.minimum(predicted[..., :2], target[..., :2])


def compute_iou(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the IoU of boxes that broadcast against each other."""
    sizes = torch.minimum(predicted[..., 2:], target[..., 2:]) - torch.maximum(predicted[..., :2], target[..., :2])
    intersection = _compute_area(sizes)
    union = _compute_area(_get_sizes(predicted)) + _compute_area(_get_sizes(target)) - intersection
    return intersection / (union + _EPSILON)


def _compute_area(sizes: Tensor) -> Tensor:
    width, height = sizes.clamp(min=0).unbind(-1)
    return width * height


def compute_iou_loss(predicted: Tensor, target: Tensor, mean_box_size: float) -> Tensor:
    return 1 - compute_iou(predicted, target)


def compute_diou_loss(predicted: Tensor, target: Tensor, mean_box_size: float) -> Tensor:
    """IoU loss plus the center distance relative to the enclosing box's diagonal (equation 6)."""
    squared_distance = (_get_centers(predicted) - _get_centers(target)).square().sum(-1)
    squared_diagonal = _get_enclosing_sizes(predicted, target).square().sum(-1)
    return compute_iou_loss(predicted, target, mean_box_size) + squared_distance / (squared_diagonal + _EPSILON)


def compute_ciou_loss(predicted: Tensor, target: Tensor, mean_box_size: float) -> Tensor:
    """DIoU loss plus the difference in aspect ratio (FSNB's equation 7)."""
    angles = [torch.atan2(*_get_sizes(boxes).clamp(min=1e-3).unbind(-1)) for boxes in (predicted, target)]
    aspect_penalty = 4 / math.pi**2 * (angles[0] - angles[1]).square()
    weight = aspect_penalty / (compute_iou_loss(predicted, target, mean_box_size) + aspect_penalty + _EPSILON)
    return compute_diou_loss(predicted, target, mean_box_size) + weight.detach() * aspect_penalty


def compute_eiou_loss(predicted: Tensor, target: Tensor, mean_box_size: float) -> Tensor:
    """DIoU loss plus the differences in width and in height (equation 8)."""
    squared_errors = (_get_sizes(predicted) - _get_sizes(target)).square()
    size_penalty = squared_errors / (_get_enclosing_sizes(predicted, target).square() + _EPSILON)
    return compute_diou_loss(predicted, target, mean_box_size) + size_penalty.sum(-1)


def compute_focal_eiou_loss(predicted: Tensor, target: Tensor, mean_box_size: float) -> Tensor:
    """Equation 9. The weight is detached, because its gradient would reward a lower IoU."""
    return compute_iou(predicted, target).detach().sqrt() * compute_eiou_loss(predicted, target, mean_box_size)


def compute_alpha_iou_loss(predicted: Tensor, target: Tensor, mean_box_size: float) -> Tensor:
    return 1 - compute_iou(predicted, target) ** 3


def compute_nwd_loss(predicted: Tensor, target: Tensor, mean_box_size: float) -> Tensor:
    """The normalized Wasserstein distance between the boxes as Gaussians (FSNB's equations 8, 12 and 13)."""
    differences = torch.cat(
        [_get_centers(predicted) - _get_centers(target), (_get_sizes(predicted) - _get_sizes(target)) / 2], -1
    )
    return 1 - torch.exp(-torch.linalg.vector_norm(differences, dim=-1) / mean_box_size)


BOX_LOSSES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "ciou": compute_ciou_loss,
    "iou": compute_iou_loss,
    "diou": compute_diou_loss,
    "eiou": compute_eiou_loss,
    "focal-eiou": compute_focal_eiou_loss,
    "alpha-iou": compute_alpha_iou_loss,
    "nwd": compute_nwd_loss,
}
