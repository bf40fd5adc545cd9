"""One reader for each label format, and format detection.

To add a format, add a module to this package that defines `READER = Reader(...)`.
"""

import importlib
import pkgutil
from pathlib import Path

from flawline.errors import DataError
from flawline_train.data.file_index import CONTACT_SHEET_NAME, FileIndex
from flawline_train.data.readers import masks
from flawline_train.data.readers.base import LabelSource, Reader
from flawline_train.data.readers.config import read_dataset_config
from flawline_train.data.validation.diagnostics import Diagnostic, InvalidFileError

_VOC_MASK_DIRECTORIES = ("SegmentationClass", "SegmentationObject")  # their files have the same stems as the images


def _discover_readers() -> list[Reader]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    readers = filter(None, (getattr(module, "READER", None) for module in modules))
    return sorted(readers, key=lambda reader: -reader.priority)


def open_label_source(data: Path) -> tuple[FileIndex, LabelSource]:
    """Return a dataset's file index, and its labels in the format that covers the most images."""
    hint = "specify the directory that contains the images and labels, or its data.yaml"
    if not data.exists():
        raise DataError("no such file or directory", path=data, hint=hint)
    if data.is_file() and data.suffix.lower() not in (".yaml", ".yml"):
        raise DataError("not a directory or a YAML file", path=data, hint=hint)
    config = read_dataset_config(data)
    file_index = config.file_index
    if not file_index.images:
        raise DataError("contains no JPEG, PNG, BMP or TIFF images", path=data, hint=hint)
    # Exclude masks first. Otherwise a mask and its image would both match the label file with their stem.
    mask_source = masks.find_labels(file_index, config.class_names)
    voc_masks = [image for image in file_index.images if image.parent.name.startswith(_VOC_MASK_DIRECTORIES)]
    file_index = file_index.exclude_files([*mask_source.mask_paths, *voc_masks])
    sources = [*(reader.find_labels(file_index, config.class_names) for reader in _discover_readers()), mask_source]
    source, *other_sources = sorted(sources, key=lambda source: -len(source.annotations))
    if not source.annotations:
        for diagnostic in (diagnostic for candidate in sources for diagnostic in candidate.diagnostics):
            raise InvalidFileError(diagnostic.message, path=diagnostic.path, line=diagnostic.line)
        source.format = "good parts only"
    for other_source in other_sources:
        if count := len(other_source.annotations):
            message = f"read as {source.format}; the {other_source.format} labels of {count} image(s) are ignored"
            source.diagnostics.append(Diagnostic("warning", "two-formats", data, message))
    source.splits = config.splits or source.splits
    source.diagnostics += config.diagnostics
    orphan_paths = [diagnostic.path for diagnostic in source.diagnostics if diagnostic.kind == "orphan-label"]
    excluded_paths = {file_index.root / CONTACT_SHEET_NAME, *orphan_paths} - source.annotations.keys()
    return file_index.exclude_files(excluded_paths), source
