import csv
import shutil

import cv2
import numpy as np
import pytest

from flawline.errors import DataError
from flawline_train.data.augmentation.simulation import simulate_part
from flawline_train.data.loader import load_dataset
from flawline_train.data.validation.near_duplicates import compute_fingerprint, group_near_duplicates
from support.datasets import generate_texture, write_test_file, write_yolo

CRACK_LABELS = [("crack", (24, 16, 48, 32))]
LABELS_BY_STEM = {f"p{index}": CRACK_LABELS if index % 2 else [] for index in range(20)}


def compute_group_ids(images):
    return group_near_duplicates(list(map(compute_fingerprint, images)), [[]] * len(images))


def get_stems(samples):
    return {sample.path.stem for sample in samples}


def test_grouping_is_invariant_to_shift_exposure_mirroring_and_scale():
    images = []
    for part in range(12):
        texture = cv2.resize(generate_texture(part, (100, 100)), (300, 300), interpolation=cv2.INTER_CUBIC)
        crop = texture[:280, :280]
        images += [crop, texture[12:292, 9:289] // 3, crop[::-1], crop[:, ::-1], cv2.resize(crop, (150, 120))]
    assert compute_group_ids(images) == np.repeat(np.arange(12), 5).tolist()


def test_bursts_of_identical_images_are_grouped_with_shifted_ones():
    crops = [generate_texture(part, (140, 140))[shift:, shift:][:128, :128] for part in range(12) for shift in (0, 8)]
    assert compute_group_ids([crop for crop in crops for _ in range(11)]) == np.repeat(np.arange(12), 22).tolist()


def test_parts_that_share_only_an_outline_are_not_grouped():
    rng = np.random.default_rng(0)
    assert len(set(compute_group_ids([simulate_part(rng, index % 3).pixels for index in range(100)]))) >= 98


@pytest.mark.parametrize("product_count", [1, 3])
def test_group_size_is_limited_for_parts_with_a_common_pattern(product_count):
    rng = np.random.default_rng(0)
    images = [
        (generate_texture(index % product_count) + rng.normal(0, 4, (64, 96))).clip(0, 255).astype("u1")
        for index in range(120)
    ]
    assert np.bincount(compute_group_ids(images)).max() <= 24


def test_generated_split_is_stratified_and_independent_of_file_names(tmp_path):
    write_yolo(tmp_path, LABELS_BY_STEM)
    original_dataset = load_dataset(tmp_path)
    assert sorted(len(sample.boxes) for sample in original_dataset.val) == [0, 0, 1, 1]
    for path in list(tmp_path.glob("*/p*")):
        path.rename(path.with_stem(str(99 - int(path.stem[1:]))))
    assert {f"p{99 - int(stem)}" for stem in get_stems(load_dataset(tmp_path).val)} == get_stems(original_dataset.val)


def test_part_ids_keep_dissimilar_images_in_one_split(tmp_path):
    write_yolo(tmp_path / "set", LABELS_BY_STEM)
    parts_csv = write_test_file(
        tmp_path / "parts.csv", "image;serial\n" + "".join(f"p{index}.png;S{index // 4}\n" for index in range(20))
    )
    dataset = load_dataset(tmp_path / "set", parts=parts_csv)
    assert len(dataset.val) == 4
    assert len({sample.part for sample in dataset.val}) == 1


def test_part_ids_from_spreadsheets_are_normalized(tmp_path):
    write_yolo(tmp_path, LABELS_BY_STEM)
    parts_csv = write_test_file(
        tmp_path / "parts.csv", "p0.png,7\np1.png,7.0\np2.png,n/a\np3.png,n/a\np4.png,a1\np5.png,A1"
    )
    dataset = load_dataset(tmp_path, parts=parts_csv)
    assert len({sample.part for sample in dataset.train + dataset.val}) == 18


@pytest.mark.parametrize(
    "text",
    [
        "path,split\nimages/p1.png,train\nimages/p3.png,val\n",
        "\ufeffSplit\r\n\r\nSplit;Note;Path\r\nTrain;;images\\P1.PNG\r\n;;\r\nVal;x;C:\\set\\images\\p3.png\r\n",
        '"p1.png"\t"train"\n"p3.png"\t"valid"',
    ],
)
def test_split_csv_accepts_spreadsheet_dialects(tmp_path, text):
    write_yolo(tmp_path / "set", LABELS_BY_STEM)
    dataset = load_dataset(tmp_path / "set", write_test_file(tmp_path / "split.csv", text))
    assert (get_stems(dataset.train), get_stems(dataset.val)) == ({"p1"}, {"p3"})


@pytest.mark.parametrize(
    ("row", "message"), [("p3.png,vla", "use train, val or test"), ("x.png,val", "does not match exactly one image")]
)
def test_invalid_split_row_raises_with_its_line_number(tmp_path, row, message):
    write_yolo(tmp_path / "set", LABELS_BY_STEM)
    with pytest.raises(DataError, match=rf"split\.csv:3: .*{message}"):
        load_dataset(tmp_path / "set", write_test_file(tmp_path / "split.csv", f"path,split\np1.png,train\n{row}\n"))


def test_predefined_split_is_preserved_and_its_leakage_is_reported(tmp_path, capsys):
    write_yolo(tmp_path, LABELS_BY_STEM)
    write_test_file(tmp_path / "images/p1.png", generate_texture("p19") // 2)
    shutil.copy(tmp_path / "images/p18.png", tmp_path / "images/p0.png")
    split = write_test_file(
        tmp_path / "split.csv", "".join(f"p{index}.png,{'val' if index < 4 else 'train'}\n" for index in range(20))
    )
    assert get_stems(load_dataset(tmp_path, split).val) == {"p0", "p1", "p2", "p3"}
    assert "2 of 4 validation images (50.0%)" in capsys.readouterr().err


def test_magnetic_tile_is_split_by_tile_from_pixels_alone(real_data):
    root = real_data / "magnetic-tile"
    with (real_data / "magnetic-tile-splits/tiles.csv").open() as file:
        tile_by_path = {root / row["path"]: row["tile"] for row in csv.DictReader(file)}
    dataset = load_dataset(root)
    training_tiles = {tile_by_path[sample.path] for sample in dataset.train}
    assert np.mean([tile_by_path[sample.path] in training_tiles for sample in dataset.val]) <= 0.05
    assert 0.17 < len(dataset.val) / len(tile_by_path) < 0.23
    class_ids = np.concatenate([sample.class_ids for sample in dataset.train + dataset.val])
    box_counts = dict(zip(dataset.classes, np.bincount(class_ids), strict=True))
    assert box_counts == {"Blowhole": 118, "Break": 118, "Crack": 70, "Fray": 38, "Uneven": 101}


def test_split_csv_can_exclude_a_corrupt_image(tmp_path, capsys):
    write_yolo(tmp_path, dict.fromkeys("abc", CRACK_LABELS))
    write_test_file(tmp_path / "images/c.png", b"")
    assert get_stems(
        load_dataset(tmp_path, write_test_file(tmp_path / "split.csv", "a.png,train\nb.png,val")).train
    ) == {"a"}
    assert "c.png: not listed in" in capsys.readouterr().err


def test_roboflow_augmented_copies_share_a_split(tmp_path):
    write_yolo(tmp_path, {f"p{index // 4}_jpg.rf.{index:032x}": CRACK_LABELS for index in range(20)})
    dataset = load_dataset(tmp_path)
    train, val = ({stem.partition(".")[0] for stem in get_stems(samples)} for samples in (dataset.train, dataset.val))
    assert (len(train), len(val), train & val) == (4, 1, set())


def test_new_image_of_a_training_part_is_assigned_to_training(tmp_path):
    write_yolo(root := tmp_path / "set", LABELS_BY_STEM)
    shutil.copy(root / "images/p0.png", root / "images/p2.png")
    write_test_file(tmp_path / "good/again.png", generate_texture("p0") // 2)
    split = write_test_file(
        tmp_path / "split.csv", "".join(f"p{index}.png,{'val' if index < 2 else 'train'}\n" for index in range(20))
    )
    assert "again" in get_stems(load_dataset(root, split, good=[tmp_path / "good"]).train)
