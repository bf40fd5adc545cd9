import dataclasses
import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from flawline.errors import ConfigError, DataError, ModelError
from flawline.images import read_image
from flawline_train.checkpoint import load_checkpoint
from flawline_train.commands.train import train_model
from flawline_train.data.dataset import Sample
from flawline_train.data.loader import load_dataset
from flawline_train.data.training_digests import compute_training_overlap
from flawline_train.models import build_network
from flawline_train.training import trainer
from flawline_train.training.batches import BatchDataset
from flawline_train.training.checkpoint_metadata import build_training_manifest
from flawline_train.training.recipe import Recipe, list_presets, load_recipe
from flawline_train.training.trainer import DivergedError, Trainer
from flawline_train.training.weight_transfer import transfer_weights

SMALL_RECIPE = Recipe(model="swift", network={"widths": (8, 8, 16, 16, 16)}, size=64, epochs=3, batch=4)


@pytest.fixture(scope="module")
def dataset(simulated_data):
    full_dataset = load_dataset(simulated_data)
    return dataclasses.replace(full_dataset, train=full_dataset.train[:12], val=full_dataset.val[:3])


@pytest.fixture
def before_step(monkeypatch):
    """`before_step(step, hook)` calls `hook(batch)` before `step`. The state is saved after every epoch."""
    monkeypatch.setattr(trainer, "_SAVE_INTERVAL_SECONDS", 0)
    hooks, original_train_step = {}, Trainer._train_step

    def run_hooked_step(self, step, batch):
        hooks.pop(step, lambda batch: None)(batch)
        return original_train_step(self, step, batch)

    monkeypatch.setattr(Trainer, "_train_step", run_hooked_step)
    return hooks.__setitem__


def has_equal_tensors(actual_path, expected_path):
    actual, expected = load_file(actual_path), load_file(expected_path)
    return actual.keys() == expected.keys() and all(torch.equal(actual[name], expected[name]) for name in actual)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_interrupted_run_resumes_to_identical_weights(dataset, tmp_path, before_step, optimizer):
    recipe = SMALL_RECIPE.model_copy(update={"optimizer": optimizer})
    reference_path = Trainer(dataset, recipe, tmp_path / "reference").run_training()
    before_step(4, lambda batch: sys.exit())
    with pytest.raises(SystemExit):
        Trainer(dataset, recipe, tmp_path / "interrupted").run_training()
    before_step(0, lambda batch: pytest.fail("the run restarted from step 0"))
    assert has_equal_tensors(reference_path, Trainer(dataset, recipe, tmp_path / "interrupted").run_training())


def test_resume_requires_original_widths(dataset, tmp_path, before_step):
    before_step(4, lambda batch: sys.exit())
    with pytest.raises(SystemExit):
        Trainer(dataset, SMALL_RECIPE, tmp_path).run_training()
    wider_recipe = SMALL_RECIPE.model_copy(update={"network": {}})
    with pytest.raises(ConfigError, match=r"widths \[8, 8, 16, 16, 16\], not"):
        Trainer(dataset, wider_recipe, tmp_path).run_training()
    record = json.loads((tmp_path / "run.json").read_text())
    record["settings"]["network"] = {}  # a run may list only the slots that its recipe changed
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(ConfigError, match="shapes do not match the network; set the run's original widths"):
        Trainer(dataset, wider_recipe, tmp_path).run_training()
    before_step(0, lambda batch: pytest.fail("the run restarted from step 0"))
    assert Trainer(dataset, SMALL_RECIPE, tmp_path).run_training().exists()


def test_directory_of_another_run_is_not_overwritten(dataset, tmp_path):
    run_path = tmp_path / "검사" / "缺陷 ø 1"
    model = Trainer(dataset, SMALL_RECIPE, run_path).run_training()
    original_bytes = model.read_bytes()
    assert read_image(run_path / "curves.png").ndim == 3
    assert Trainer(dataset, SMALL_RECIPE, run_path).run_training() == model
    with pytest.raises(ConfigError, match="epochs 3, not 4"):
        Trainer(dataset, SMALL_RECIPE.model_copy(update={"epochs": 4}), run_path).run_training()
    with pytest.raises(ConfigError, match="run with data"):
        Trainer(dataclasses.replace(dataset, train=dataset.train[1:]), SMALL_RECIPE, run_path).run_training()
    (run_path / "run.json").unlink()
    with pytest.raises(ConfigError, match="already contains"):
        Trainer(dataset, SMALL_RECIPE, run_path).run_training()
    assert model.read_bytes() == original_bytes


