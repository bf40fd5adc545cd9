"""Writers of small datasets in each label format. `labels_by_stem` maps an image's stem to its (class, box) pairs."""

import json
import zlib

import cv2
import numpy as np

from flawline.images import write_image
from flawline_train.data.validation.scan import scan_dataset

CLASSES = ["crack", "pit ø"]
WIDTH, HEIGHT = 96, 64


def generate_texture(name, size=(WIDTH, HEIGHT)):
    """Return a random 8-bit texture, seeded by `name`."""
    noise = np.random.default_rng(zlib.crc32(str(name).encode())).normal(110, 60, size[::-1])
    return cv2.GaussianBlur(noise, (0, 0), 1).clip(0, 255).astype(np.uint8)


def write_test_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        write_image(path, content)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def _write_images(directory, labels_by_stem):
    for stem in labels_by_stem:
        write_test_file(directory / f"{stem}.png", generate_texture(stem))


def _write_yolo_files(root, labels_by_stem, encode_box):
    _write_images(root / "images", labels_by_stem)
    write_test_file(root / "classes.txt", "\n".join(CLASSES))
    for stem, labels in labels_by_stem.items():
        rows = ([CLASSES.index(name), *encode_box(*np.divide(box, (WIDTH, HEIGHT) * 2))] for name, box in labels)
        write_test_file(root / "labels" / f"{stem}.txt", "".join(" ".join(map(str, row)) + "\n" for row in rows))


def write_yolo(root, labels_by_stem):
    _write_yolo_files(root, labels_by_stem, lambda x1, y1, x2, y2: [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1])


def write_yolo_polygons(root, labels_by_stem):
    _write_yolo_files(root, labels_by_stem, lambda x1, y1, x2, y2: [x1, y1, x2, (y1 + y2) / 2, x1, y2])


def write_coco(root, labels_by_stem):
    _write_images(root / "images", labels_by_stem)
    labels = [(image_id, *label) for image_id, stem in enumerate(labels_by_stem) for label in labels_by_stem[stem]]
    document = {
        "images": [
            {"id": image_id, "file_name": f"{stem}.png", "width": WIDTH, "height": HEIGHT}
            for image_id, stem in enumerate(labels_by_stem)
        ],
        "categories": [{"id": 9 + 3 * index, "name": name} for index, name in enumerate(CLASSES)],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": 9 + 3 * CLASSES.index(name),
                "bbox": [x, y, x2 - x, y2 - y],
            }
            for annotation_id, (image_id, name, (x, y, x2, y2)) in enumerate(labels)
        ],
    }
    write_test_file(root / "annotations" / "instances.json", json.dumps(document, indent=1, ensure_ascii=False))


def format_voc_xml(labels, size=(WIDTH, HEIGHT)):
    box_template = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{name}</name><bndbox>{box_template.format(*box)}</bndbox></object>\n" for name, box in labels
    )
    return "<annotation>\n<size><width>{}</width><height>{}</height></size>\n{}</annotation>\n".format(*size, objects)


def write_voc(root, labels_by_stem):
    _write_images(root / "JPEGImages", labels_by_stem)
    for stem, labels in labels_by_stem.items():
        write_test_file(root / "Annotations" / f"{stem}.xml", format_voc_xml(labels))


def write_labelme(root, labels_by_stem):
    _write_images(root, labels_by_stem)
    for stem, labels in labels_by_stem.items():
        shapes = [{"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for name, box in labels]
        document = {"shapes": shapes, "imageWidth": WIDTH, "imageHeight": HEIGHT}
        write_test_file(root / f"{stem}.json", json.dumps(document, indent=1, ensure_ascii=False))


def write_masks(root, labels_by_stem):
    _write_images(root / "images", labels_by_stem)
    write_test_file(root / "classes.txt", "\n".join(["background", *CLASSES]))
    for stem, labels in labels_by_stem.items():
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        for name, (x1, y1, x2, y2) in labels:
            mask[y1:y2, x1:x2] = 1 + CLASSES.index(name)
        write_test_file(root / "masks" / f"{stem}.png", mask)


WRITERS = [write_yolo, write_yolo_polygons, write_coco, write_voc, write_labelme, write_masks]


def read_labels(root, **options):
    """Scan the dataset at `root`, and return its `labels_by_stem` and its diagnostics."""
    scan = scan_dataset(root, **options)
    labels_by_stem = {
        sample.path.stem: sorted(
            (scan.classes[class_id], tuple(round(coordinate, 2) for coordinate in box))
            for class_id, box in zip(sample.class_ids, sample.boxes.tolist(), strict=True)
        )
        for sample in scan.build_samples(scan.get_usable_records())
    }
    return labels_by_stem, scan.get_diagnostics()
