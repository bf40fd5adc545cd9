import shutil

import numpy as np
import pytest

from flawline.errors import DataError, FlawlineError
from flawline.images import read_image
from flawline.imaging.geometry import compute_box_ious
from flawline_train.commands.synth import simulate_dataset, synthesize_dataset
from flawline_train.data.loader import load_dataset


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synth") / "parts"
    simulate_dataset(directory, count=30)
    return directory


def get_synthetic_samples(dataset):
    return [sample for sample in dataset.train if sample.path.name.startswith("synthetic")]


def test_synth_copies_both_splits_and_adds_labeled_defects_to_training(dataset_directory, tmp_path):
    synthesize_dataset(dataset_directory, tmp_path, count=12)
    input_dataset, output_dataset = load_dataset(dataset_directory), load_dataset(tmp_path)
    assert (len(output_dataset.train), len(output_dataset.val), output_dataset.classes) == (
        len(input_dataset.train) + 12,
        len(input_dataset.val),
        input_dataset.classes,
    )
    for input_sample, output_sample in zip(input_dataset.val, output_dataset.val, strict=True):
        np.testing.assert_allclose(output_sample.boxes, input_sample.boxes, atol=0.01)
    good_images = np.array([sample.read_pixels(8) for sample in input_dataset.train if not len(sample.boxes)], int)
    for sample in get_synthetic_samples(output_dataset):
        differences = np.abs(good_images - sample.read_pixels(8))
        rows, columns = np.nonzero(differences[differences.sum((1, 2)).argmin()] > 20)
        changed_box = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], np.float32)
        assert compute_box_ious(changed_box, sample.boxes).item() > 0.5
    assert read_image(tmp_path / "sheet.png").std() > 0


def test_synthesis_is_independent_of_the_validation_split(dataset_directory, tmp_path):
    reduced_directory = shutil.copytree(dataset_directory, tmp_path / "reduced")
    for path in sorted(reduced_directory.glob("*/val/*"), key=lambda path: path.stem)[2:]:
        path.unlink()
    outputs = []
    for source in (dataset_directory, reduced_directory):
        synthesize_dataset(source, tmp_path / f"from-{source.name}", count=6)
        outputs.append(
            [
                sample.path.read_bytes()
                for sample in get_synthetic_samples(load_dataset(tmp_path / f"from-{source.name}"))
            ]
        )
    assert outputs[0] == outputs[1] and len(outputs[0]) == 6


def format_point_row(dataset_directory, samples):
    sample = next(sample for sample in samples if sample.class_ids.tolist() == [1])
    x, y = sample.boxes.reshape(2, 2).mean(0).astype(int)
    return f"{sample.path.relative_to(dataset_directory)},{x},{y},void"


def test_points_csv_can_add_a_class(dataset_directory, tmp_path):
    points = tmp_path / "points.csv"
    points.write_text(
        f"path,x,y,class\r\n{format_point_row(dataset_directory, load_dataset(dataset_directory).train)}\r\n",
        "utf-8-sig",
    )
    synthesize_dataset(dataset_directory, tmp_path / "out", count=3, points=points)
    output_dataset = load_dataset(tmp_path / "out")
    assert [output_dataset.classes[sample.class_ids.item()] for sample in get_synthetic_samples(output_dataset)] == [
        "void"
    ] * 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("images/val/part-00001.png,60,60,pit", "is in the validation split"),
        ("images/train/part-00009.png,600,60,pit", "within"),
        ("images/train/part-00009.png,60,60,pit", "no contrasting region"),
        ("images/train/part-00009.png,60", "expected path,x,y,class"),
    ],
)
def test_invalid_point_raises_before_any_output_is_written(dataset_directory, tmp_path, row, message):
    (tmp_path / "points.csv").write_text(row)
    with pytest.raises(FlawlineError, match=message):
        synthesize_dataset(dataset_directory, tmp_path / "out", points=tmp_path / "points.csv")
    assert not (tmp_path / "out").exists()


def test_non_empty_output_directory_raises(dataset_directory):
    with pytest.raises(DataError, match="not empty"):
        synthesize_dataset(dataset_directory, dataset_directory, count=1)
