import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from flawline import RawFrame
from flawline.errors import DataError, FrameError
from flawline.images import read_image
from flawline.imaging.frames import convert_to_model_pixels
from flawline_train.data import file_index, readers
from flawline_train.data.loader import load_dataset
from flawline_train.data.validation.scan import scan_dataset
from flawline_train.training.checkpoint_metadata import build_training_manifest
from flawline_train.training.recipe import Recipe
from support.datasets import (
    CLASSES,
    HEIGHT,
    WIDTH,
    WRITERS,
    format_voc_xml,
    generate_texture,
    read_labels,
    write_coco,
    write_labelme,
    write_masks,
    write_test_file,
    write_voc,
    write_yolo,
)

LABELS_BY_STEM = {"a": [("crack", (24, 16, 48, 32))], "b": [("pit ø", (0, 0, 12, 8))], "c": []}
fast_settings = settings(max_examples=15, deadline=None, derandomize=True, database=None)


@st.composite
def generate_labels(draw):
    """Each box is in a separate column, so that the boxes are separate components in a mask."""
    image_labels = []
    for column in sorted(draw(st.sets(st.integers(0, 2)))):
        x, y = 32 * column + draw(st.integers(0, 27)), draw(st.integers(0, HEIGHT - 3))
        box = x, y, draw(st.integers(x + 3, 32 * column + 31)), draw(st.integers(y + 3, HEIGHT))
        image_labels.append((draw(st.sampled_from(CLASSES)), box))
    return sorted(image_labels)


def list_text_files(root):
    return sorted(path for path in root.rglob("*") if path.suffix in (".txt", ".xml", ".json"))


@pytest.mark.parametrize("write_dataset", WRITERS)
@fast_settings
@given(
    labels_by_stem=st.dictionaries(
        st.sampled_from(["1", "10", "a.b", "검사 缺陷", "Ä"]), generate_labels(), min_size=1
    ),
    use_windows_encoding=st.booleans(),
)
def test_labels_round_trip(write_dataset, labels_by_stem, use_windows_encoding):
    with tempfile.TemporaryDirectory(suffix=" 缺陷 ø") as directory:
        write_dataset(root := Path(directory), labels_by_stem)
        for path in list_text_files(root) if use_windows_encoding else []:
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
            path.rename(path.with_suffix(path.suffix.upper()))
        assert read_labels(root) == (labels_by_stem, [])


@pytest.mark.parametrize("write_dataset", [write_yolo, write_coco, write_voc, write_labelme])
@settings(fast_settings, max_examples=40)
@given(data=st.data())
def test_corrupt_labels_produce_a_diagnostic_or_boxes_within_the_image(write_dataset, data):
    with tempfile.TemporaryDirectory() as directory:
        write_dataset(root := Path(directory), LABELS_BY_STEM)
        path = data.draw(st.sampled_from(list_text_files(root)))
        content = path.read_bytes()
        start = data.draw(st.integers(0, len(content)))
        corruption = st.sampled_from([b"", b"-", b"e999", b"nan", b"null", b"[]", b'"', b"\xff", b"\0", b"9999", b" "])
        path.write_bytes(content[:start] + data.draw(corruption) + content[start + data.draw(st.integers(0, 4)) :])
        try:
            labels_by_stem, diagnostics = read_labels(root)
        except DataError as error:
            assert str(root) in str(error)
            return
        assert labels_by_stem.keys() == LABELS_BY_STEM.keys() or diagnostics
        for _, (x1, y1, x2, y2) in (label for image_labels in labels_by_stem.values() for label in image_labels):
            assert 0 <= x1 <= x2 <= WIDTH and 0 <= y1 <= y2 <= HEIGHT


