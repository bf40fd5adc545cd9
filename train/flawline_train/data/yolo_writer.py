"""Writing labeled images as a YOLO dataset."""

from pathlib import Path

import numpy as np
import yaml

from flawline.errors import DataError
from flawline.images import write_image
from flawline_train.data.labeled_image import LabeledImage


def create_yolo_directory(directory: Path, classes: list[str]) -> None:
    """Create `directory` and its data.yaml. Raise DataError if it exists and is not empty."""
    if directory.exists() and any(directory.iterdir()):
        raise DataError("directory is not empty", path=directory, hint="specify a new directory")
    directory.mkdir(parents=True, exist_ok=True)
    config = {"train": "images/train", "val": "images/val", "names": classes}
    (directory / "data.yaml").write_text(yaml.safe_dump(config, allow_unicode=True), encoding="utf-8")


def write_yolo_image(directory: Path, split: str, stem: str, image: LabeledImage) -> Path:
    """Write the image file and the label file, and return the image's path."""
    image_path, label_path = directory / "images" / split / f"{stem}.png", directory / "labels" / split / f"{stem}.txt"
    for path in (image_path, label_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_image(image_path, image.pixels)
    corners = image.boxes / (image.pixels.shape[1::-1] * 2)
    rows = np.column_stack([image.class_ids, (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    np.savetxt(label_path, rows, "%d %.6f %.6f %.6f %.6f")
    return image_path
