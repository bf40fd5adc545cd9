import json

import pytest
import torch
from safetensors.torch import save_file

from flawline.errors import ConfigError, ModelError
from flawline_train.commands.train import train_model
from flawline_train.training.distillation import compute_unexplained_variance, load_teacher

CPU = torch.device("cpu")


def test_imagenet_teacher_matches_torchvision_resnet(tmp_path, monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    reference, grayscale_images = torchvision.models.resnet18(), torch.rand(2, 1, 64, 96)
    reference(torch.rand(2, 3, 64, 64))  # updates the batch norm statistics
    save_file(reference.eval().state_dict(), tmp_path / "resnet")
    downloads = {("timm/resnet18.a1_in1k", "model.safetensors"): tmp_path / "resnet"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *source: downloads[source])
    normalized_images = torchvision.transforms.functional.normalize(
        grayscale_images.expand(-1, 3, -1, -1), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    )
    layers = list(reference.children())
    for depth, features in zip((6, 7, 8), load_teacher("imagenet", 1, CPU)(grayscale_images), strict=True):
        torch.testing.assert_close(
            features, torch.nn.Sequential(*layers[:depth])(normalized_images), atol=1e-3, rtol=1e-3
        )


def test_unexplained_variance_excludes_linear_dependence():
    torch.manual_seed(0)
    student, noise = torch.randn(4, 8, 32, 32), torch.randn(4, 8, 32, 32)
    assert compute_unexplained_variance(student, torch.nn.Conv2d(8, 20, 1)(student)).item() == pytest.approx(
        0, abs=0.01
    )
    assert compute_unexplained_variance(student, torch.cat([student, noise], 1)).item() == pytest.approx(0.5, abs=0.02)


def test_teacher_loss_decreases_during_training(simulated_data, trained_checkpoint, tmp_path):
    train_model(simulated_data, tmp_path, model="swift", size="96", epochs=4, teacher=str(trained_checkpoint))
    teacher_losses = [row["teacher"] for row in json.loads((tmp_path / "run.json").read_text())["history"]]
    assert teacher_losses[-1] < 0.7 * teacher_losses[0]  # with no gradient from the teacher, about 0.8


def test_unusable_teacher_raises_error(trained_checkpoint, monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    with pytest.raises(ModelError, match=r"^timm/resnet18\.a1_in1k: can't be downloaded; "):
        load_teacher("imagenet", 1, CPU)
    with pytest.raises(ConfigError, match=r"expects 1 channel\(s\), but the dataset has 3"):
        load_teacher(str(trained_checkpoint), 3, CPU)