@pytest.mark.parametrize(
    "text",
    [
        "0\t0.375\t0.375\t0.25\t0.25",
        "0 0,375 0,375 0,25 0,25\r",
        "0,0.375,0.375,0.25,0.25",
        "\n# checked\n 0.0  3.75e-1 .375 .25 .25 0.93 \n\n",
        "0 0.375 0.375 0.25 0.25\n0 0.375 0.375 0.25 0.25",
    ],
)
def test_yolo_parser_accepts_separator_and_number_variants(tmp_path, text):
    write_yolo(tmp_path, LABELS_BY_STEM)
    write_test_file(tmp_path / "labels/a.txt", text)
    assert read_labels(tmp_path)[0] == LABELS_BY_STEM


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 36 24 24 16", "coordinate 36 is not normalized"),
        ("0 -0.3 0.5 0.2 0.2", "negative"),
        ("7 0.5 0.5 0.2 0.2", "unknown class 7"),
        ("0 0.5 0.5", "line has 3 fields"),
        ("crack 0.5 0.5 0.2 0.2", "has a non-numeric field"),
        ("0 nan 0.5 0.2 0.2", "finite"),
        ("0 1.5 0.5 0.2 0.2", "outside"),
    ],
)
def test_invalid_yolo_line_raises_with_its_line_number(tmp_path, line, message):
    write_yolo(tmp_path, LABELS_BY_STEM)
    write_test_file(tmp_path / "labels/a.txt", f"0 0.5 0.5 0.1 0.1\n{line}\n")
    with pytest.raises(DataError, match=rf"a\.txt:2: .*{message}"):
        load_dataset(tmp_path)


def test_repairable_labels_are_repaired_and_reported(tmp_path):
    write_voc(tmp_path, LABELS_BY_STEM)
    labels = [
        ("crack", (90, 60, 97, 65)),
        ("crack", (30, 30, 20, 20)),
        ("Crack", (1, 1, 9, 9)),
        ("crack", (20, 20, 30, 30)),
    ]
    write_test_file(tmp_path / "Annotations/a.xml", format_voc_xml(labels))
    labels_by_stem, diagnostics = read_labels(tmp_path)
    assert labels_by_stem["a"] == [("crack", (1, 1, 9, 9)), ("crack", (20, 20, 30, 30)), ("crack", (90, 60, 96, 64))]
    assert {(diagnostic.severity, diagnostic.kind, diagnostic.line) for diagnostic in diagnostics} == {
        ("mended", "clipped", 3),
        ("mended", "swapped-corners", 4),
        ("mended", "spelling", 5),
        ("mended", "duplicate-box", 6),
    }


def test_new_format_requires_only_a_module_that_defines_a_reader(tmp_path, monkeypatch):
    module_source = """
from flawline_train.data.readers.base import Annotation, Reader, build_per_image_source

READER = Reader(lambda index, _: build_per_image_source("custom", index, index.filter_by_suffix(".custom"), Annotation))
"""
    module_path = write_test_file(tmp_path / "modules/custom.py", module_source)
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(module_path.parent)])
    write_test_file(tmp_path / "set/a.png", generate_texture("a"))
    write_test_file(tmp_path / "set/a.custom", "")
    try:
        assert scan_dataset(tmp_path / "set").format == "custom"
        write_test_file(tmp_path / "set/a.txt", "")
        assert scan_dataset(tmp_path / "set").format == "YOLO"  # a tie goes to the higher priority
    finally:
        sys.modules.pop(f"{readers.__name__}.custom", None)


def test_class_names_are_unicode_normalized(tmp_path):
    write_voc(
        tmp_path, {"a": [(name, (x, 1, x + 9, 9)) for x, name in enumerate(["\xe9 a", "e\u0301 a", "\xc9\xa0A"])]}
    )
    assert scan_dataset(tmp_path).classes == ["\xe9 a"]


def test_unlabeled_image_is_good_only_in_a_good_directory(tmp_path):
    write_yolo(tmp_path / "set", LABELS_BY_STEM)
    write_test_file(tmp_path / "set/images/forgotten.png", generate_texture(1))
    write_test_file(tmp_path / "set/images/OK/filed.png", generate_texture(2))
    write_test_file(tmp_path / "set/labels/lost.txt", "0 .5 .5 .1 .1")
    good_image = write_test_file(tmp_path / "more/given.png", generate_texture(3))
    labels_by_stem, diagnostics = read_labels(tmp_path / "set", good_directories=[good_image.parent])
    assert labels_by_stem == LABELS_BY_STEM | {"filed": [], "given": []}
    category_by_stem = {diagnostic.path.stem: diagnostic.kind for diagnostic in diagnostics}
    assert category_by_stem == {"forgotten": "no-label", "lost": "orphan-label", "filed": "good-folder"}
    with pytest.raises(DataError, match="is in a --good directory, but has a defect label"):
        load_dataset(tmp_path / "set", good=[tmp_path / "set/images"])


