import pytest
import torch
from torch import nn

from flawline_train.models import (
    ARCHITECTURES,
    SLOTS,
    NetworkConfig,
    build_network,
    get_network_config,
    measure_complexity,
)
from flawline_train.models.attention import HAM
from flawline_train.models.downsample import ADConv
from flawline_train.training.recipe import load_recipe

SMALL_CONFIG = {"widths": (16, 16, 32, 32, 32), "depths": (1, 1, 1, 1)}
SLOT_CHOICES = [(slot, name) for slot, names in SLOTS.items() if slot != "box_loss" for name in names]


def test_parameter_counts_match_paper():
    assert measure_complexity(get_network_config("yolov8n"), 5, 3)[0] == 3_006_623
    folded_bias_count = 16 + 32 + 64 + 128 + 256
    assert measure_complexity(get_network_config("yolov8n+adconv"), 5, 3)[0] == 3_097_887 + folded_bias_count


@pytest.mark.parametrize(("slot", "name"), SLOT_CHOICES)
def test_fusion_preserves_outputs(slot, name):
    torch.manual_seed(0)
    network = build_network(NetworkConfig(**SMALL_CONFIG, **{slot: name}), 2, 1)
    images = torch.rand(4, 1, 64, 96)
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.uniform_(0.5, 1.5), module.bias.normal_(0, 0.3)
        network(images)
        expected = network.eval()(images)
    assert expected[1].std(0).mean() > 0.01
    torch.testing.assert_close(network.build_fused_copy()(images), expected, atol=2e-3, rtol=1e-3)


def test_adconv_responds_to_one_pixel_line_on_any_row():
    layer = ADConv(1, 8, NetworkConfig()).eval()
    images = torch.zeros(4, 1, 32, 32)
    for index in range(4):
        images[index, 0, 14 + index] = 1
    assert (layer(images).abs().amax((1, 2, 3)) > 0.01).all()


def test_ham_computes_both_gates_from_input():
    ham, x = HAM(16), torch.randn(1, 16, 5, 5)
    channel = (ham.excite.weight[..., 0, 0] @ (ham.squeeze.weight[..., 0, 0] @ x[0].mean((1, 2))).relu()).sigmoid()
    pooled = torch.stack([x[0].amax(0), x[0].mean(0)])
    spatial = (ham.spatial.weight[0, :, 1:6, 1:6] * pooled).sum().sigmoid()
    torch.testing.assert_close(ham(x)[0, :, 2, 2], x[0, :, 2, 2] * spatial * channel)


def test_components_from_both_papers_can_be_combined(tmp_path):
    (tmp_path / "mixed.toml").write_text('model = "ahf"\n[network]\nblock = "faster"\nneck = "bifpn"\n')
    network = build_network(load_recipe(str(tmp_path / "mixed.toml")).config, 2, 3)
    assert {"ADConv", "HAM", "FasterBlock", "BiFPN"} <= {type(module).__name__ for module in network.modules()}
    assert network(torch.rand(2, 3, 64, 64))[1].shape == (2, 84, 2)


def test_models_lists_every_architecture(cli):
    rows = {row["name"]: row for row in cli.get_json("models", "--classes", 5, "--channels", 3)}
    assert list(rows) == list(ARCHITECTURES)
    assert rows["yolov8n"]["gflops"] == pytest.approx(8.1, abs=0.05)
    assert "must be 1 (grayscale) or 3 (color), got 2" in cli.get_error("models", "--channels", 2)