def test_model_depends_on_seed_but_not_validation_split(dataset, tmp_path):
    baseline = Trainer(dataset, SMALL_RECIPE, tmp_path / "baseline").run_training()
    without_validation = Trainer(
        dataclasses.replace(dataset, val=[]), SMALL_RECIPE, tmp_path / "no-validation"
    ).run_training()
    assert baseline.read_bytes() == without_validation.read_bytes()
    assert not has_equal_tensors(
        baseline, Trainer(dataset, SMALL_RECIPE.model_copy(update={"seed": 1}), tmp_path / "seed-1").run_training()
    )


def test_nan_loss_aborts_run_and_saves_last_good_checkpoint(dataset, tmp_path, before_step):
    before_step(7, lambda batch: batch.images.fill_(torch.nan))
    with pytest.raises(DivergedError, match=r"loss is nan at step 8; epoch 2 is saved as .*last-good"):
        Trainer(dataset, SMALL_RECIPE, tmp_path).run_training()
    checkpoint = load_checkpoint(tmp_path / "last-good.safetensors")
    assert all(value.isfinite().all() for value in checkpoint.network.state_dict().values())
    assert not (tmp_path / "model.safetensors").exists()


def test_good_samples_are_cycled_and_limited_to_good_share(dataset):
    defective_samples, good_samples = (
        [sample for sample in dataset.train if bool(len(sample.boxes)) == is_defective]
        for is_defective in (True, False)
    )
    good_copies = [dataclasses.replace(good_samples[0]) for _ in range(200)]
    batches = BatchDataset(dataclasses.replace(dataset, train=defective_samples + good_copies), SMALL_RECIPE)
    sample_counts = Counter(
        next(batches._iterate_samples(index, np.random.default_rng(index))) for index in range(1000)
    )
    assert sum(sample_counts[sample] for sample in good_copies) == pytest.approx(1000 * SMALL_RECIPE.good_share, abs=1)
    assert all(sample_counts[sample] for sample in good_copies)
    assert np.ptp([sample_counts[sample] for sample in defective_samples]) <= 1
    with pytest.raises(DataError, match="no training image has a labeled defect"):
        BatchDataset(dataclasses.replace(dataset, train=good_samples), SMALL_RECIPE)


def test_processes_partition_one_sample_stream(dataset):
    single_process_images = BatchDataset(dataset, SMALL_RECIPE.model_copy(update={"batch": 8}))[1].images
    assert torch.equal(
        torch.cat([BatchDataset(dataset, SMALL_RECIPE, process_index, 2)[1].images for process_index in range(2)]),
        single_process_images,
    )


