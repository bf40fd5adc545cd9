import subprocess
import sys

import numpy as np
import pytest

from flawline.manifest import Manifest
from flawline_train.data.augmentation.simulation import CLASSES, simulate_part


@pytest.fixture(scope="session")
def part_frames():
    """Grayscale 128x128 frames, alternately defective and good."""
    rng = np.random.default_rng(0)
    return [simulate_part(rng, defects).pixels for defects in (2, 0, 1, 0)]


@pytest.fixture(scope="session")
def calibrate_batch_norms(part_frames):
    """Fits batch norm statistics to `part_frames`, or an untrained network's output barely depends on its input."""
    import torch

    def fit_statistics(network, channels=1, size=64):
        images = torch.from_numpy(np.stack(part_frames)[:, None] / np.float32(255)).expand(-1, channels, -1, -1)
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.bias.data.fill_(1)  # a nearly linear network does not amplify rounding errors
        return network.train()(torch.nn.functional.interpolate(images, size, mode="bilinear"))

    return fit_statistics


@pytest.fixture(scope="session")
def save_checkpoint(part_frames):
    from flawline_train.checkpoint import Checkpoint

    def write_model(path, network, config, **overrides):
        settings = {"classes": CLASSES, "input_size": (64, 64), "channels": 1, "thresholds": [0.01] * 3} | overrides
        manifest = Manifest(architecture="test", network=config.model_dump(), box_bins=config.box_bins, **settings)
        Checkpoint(network.eval(), manifest, part_frames[:2]).save_safetensors(path)
        return path

    return write_model


@pytest.fixture(scope="session")
def ahf_checkpoint(get_or_build_fixture, calibrate_batch_norms, save_checkpoint):
    """Untrained, at 64x64."""

    def write_checkpoint(path):
        import torch

        from flawline_train.models import build_network, get_network_config

        torch.manual_seed(0)
        network = build_network(config := get_network_config("ahf"), len(CLASSES), 1)
        calibrate_batch_norms(network)
        save_checkpoint(path, network, config)

    return get_or_build_fixture("untrained-ahf.safetensors", write_checkpoint)


@pytest.fixture(scope="session")
def ahf_bundle(get_or_build_fixture, ahf_checkpoint):
    from flawline_export.bundling import export_model

    return get_or_build_fixture("untrained-ahf", lambda path: export_model(ahf_checkpoint, path))


@pytest.fixture(scope="session")
def rtx():
    pytest.importorskip("tensorrt_rtx")
    from flawline.backends.tensorrt.library import load_tensorrt

    if not load_tensorrt().is_rtx:
        pytest.skip("TensorRT is installed, and is preferred to TensorRT-RTX")
    return load_tensorrt()


@pytest.fixture
def build_engine_runner(pytestconfig):
    """Runs build_engine.py in a process that cannot import `packages`."""

    def run_script(packages, *arguments, cwd=None):
        script = pytestconfig.rootpath / "build_engine.py"
        block_imports = f"import runpy, sys; sys.modules.update(dict.fromkeys({packages!r}))"
        command = [sys.executable, "-c", f"{block_imports}; runpy.run_path({str(script)!r}, run_name='__main__')"]
        return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)

    return run_script


@pytest.fixture(scope="session")
def int8_bundle(get_or_build_fixture, trained_bundle, simulated_data):
    from flawline_export.bundling import export_model

    images = simulated_data / "images" / "train"
    return get_or_build_fixture(
        "int8", lambda path: export_model(trained_bundle, path, precision="int8", calibration_directory=images)
    )
