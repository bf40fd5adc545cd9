"""Labels that mark something other than a defect."""

import numpy as np

from flawline.images import write_image
from flawline_train.data.loader import load_dataset


def write_random_images(directory, image_count):
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index in range(image_count):
        write_image(
            directory / f"images/{index}.png", np.random.default_rng(index).integers(0, 255, (64, 64), np.uint8)
        )


def load_class_ids(directory):
    dataset = load_dataset(directory)
    return dataset.classes, {sample.path.stem: sample.class_ids.tolist() for sample in dataset.train + dataset.val}


def test_class_named_ok_marks_good_parts(tmp_path):
    write_random_images(tmp_path, 3)
    (tmp_path / "classes.txt").write_text("OK\ncrack\n")
    for index, text in enumerate(["0 .5 .5 1.02 1", "0 .5 .5 1 1\n1 .5 .5 .2 .2", "1 .5 .5 .2 .2"]):
        (tmp_path / f"labels/{index}.txt").write_text(text)
    assert load_class_ids(tmp_path) == (["crack"], {"0": [], "1": [0], "2": [0]})


def test_ignore_index_in_a_class_index_mask_is_not_a_defect(tmp_path):
    write_random_images(tmp_path, 4)
    (tmp_path / "classes.txt").write_text("crack\ndent\n")
    for index in range(4):
        mask = np.zeros((64, 64), np.uint8)
        mask[8:40, 8:40], mask[10:38, 10:38] = 255, index % 2 + 1
        write_image(tmp_path / f"labels/{index}.png", mask)
    assert load_class_ids(tmp_path) == (["crack", "dent"], {"0": [0], "1": [1], "2": [0], "3": [1]})
