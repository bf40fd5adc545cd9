"""COCO: one JSON file for the entire dataset, or one per split."""

from functools import partial
from pathlib import Path
from typing import Any

from flawline_train.data.file_index import FileIndex, parse_split_name, read_json
from flawline_train.data.readers.base import (
    Annotation,
    Box,
    Label,
    LabelSource,
    Location,
    Reader,
    compute_bounding_box,
    parse_declared_size,
)
from flawline_train.data.validation.diagnostics import Diagnostic, InvalidFileError


def find_labels(file_index: FileIndex, class_names: list[str]) -> LabelSource:
    source = LabelSource("COCO", {})
    annotations: dict[Path, Annotation] = {}
    image_stems = {image.stem for image in file_index.images}
    for path in file_index.filter_by_suffix(".json"):
        if path.stem in image_stems or path.name.startswith(("captions_", "person_keypoints_")):
            continue
        try:
            document = read_json(path)
            # A file with "images" but no "annotations" lists unlabeled images, not good parts.
            if isinstance(document, dict) and {"images", "annotations"} <= document.keys():
                _add_document(source, annotations, file_index, path, document)
        except InvalidFileError as error:
            source.diagnostics.append(error.diagnostic)
        except (KeyError, TypeError, AttributeError) as error:
            message = f"invalid COCO file: malformed image or category ({error}); export it again"
            source.diagnostics.append(Diagnostic("error", "unreadable", path, message))
    source.annotations = {image: partial(annotations.__getitem__, image) for image in annotations}
    if not all(source.splits.values()):
        source.splits = {}
    return source


def _add_document(
    source: LabelSource,
    annotations: dict[Path, Annotation],
    file_index: FileIndex,
    path: Path,
    document: dict[str, Any],
) -> None:
    """Add the contents of the COCO file at `path` to `source` and `annotations`."""
    split, categories = parse_split_name(path.stem) or file_index.infer_split(path), document["categories"]
    class_name_by_id = {_normalize_id(category["id"]): str(category["name"]).strip() for category in categories}
    annotation_by_id: dict[str, Annotation] = {}
    file_name_by_image: dict[Path, str] = {}
    for entry in document["images"]:
        image_id, file_name = _normalize_id(entry["id"]), entry["file_name"]
        location = Location(path, item=f"image {entry['id']}, {file_name}")
        if image_id in annotation_by_id:
            raise InvalidFileError(f"duplicate image ID {entry['id']}", path=path, hint="make the image IDs unique")
        annotation = Annotation(path, parse_declared_size(entry.get("width"), entry.get("height")))
        if image := file_index.find_image(file_name, path.parent, split):
            if (previous_name := file_name_by_image.setdefault(image, file_name)) != file_name:
                raise InvalidFileError(
                    f"{previous_name} and {file_name} both resolve to {image}", path=path, hint="add the missing image"
                )
            annotation = annotations.setdefault(image, annotation)
            if annotation.path != path:
                message = f"also listed in {annotation.path.name}, so the boxes are merged; remove it from one file"
                source.diagnostics.append(location.create_diagnostic("warning", "two-files", message))
            source.splits.setdefault(image, []).extend([split] if split else [])
        else:
            source.diagnostics.append(location.create_orphan_warning())
        annotation_by_id[image_id] = annotation
    for number, entry in enumerate(document["annotations"], 1):
        location = Location(path, item=f"annotation {entry['id']}" if "id" in entry else f"annotation number {number}")
        if (image_annotation := annotation_by_id.get(_normalize_id(entry.get("image_id")))) is None:
            message = f"unknown image ID {entry.get('image_id')}; correct or remove the annotation"
            source.diagnostics.append(location.create_label_error(message))
        elif (class_name := class_name_by_id.get(_normalize_id(entry.get("category_id")))) is None:
            image_annotation.diagnostics.append(
                location.create_label_error(f"unknown class {entry.get('category_id')}; add it to the categories")
            )
        else:
            try:
                image_annotation.labels.append(Label(class_name, _parse_box(entry), location))
            except (KeyError, TypeError, ValueError):
                message = "bbox must be x, y, width and height, with a non-negative width and height"
                image_annotation.diagnostics.append(location.create_label_error(message))
    # Skip the unused category that Roboflow adds as the supercategory of the others.
    used_ids = {_normalize_id(entry.get("category_id")) for entry in document["annotations"]}
    parent_names = {entry.get("supercategory") for entry in categories if entry.get("supercategory") != entry["name"]}
    for category_id, class_name in sorted(class_name_by_id.items(), key=lambda item: (len(item[0]), item[0])):
        if (category_id in used_ids or class_name not in parent_names) and class_name not in source.classes:
            source.classes.append(class_name)


def _normalize_id(identifier: object) -> str:
    """Map 7, 7.0 and "7" to one key, because conversion scripts mix these types."""
    return str(identifier).removesuffix(".0")


def _parse_box(entry: dict[str, Any]) -> Box:
    if not entry.get("bbox"):
        return compute_bounding_box([value for polygon in entry["segmentation"] for value in polygon])
    x, y, width, height = map(float, entry["bbox"])
    if min(width, height) < 0:
        raise ValueError
    return x, y, x + width, y + height


READER = Reader(find_labels, priority=3)
