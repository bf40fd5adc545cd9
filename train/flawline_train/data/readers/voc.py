"""Pascal VOC: one XML file per image. Files are matched by stem, because the <filename> element is often stale."""

from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from flawline_train.data.file_index import (
    MAX_INDEX_BYTES,
    SPLIT_ALIASES,
    FileIndex,
    normalize_name,
    read_bytes,
    read_text,
)
from flawline_train.data.readers.base import (
    Annotation,
    Label,
    LabelSource,
    Location,
    Reader,
    build_per_image_source,
    parse_declared_size,
)
from flawline_train.data.validation.diagnostics import InvalidFileError


def find_labels(file_index: FileIndex, class_names: list[str]) -> LabelSource:
    source = build_per_image_source("Pascal VOC", file_index, file_index.filter_by_suffix(".xml"), _read_annotation)
    if source.annotations:
        source.splits = _read_image_sets(file_index, list(source.annotations))
    return source


def _read_annotation(path: Path) -> Annotation:
    root, line_numbers = _parse_xml(path)
    if root.tag != "annotation":
        raise InvalidFileError(
            f"not a Pascal VOC file: the root element is <{root.tag}>, expected <annotation>",
            path=path,
            hint="export VOC, COCO or YOLO",
        )
    annotation = Annotation(path, parse_declared_size(root.findtext("size/width"), root.findtext("size/height")))
    for element in root.iter("object"):
        location, class_name = Location(path, line_numbers[element]), element.findtext("name", "").strip()
        try:
            left, top, right, bottom = (
                float(element.findtext(f"bndbox/{tag}", "").replace(",", "."))
                for tag in ("xmin", "ymin", "xmax", "ymax")
            )
        except ValueError:
            annotation.diagnostics.append(
                location.create_label_error("<object> requires a <bndbox> with xmin, ymin, xmax and ymax")
            )
        else:
            annotation.labels.append(Label(class_name, (left, top, right, bottom), location))
    return annotation


def _parse_xml(path: Path) -> tuple[Element, dict[Element, int]]:
    """Return the root element and each element's line number, which ElementTree's parser doesn't record."""
    parser, builder, line_numbers = expat.ParserCreate(), TreeBuilder(), {}

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        line_numbers[builder.start(tag.lower(), attributes)] = parser.CurrentLineNumber

    parser.StartElementHandler = start_element
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(read_bytes(path), True)
    except expat.ExpatError as error:
        raise InvalidFileError(
            f"invalid XML ({expat.ErrorString(error.code)})",
            path=path,
            line=error.lineno,
            hint="correct it, and save it as UTF-8",
        ) from error
    except (ValueError, LookupError) as error:
        raise InvalidFileError(str(error), path=path, hint="save it as UTF-8") from error
    return builder.close(), line_numbers


def _read_image_sets(file_index: FileIndex, images: list[Path]) -> dict[Path, list[str]]:
    paths_by_split: dict[str, list[Path]] = {}
    for path in file_index.filter_by_suffix(".txt"):
        if "/imagesets/main/" in path.as_posix().lower() or path.parent.name.lower() == "imagesets":
            paths_by_split.setdefault(SPLIT_ALIASES.get(path.stem.lower(), path.stem.lower()), []).append(path)
    if "train" not in paths_by_split and "trainval" in paths_by_split:
        paths_by_split = {"train": paths_by_split["trainval"], "test": paths_by_split.get("test", [])}
    image_by_name = {normalize_name(name): image for image in images for name in (image.stem, image.name)}
    splits: dict[Path, list[str]] = {}
    for split in ("train", "val", "test"):
        for path in paths_by_split.get(split, []):
            for line in read_text(path, MAX_INDEX_BYTES).splitlines():
                if image := image_by_name.get(normalize_name(line.strip())):
                    splits.setdefault(image, []).append(split)
    return splits


READER = Reader(find_labels, priority=2)
