"""Optimizers, the learning-rate schedule, and the moving average of the weights."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from flawline_train.models import Network
from flawline_train.training.recipe import Recipe

_WARMUP_FRACTION, _DECAY_FRACTION = 0.04, 0.7  # of the step count
_FINAL_RATE_FACTOR = 0.01
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix near 1. The shape is (batch, rows, columns)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = torch.bmm(matrices, matrices.mT)
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


class Muon(torch.optim.AdamW):
    """AdamW, but groups marked `orthogonal` follow their orthogonalized momentum, scaled to AdamW's step size.

    `torch.optim.Muon` accepts only 2-D parameters, which excludes convolution kernels and biases.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **options: Any) -> None:
        super().__init__(groups, **options)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in filter(lambda group: group.get("orthogonal"), self.param_groups):
            # A GPU step is bound by kernel launches, so weights of the same shape share them.
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                weights_by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            for weights in weights_by_shape.values():
                self._update_weights(weights, group)
        super().step()

    def _update_weights(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Update convolution weights of the same shape, and clear their gradients so that AdamW skips them."""
        beta, gradients = group["betas"][0], [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        torch._foreach_lerp_(gradients, momenta, beta)
        matrices = torch.stack(gradients).flatten(2).to(self._dtype)
        directions = orthogonalize_matrices(matrices).reshape(-1, *weights[0].shape)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, directions.unbind(), alpha=-0.2 * max(matrices.shape[1:]) ** 0.5 * group["lr"])
        for weight in weights:
            weight.grad = None


def build_optimizer(network: Network, recipe: Recipe, dtype: torch.dtype) -> torch.optim.Optimizer:
    """`dtype` is the device's fastest type for matrix multiplication, which Muon uses."""
    output_ids = {id(conv.weight) for level in network.head.levels for conv in (level.box_out, level.class_out)}  # type: ignore[union-attr]
    hidden_kernels: list[Tensor] = []
    other_weights: list[Tensor] = []
    vector_parameters: list[Tensor] = []
    for weight in filter(lambda weight: weight.requires_grad, network.parameters()):
        is_hidden = weight.ndim == 4 and min(weight.shape[:2]) >= 8 and id(weight) not in output_ids
        (hidden_kernels if is_hidden else other_weights if weight.ndim > 1 else vector_parameters).append(weight)
    groups: list[dict[str, Any]] = [
        {"params": hidden_kernels, "orthogonal": True},
        {"params": other_weights},
        {"params": vector_parameters, "weight_decay": 0.0},
    ]
    options: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=recipe.momentum, nesterov=recipe.momentum > 0, **options)
    options |= {"betas": (recipe.momentum, 0.99), "foreach": True}
    return Muon(groups, dtype, **options) if recipe.optimizer == "muon" else torch.optim.AdamW(groups, **options)


def compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Linear warmup, a constant phase, then linear decay."""
    progress = (step + 1) / step_count
    return min(progress / _WARMUP_FRACTION, 1, _FINAL_RATE_FACTOR + (1 - progress) / _DECAY_FRACTION)


class WeightAverage:
    """A moving average of the weights over about the last 5% of the steps.

    `torch.optim.swa_utils.AveragedModel` keeps its own step counter, which resume files don't store.
    """

    def __init__(self, network: Network) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self._averaged_tensors, self._source_tensors = _get_float_tensors(self.network), _get_float_tensors(network)

    def update_weights(self, step: int) -> None:
        torch._foreach_lerp_(self._averaged_tensors, self._source_tensors, 20 / (step + 20))


def _get_float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
