"""Every network in the registry, from a training step to an engine."""

import pytest
import torch

from flawline.tasks.detection.decode import build_anchor_grid
from flawline_export.tensorrt.engines import BuildSettings, PluginMode, build_engines
from flawline_train.losses.assign import Targets
from flawline_train.losses.detection import DetectionLoss
from flawline_train.models import ARCHITECTURES, SLOTS, STRIDES, VARIANTS, NetworkConfig, build_network

CONFIGS = ARCHITECTURES | VARIANTS
CONFIGS |= {  # modules that no named network uses
    f"{slot}={name}": NetworkConfig(**{slot: name})
    for slot, names in SLOTS.items()
    for name in names
    if all(getattr(config, slot) != name for config in CONFIGS.values())
}
CONFIGS["ahf+fsnb"] = ARCHITECTURES["ahf"].model_copy(update={"block": "faster", "neck": "bifpn", "box_bins": 1})


@pytest.mark.parametrize("name", CONFIGS)
def test_trains_exports_and_builds(name, rtx, calibrate_batch_norms, save_checkpoint, tmp_path):
    torch.manual_seed(0)
    network = build_network(config := CONFIGS[name], 3, 1)
    boxes = torch.tensor([[20.0, 20, 36, 34], [4, 6, 60, 58]])
    targets = Targets(torch.tensor([0, 2]), torch.tensor([1, 2]), boxes)
    anchors = torch.from_numpy(build_anchor_grid((64, 64), STRIDES))
    DetectionLoss(config.box_loss, 20.0, network.head.bin_steps)(
        *calibrate_batch_norms(network), anchors, targets
    ).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters() if weight.requires_grad)
    assert all(weight.grad.any() for weight in network.backbone.parameters() if weight.ndim > 1)

    # The export is compared with PyTorch, then parity-checked on the CPU, at another size than the traced one.
    checkpoint = save_checkpoint(tmp_path / "model.safetensors", network, config, input_size=(96, 64))
    (engine,) = build_engines(checkpoint, settings=BuildSettings("fp16", PluginMode.ALL, batch=2)).engines
    assert engine.plugin_layers == 5 * (config.downsample == "adconv") + 3 * (config.attention == "ham")
