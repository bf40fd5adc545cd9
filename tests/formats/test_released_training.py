"""Checkpoints and an interrupted run that commit 85c6404 wrote. They are never regenerated.

Module attributes are tensor names in these files, and the order of the parameters indexes the optimizer's state.
"""

import json
import lzma
import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flawline_train.checkpoint import load_checkpoint

FIXTURE_DIRECTORY = Path(__file__).parent / "1"

# For each architecture, variant and [network] choice: the checkpoint's `metadata`, its `golden` tensors in hex, the
# dtype and shape of its other `tensors`, and the `logits` from `sample_logits` with `generate_tensor`'s values.
CHECKPOINTS = json.loads(lzma.decompress((FIXTURE_DIRECTORY / "checkpoints.json.xz").read_bytes()))


def generate_tensor(name, dtype, shape):
    """Values seeded by `name`, with He scaling for weights. Changing them invalidates the stored `logits`."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))  # unlike default_rng, its stream never changes
    values = generator.uniform(-1, 1, shape)
    if len(shape) > 1:
        values *= math.sqrt(6 / math.prod(shape[1:][-3:]))  # a stack of kernels has five dimensions
    else:
        values = values / 4 + (0 if name.endswith(("bias", "running_mean")) else 1)
    return np.asarray(values, dtype)


def write_checkpoint(path, description):
    tensors = {name: generate_tensor(name, *layout) for name, layout in description["tensors"].items()}
    tensors |= {name: np.frombuffer(bytes.fromhex(png), np.uint8) for name, png in description["golden"].items()}
    save_file(tensors, path, description["metadata"])


def sample_logits(checkpoint):
    """16 box logits and 16 class logits for the first golden frame, spread over all three strides."""
    images = torch.from_numpy(checkpoint.golden_images[0] / np.float32(255))[None, None]
    with torch.no_grad():
        outputs = [logits.flatten().numpy() for logits in checkpoint.network(images)]
    return np.concatenate([logits[np.linspace(0, len(logits) - 1, 16, dtype=int)] for logits in outputs])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_released_checkpoint_loads_and_returns_the_same_logits(name, tmp_path):
    description, path = CHECKPOINTS[name], tmp_path / "model.safetensors"
    write_checkpoint(path, description)
    logits = sample_logits(load_checkpoint(path))
    path.unlink()  # up to 60 MB each
    expected = description["logits"]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-4 * np.abs(expected).max())


@pytest.fixture
def initial_optimizer_state():
    """Filled before the first optimizer step: a (value, state) pair for each parameter, in the optimizer's order."""
    pairs = []

    def copy_tensor(tensor):
        return tensor.detach().cpu().numpy().copy()

    def record_state(optimizer, *_):
        if not pairs:
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                state = optimizer.state.get(parameter, {})
                pairs.append((copy_tensor(parameter), {key: copy_tensor(value) for key, value in state.items()}))

    with register_optimizer_step_pre_hook(record_state):
        yield pairs


def test_released_run_resumes_with_its_optimizer_state_and_finishes(
    cli, tmp_path, monkeypatch, initial_optimizer_state
):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY / "interrupted", tmp_path / "interrupted"))
    stored_tensors = load_file("run/resume.safetensors")
    expected = json.loads(Path("expected.json").read_bytes())

    cli.get_stdout("train", "data", "--recipe", "recipe.toml", "--out", "run")  # asserts exit code 0

    history = json.loads(Path("run/run.json").read_bytes())["history"]
    assert [row["epoch"] for row in history] == [1, 2, 3]
    assert history[:1] == expected["history"]
    assert load_checkpoint(Path("run/model.safetensors")).manifest.classes == ["pit"]
    assert not Path("run/resume.safetensors").exists()
    for index, (name, (value, state)) in enumerate(zip(expected["parameters"], initial_optimizer_state, strict=True)):
        prefix = f"optimizer.{index}."
        stored_state = {
            key.removeprefix(prefix): stored_tensors[key] for key in stored_tensors if key.startswith(prefix)
        }
        np.testing.assert_equal(value, stored_tensors[f"network.{name}"], err_msg=name)
        np.testing.assert_equal(state, stored_state, err_msg=name)