def test_directory_with_defects_is_not_a_good_directory(tmp_path):
    write_voc(tmp_path / "normal", LABELS_BY_STEM)
    write_test_file(tmp_path / "normal/JPEGImages/forgotten.png", generate_texture(1))
    write_test_file(tmp_path / "normal/good/filed.png", generate_texture(2))
    labels_by_stem, diagnostics = read_labels(tmp_path)
    assert labels_by_stem == LABELS_BY_STEM | {"filed": []}
    assert {entry.path.stem: entry.kind for entry in diagnostics} == {"forgotten": "no-label", "filed": "good-folder"}


def test_mask_reader_keeps_thin_lines_and_ignores_small_components(tmp_path):
    thin_label = ("crack", (10, 20, 70, 21))
    write_masks(tmp_path, {"a": [thin_label, ("crack", (5, 5, 7, 9))]})
    labels_by_stem, diagnostics = read_labels(tmp_path)
    assert (labels_by_stem, [entry.kind for entry in diagnostics]) == ({"a": [thin_label]}, ["speck"])


@pytest.mark.parametrize("write_dataset", [write_yolo, write_coco, write_voc])
def test_masks_do_not_override_text_labels(tmp_path, write_dataset):
    write_dataset(tmp_path, LABELS_BY_STEM)
    write_test_file(tmp_path / "masks/a.png", np.full((HEIGHT, WIDTH), 255, np.uint8))
    labels_by_stem, diagnostics = read_labels(tmp_path)
    assert (labels_by_stem, [entry.kind for entry in diagnostics]) == (LABELS_BY_STEM, ["two-formats"])


def test_no_image_is_silently_skipped_for_its_name_or_format(tmp_path):
    expected = LABELS_BY_STEM | {"bottle_label": LABELS_BY_STEM["a"]}
    write_labelme(root := tmp_path / "Segmentation set", expected)
    write_test_file(root / "a_mask.png", np.zeros((HEIGHT, WIDTH), np.uint8))
    write_test_file(root / "d.WEBP", b"RIFF")
    write_test_file(tmp_path / "more/e.png", generate_texture(1))
    write_test_file(tmp_path / "more/f.jfif", b"")
    labels_by_stem, diagnostics = read_labels(root, good_directories=[tmp_path / "more"])
    assert labels_by_stem == expected | {"e": []}
    assert {entry.path.name for entry in diagnostics if entry.kind == "other-image"} == {"d.WEBP", "f.jfif"}


def test_normalized_coordinates_in_a_pixel_format_raise(tmp_path):
    write_coco(tmp_path, {"a": [("crack", (0.25, 0.25, 0.5, 0.5))]})
    with pytest.raises(DataError, match="annotation 0: coordinates are normalized"):
        load_dataset(tmp_path)


def test_coco_entries_that_resolve_to_one_image_raise(tmp_path):
    write_coco(tmp_path, LABELS_BY_STEM)
    path = tmp_path / "annotations/instances.json"
    write_test_file(path, path.read_text("utf-8").replace('"a.png"', '"monday/c.png"'))
    with pytest.raises(DataError, match=r"monday/c\.png and c\.png both resolve to"):
        load_dataset(tmp_path)


def test_image_in_two_coco_files_produces_a_warning(tmp_path):
    write_coco(tmp_path, {"c": LABELS_BY_STEM["a"]})
    (tmp_path / "annotations/instances.json").rename(tmp_path / "annotations/old.json")
    write_coco(tmp_path, LABELS_BY_STEM)
    assert [(entry.kind, entry.path.name) for entry in read_labels(tmp_path)[1]] == [("two-files", "old.json")]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_boxes_match_the_defect_after_exif_rotation(tmp_path, orientation, suffix):
    pixels, exif = np.zeros((HEIGHT, WIDTH), np.uint8), Image.Exif()
    pixels[8:16, 16:40], exif[0x0112] = 255, orientation
    for stem in ("upright", "stored"):
        Image.fromarray(pixels).save(tmp_path / f"{stem}{suffix}", exif=exif)
    with Image.open(tmp_path / f"upright{suffix}") as file:
        rotated = ImageOps.exif_transpose(file).point(lambda level: 255 * (level > 127))
    write_test_file(tmp_path / "upright.xml", format_voc_xml([("pit", rotated.getbbox())], rotated.size))
    if orientation > 4:  # the declared size shows that the labeling tool ignored EXIF
        write_test_file(tmp_path / "stored.xml", format_voc_xml([("pit", (16, 8, 40, 16))]))
    scan = scan_dataset(tmp_path)
    samples = scan.build_samples(scan.get_usable_records())
    assert len(samples) == 1 + (orientation > 4)
    for sample in samples:
        x1, y1, x2, y2 = sample.boxes[0].astype(int)
        assert sample.read_pixels(8)[y1:y2, x1:x2].min() > 200