def test_two_processes_train_one_model(simulated_data, tmp_path):
    script = tmp_path / "worker.py"
    script.write_text(
        "import os, sys, pathlib, safetensors.torch\n"
        "from flawline_train.data.loader import load_dataset\n"
        "from flawline_train.training.trainer import Recipe, Trainer\n"
        "data, out = map(pathlib.Path, sys.argv[1:])\n"
        "trainer = Trainer(load_dataset(data), Recipe(model='swift', size=64, epochs=2), out / 'run')\n"
        "trainer.run_training()\n"
        "weights = {name: value.detach().contiguous() for name, value in trainer._network.named_parameters()}\n"
        "safetensors.torch.save_file(weights, out / os.environ['RANK'])\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback_options = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, *loopback_options, script, simulated_data, tmp_path], check=True, timeout=600)
    assert has_equal_tensors(tmp_path / "0", tmp_path / "1")
    run = json.loads((tmp_path / "run" / "run.json").read_text())
    assert run["settings"]["processes"] == 2 and len(run["history"]) == 2
    assert load_checkpoint(tmp_path / "run" / "model.safetensors").manifest.classes == ["scratch", "pit", "stain"]


def test_weight_transfer_matches_classes_by_name_and_converts_channels(trained_checkpoint):
    source = load_checkpoint(trained_checkpoint)
    network = build_network(Recipe(model="swift").config, 3, 3).eval()
    copied_count, total_count = transfer_weights(source, network, ["dent", "stain", "scratch"])
    grayscale_image = torch.from_numpy(source.golden_images[0] / 255).float()[None, None]
    expected, actual = source.network(grayscale_image), network(grayscale_image.expand(1, 3, -1, -1))
    assert copied_count == total_count
    torch.testing.assert_close(actual[0], expected[0], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(actual[1][..., 1:], expected[1][..., [2, 0]], atol=1e-3, rtol=1e-3)


def test_init_option_loads_trained_weights(simulated_data, trained_checkpoint, tmp_path):
    train_model(simulated_data, tmp_path, epochs=1, init=trained_checkpoint)
    manifest = load_checkpoint(tmp_path / "model.safetensors").manifest
    assert (manifest.architecture, manifest.input_size, manifest.channels) == ("swift", (128, 128), 1)
    assert json.loads((tmp_path / "run.json").read_text())["history"][0]["map50"] > 0.7


def test_init_preserves_widths_for_same_model_name(dataset, simulated_data, tmp_path):
    narrow_checkpoint = Trainer(
        dataset, SMALL_RECIPE.model_copy(update={"epochs": 1}), tmp_path / "narrow"
    ).run_training()
    train_model(simulated_data, tmp_path / "more", model="swift", size="64", epochs=1, init=narrow_checkpoint)
    assert load_checkpoint(tmp_path / "more" / "model.safetensors").manifest.network["widths"] == [8, 8, 16, 16, 16]


def test_tile_scale_is_applied_and_stored_in_manifest(dataset, tmp_path):
    recipe = SMALL_RECIPE.model_copy(update={"tile_scale": 1.0, "calm_share": 1.0})
    box_sizes = np.diff(BatchDataset(dataset, recipe)[0].targets.boxes.reshape(-1, 2, 2), axis=1)
    assert box_sizes.max() > 22  # no simulated defect is this large in a resized full frame
    profile = load_checkpoint(Trainer(dataset, recipe, tmp_path).run_training()).manifest.training_frames
    assert profile.tiled and profile.scale == 1


@pytest.mark.parametrize(
    ("frame_sizes", "expected"),
    [
        ([(1920, 1080)], (640, 384)),
        ([(200, 200)], (224, 224)),
        ([(300, 2000)], (96, 640)),
        ([(4096, 40)], (640, 64)),
        ([(640, 480), (480, 640)], (640, 640)),
        ([(640, 480)] * 39 + [(480, 640)], (640, 480)),
    ],
)
def test_default_input_size_matches_frame_shape(dataset, frame_sizes, expected):
    resized_dataset = dataclasses.replace(
        dataset, train=[dataclasses.replace(dataset.train[0], size=size) for size in frame_sizes]
    )
    assert Recipe().resolve_size(resized_dataset).input_size == expected


def test_image_cache_size_is_bounded(dataset):
    large_samples = [Sample(sample.path, (8192, 8192), sample.boxes, sample.class_ids) for sample in dataset.train]
    batches = BatchDataset(dataclasses.replace(dataset, train=large_samples), SMALL_RECIPE)
    for step in range(3):
        batches[step]
    assert batches._image_reader.cache_info().currsize == 4  # 256 MiB of such frames


def test_golden_frames_alternate_defective_and_good(trained_checkpoint):
    from flawline_train.predictor import Predictor

    checkpoint = load_checkpoint(trained_checkpoint)
    results = Predictor(checkpoint.network, checkpoint.manifest)(checkpoint.golden_images)
    assert [len(detections.boxes) > 0 for detections in results] == [True, False] * 3


@pytest.mark.parametrize("name", list_presets())
def test_preset_trains_model(dataset, tmp_path, name):
    recipe = load_recipe(name, size=64, epochs=1, batch=4, network=SMALL_RECIPE.network)
    assert load_checkpoint(Trainer(dataset, recipe, tmp_path).run_training()).manifest.architecture == recipe.model


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = "yolo"', "unknown model 'yolo'; the choices are yolov8n, .*swift"),
        ('[network]\nblock = "c3"', "unknown block 'c3'; the choices are c2f, faster"),
        ("[network]\nbloc = 1", "unknown key 'bloc'; the keys are widths"),
        ("epoch = 3", "unknown key 'epoch'; the keys are model"),
        ("[augment]\nmosaic = 2", "augment.mosaic: .* less than or equal to 1"),
        ("size = 100", "multiples of 32"),
    ],
)
def test_invalid_recipe_error_lists_choices(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_recipe(str(tmp_path / "recipe.toml"))


@pytest.mark.parametrize("slice_end", [0, 100, -100])
def test_truncated_checkpoint_error_names_file(trained_checkpoint, tmp_path, slice_end):
    (tmp_path / "truncated.safetensors").write_bytes(trained_checkpoint.read_bytes()[:slice_end])
    with pytest.raises(ModelError, match=r"truncated\.safetensors: corrupt"):
        load_checkpoint(tmp_path / "truncated.safetensors")


@pytest.mark.parametrize("text", ["", "[1]", '{"lot": 7}'])
def test_unrecognized_run_file_is_reported_and_preserved(dataset, tmp_path, text):
    (path := tmp_path / "run.json").write_text(text)
    with pytest.raises(ConfigError, match=r"run\.json: corrupt or not a flawline run file"):
        Trainer(dataset, SMALL_RECIPE, tmp_path).run_training()
    assert path.read_text() == text


def test_manifest_digests_identify_training_split(dataset):
    profile = build_training_manifest(dataset, Recipe()).training_frames
    assert (compute_training_overlap(profile, dataset.train), compute_training_overlap(profile, dataset.val)) == (1, 0)