def test_declared_size_mismatch_raises(tmp_path):
    write_voc(tmp_path, LABELS_BY_STEM)
    write_test_file(tmp_path / "Annotations/a.xml", format_voc_xml(LABELS_BY_STEM["a"], (192, 128)))
    with pytest.raises(DataError, match="declares an image size of 192x128"):
        load_dataset(tmp_path)


def test_12_bit_files_preserve_a_low_contrast_defect(tmp_path):
    write_yolo(tmp_path, LABELS_BY_STEM)
    pixels = np.full((HEIGHT, WIDTH), 3000, np.uint16)
    pixels[16:32, 24:48] -= 40
    write_test_file(tmp_path / "images/a.png", pixels)
    scan = scan_dataset(tmp_path)
    deep_sample, shallow_sample, _ = scan.build_samples(scan.get_usable_records())
    assert scan.bit_depth == 12
    assert np.array_equal(deep_sample.read_pixels(12), pixels)
    np.testing.assert_allclose(shallow_sample.read_pixels(12) / 4095, generate_texture("b") / 255, atol=1e-3)


def test_declared_bit_depth_overrides_the_inferred_one(tmp_path, capsys):
    write_voc(tmp_path, labels_by_stem := dict.fromkeys("abcde", LABELS_BY_STEM["a"]))
    for stem in labels_by_stem:
        write_test_file(tmp_path / f"JPEGImages/{stem}.png", generate_texture(stem) * np.uint16(4))
    assert load_dataset(tmp_path, bit_depth=12).bit_depth == 12
    assert not capsys.readouterr().err
    assert load_dataset(tmp_path).bit_depth == 10
    assert "--bit-depth" in capsys.readouterr().err
    write_test_file(tmp_path / "JPEGImages/b.png", generate_texture("b") * np.uint16(257))
    with pytest.raises(DataError, match=r"b\.png: pixel values require 16 bits, but --bit-depth is 12"):
        load_dataset(tmp_path, bit_depth=12)


@pytest.mark.parametrize(("planes", "channels"), [("aaa", 1), ("aaab", 1), ("abc", 3), ("abca", 3)])
def test_dataset_is_color_only_if_the_channels_differ(tmp_path, planes, channels):
    write_yolo(tmp_path, LABELS_BY_STEM)
    write_test_file(tmp_path / "images/a.png", np.dstack(list(map(generate_texture, planes))))
    assert scan_dataset(tmp_path).channels == channels


def test_unreadable_image_raises(tmp_path):
    write_yolo(tmp_path, LABELS_BY_STEM)
    path = tmp_path / "images/b.png"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(DataError, match=r"b\.png: .*truncated") as error_info:
        load_dataset(tmp_path)
    assert error_info.value.path == path


def test_exceeded_limits_raise_with_the_limit_in_the_message(tmp_path, monkeypatch):
    write_yolo(tmp_path, LABELS_BY_STEM)
    with (tmp_path / "labels/a.txt").open("wb") as file:
        file.truncate(file_index.MAX_LABEL_BYTES + 1)
    with pytest.raises(DataError, match=r"a\.txt: file size exceeds the limit"):
        load_dataset(tmp_path)
    monkeypatch.setattr(file_index, "MAX_FILES", 5)
    with pytest.raises(DataError, match="limit of 5 files"):
        load_dataset(tmp_path)


def test_unknown_coco_ids_are_errors(tmp_path):
    write_coco(tmp_path, LABELS_BY_STEM)
    path = tmp_path / "annotations/instances.json"
    document = json.loads(path.read_bytes())
    document["annotations"][0]["category_id"], document["annotations"][1]["image_id"] = 77, 88
    messages = [
        diagnostic.message for diagnostic in read_labels(write_test_file(path, json.dumps(document)).parent.parent)[1]
    ]
    assert [message.split(";")[0] for message in sorted(messages)] == [
        "annotation 0: unknown class 77",
        "annotation 1: unknown image ID 88",
    ]


def test_anomaly_detection_layout_is_resplit(tmp_path):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[16:32, 24:48] = 255
    for index in range(5):
        for directory in ("train/good", "test/good", "test/dent", "test/hole"):
            write_test_file(tmp_path / directory / f"{index:03}.png", generate_texture((directory, index)))
        for name in ("dent", "hole"):
            write_test_file(tmp_path / "ground_truth" / name / f"{index:03}_mask.png", mask)
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, len(dataset.train), len(dataset.val)) == (["dent", "hole"], 16, 4)
    for sample in dataset.train + dataset.val:
        assert [dataset.classes[class_id] for class_id in sample.class_ids] == list(
            {sample.path.parent.name} - {"good"}
        )


@pytest.mark.parametrize(
    ("name", "format", "image_count", "box_count", "expected_messages"),
    [
        ("roboflow-yolo", "YOLO", 9, 49, ["unknown class 3"]),
        ("coco-roboflow", "COCO", 6, 25, []),
        ("voc-labelimg", "Pascal VOC", 5, 5, []),
    ],
)
def test_real_labeling_tool_exports_load(real_data, name, format, image_count, box_count, expected_messages):
    scan = scan_dataset(real_data / "exports" / name)
    assert (scan.format, len(scan.records)) == (format, image_count)
    assert sum(len(record.labels) for record in scan.records) == box_count
    assert [
        entry.message.split(";")[0] for entry in scan.get_diagnostics() if entry.severity != "mended"
    ] == expected_messages
    dataset = load_dataset(real_data / "exports" / name)
    assert dataset.train and dataset.val


@pytest.mark.parametrize(
    ("orphan_directory", "image_directory"),
    [("train", "val"), ("test", "val"), ("monday", "tuesday"), ("train/monday", "train/tuesday")],
)
def test_orphan_label_does_not_match_the_same_stem_in_another_directory(tmp_path, orphan_directory, image_directory):
    for directory in {"train", "monday", "train/monday", orphan_directory, image_directory} - {"test"}:
        write_test_file(tmp_path / "images" / directory / "a.png", generate_texture(directory))
        write_test_file(tmp_path / "labels" / directory / "a.txt", "")
    write_test_file(tmp_path / "labels" / orphan_directory / "b.txt", "0 .5 .5 .1 .1")
    write_test_file(tmp_path / "images" / image_directory / "b.png", generate_texture("b"))
    labels_by_stem, diagnostics = read_labels(tmp_path)
    assert labels_by_stem == {"a": []}
    assert {entry.path.name: entry.kind for entry in diagnostics}["b.png"] == "no-label"
    assert [entry.path.name for entry in diagnostics if entry.kind == "orphan-label"] == ["b.txt"]


@pytest.mark.parametrize(
    ("image_directory", "label_directory"), [("val", ""), ("", "val"), ("val", "valid"), ("photos", "drawn")]
)
def test_label_and_image_directory_names_may_differ(tmp_path, image_directory, label_directory):
    write_test_file(tmp_path / "images" / image_directory / "a.png", generate_texture("a"))
    write_test_file(tmp_path / "labels" / label_directory / "a.txt", "0 0.375 0.375 0.25 0.25")
    assert read_labels(tmp_path) == ({"a": [("0", (24, 16, 48, 32))]}, [])


def test_missing_listed_image_does_not_match_the_same_name_in_another_split(tmp_path):
    for name in ("train/a", "val/b"):
        write_test_file(tmp_path / f"images/{name}.png", generate_texture(name))
        write_test_file(tmp_path / f"labels/{name}.txt", "0 .5 .5 .1 .1")
    write_test_file(tmp_path / "train.txt", "/old/images/train/a.png\n/old/images/train/b.png")
    write_test_file(tmp_path / "data.yaml", "train: train.txt\nval: images/val")
    scan = scan_dataset(tmp_path)
    assert [record.split for record in scan.records] == ["train", "val"]
    assert [(entry.kind, entry.line) for entry in scan.get_diagnostics()] == [("missing-image", 2)]


VOC_PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 128, *[0] * 753, 224, 224, 192]


def apply_palette(path, palette, indices=None):
    with Image.open(path) as file:
        image = Image.fromarray(np.array(file) if indices is None else indices)
    image.putpalette(palette)
    image.save(path)


def test_palette_indices_are_class_ids(tmp_path):
    expected = LABELS_BY_STEM | {"d": [("crack", (2, 2, 9, 9)), ("pit ø", (9, 2, 19, 9))]}
    write_masks(tmp_path, expected)
    outlined_mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    outlined_mask[14:34, 22:50], outlined_mask[16:32, 24:48] = 255, 1
    for path in (tmp_path / "masks").iterdir():
        apply_palette(path, VOC_PALETTE, outlined_mask if path.stem == "a" else None)
    assert read_labels(tmp_path) == (expected, [])
    (tmp_path / "classes.txt").unlink()
    assert scan_dataset(tmp_path).classes == ["defect", "defect 2"]


def test_per_file_palette_indices_are_not_class_ids(tmp_path):
    write_masks(tmp_path, dict.fromkeys("ab", LABELS_BY_STEM["a"]))
    apply_palette(tmp_path / "masks/a.png", [0, 0, 0, 255, 0, 0])
    apply_palette(tmp_path / "masks/b.png", [0, 0, 0, 0, 255, 0])
    assert scan_dataset(tmp_path).classes == ["#00ff00", "#ff0000"]


def test_black_and_white_palette_is_read_as_gray_levels(tmp_path):
    write_masks(tmp_path, {"a": LABELS_BY_STEM["a"]})
    inverted_mask = np.ones((HEIGHT, WIDTH), np.uint8)
    inverted_mask[16:32, 24:48] = 0
    apply_palette(tmp_path / "masks/a.png", [255, 255, 255, 0, 0, 0], inverted_mask)
    assert read_labels(tmp_path) == ({"a": LABELS_BY_STEM["a"]}, [])


def test_web_palette_is_read_as_gray_levels(tmp_path):
    write_masks(tmp_path, {"a": LABELS_BY_STEM["a"]})
    binary_mask = (read_image(tmp_path / "masks/a.png") > 0) * np.uint8(255)
    Image.fromarray(binary_mask).convert("RGB").convert("P").save(tmp_path / "masks/a.png")
    assert read_labels(tmp_path) == ({"a": LABELS_BY_STEM["a"]}, [])


def test_ignore_index_in_a_grayscale_mask_with_a_label_map_is_not_a_defect(tmp_path):
    write_masks(tmp_path, {"a": LABELS_BY_STEM["a"]})
    (tmp_path / "classes.txt").unlink()
    write_test_file(tmp_path / "labelmap.txt", "background:0,0,0::\ncrack:250,50,83::\npit ø:9,9,9::")
    class_indices = read_image(tmp_path / "masks/a.png")
    class_indices[:8, :12] = 255
    write_test_file(tmp_path / "masks/a.png", class_indices)
    assert read_labels(tmp_path) == ({"a": LABELS_BY_STEM["a"]}, [])


def test_label_map_assigns_classes_to_mask_colors(tmp_path):
    write_masks(tmp_path, LABELS_BY_STEM)
    (tmp_path / "classes.txt").unlink()
    write_test_file(
        tmp_path / "labelmap.txt",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\npit ø:9,9,9::\ncrack:250,50,83::",
    )
    for path in (tmp_path / "masks").iterdir():
        write_test_file(path, np.uint8([[0, 0, 0], [83, 50, 250], [9, 9, 9]])[read_image(path)])
    assert read_labels(tmp_path) == (LABELS_BY_STEM, [])


def test_inferred_bit_depth_raises_on_frames_of_another_depth(tmp_path):
    write_voc(tmp_path, labels_by_stem := dict.fromkeys("abcde", LABELS_BY_STEM["a"]))
    for stem in labels_by_stem:
        write_test_file(tmp_path / f"JPEGImages/{stem}.png", pixels := generate_texture(stem) * np.uint16(4))
    declared_manifest, inferred_manifest = (
        build_training_manifest(load_dataset(tmp_path, bit_depth=bit_depth), Recipe(size=96))
        for bit_depth in (12, None)
    )
    for manifest, pixel_format in [(declared_manifest, "Mono12"), (inferred_manifest, "Mono10")]:
        assert np.array_equal(convert_to_model_pixels(RawFrame(pixels, WIDTH, HEIGHT, pixel_format), manifest), pixels)
    with pytest.raises(
        FrameError, match=r"Mono12 frame, because the model's bit depth of 10 was inferred.*--bit-depth"
    ):
        convert_to_model_pixels(RawFrame(pixels, WIDTH, HEIGHT, "Mono12"), inferred_manifest)


def test_mask_with_too_many_colors_raises(tmp_path):
    write_masks(tmp_path, LABELS_BY_STEM)
    write_test_file(tmp_path / "masks/a.png", np.dstack(list(map(generate_texture, "abc"))) // 2)
    with pytest.raises(DataError, match=r"a\.png: mask has \d+ colors"):
        load_dataset(tmp_path)
