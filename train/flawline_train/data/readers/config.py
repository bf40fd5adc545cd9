"""Dataset-level configuration: a data.yaml, or a plain list of class names."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from flawline_train.data.file_index import (
    MAX_INDEX_BYTES,
    SPLIT_ALIASES,
    FileIndex,
    list_files,
    make_absolute,
    read_bytes,
    read_text,
)
from flawline_train.data.readers.base import Location
from flawline_train.data.validation.diagnostics import Diagnostic, InvalidFileError

_CLASS_LIST_FILE_NAMES = (
    "classes.txt",
    "class_names.txt",
    "obj.names",
    "classes.names",
    "_darknet.labels",
    "labelmap.txt",
    "labels.txt",
)


@dataclass
class DatasetConfig:
    file_index: FileIndex
    class_names: list[str]
    splits: dict[Path, list[str]] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)


def read_dataset_config(data: Path) -> DatasetConfig:
    """Read the configuration of `data`: a data.yaml, or a directory that may contain one."""
    yaml_path = _find_yaml(data) if data.is_dir() else data
    if yaml_path is None:
        file_index = FileIndex(data, list_files([data]))
        return DatasetConfig(file_index, _read_class_list(file_index))
    document = _load_yaml(yaml_path)
    if "kpt_shape" in document:
        raise InvalidFileError("keypoint labels are not supported", path=yaml_path, hint="export boxes or polygons")
    split_paths, diagnostics = _resolve_split_paths(yaml_path, document)
    image_lists = {path: _read_image_list(path) for _, path in split_paths if path.is_file()}
    directories = [path for _, path in split_paths if path.is_dir()]
    directories += sorted({image.parent for lines in image_lists.values() for image in _find_existing_images(lines)})
    directories += [directory for directory in map(_get_label_directory, directories) if directory.is_dir()]
    root_directories = [yaml_path.parent] if data.is_dir() or image_lists or not directories else []
    file_index = FileIndex(yaml_path.parent, list_files([*root_directories, *directories]))
    class_names = _parse_class_names(yaml_path, document) or _read_class_list(file_index)
    config = DatasetConfig(file_index, class_names, diagnostics=diagnostics)
    for split, path in split_paths:
        if path in image_lists:
            _add_listed_images(config, split, image_lists[path])
        else:
            for image in file_index.images:
                if image.parts[: len(path.parts)] == path.parts:
                    config.splits.setdefault(image, []).append(split)
    return config


def _add_listed_images(config: DatasetConfig, split: str, lines: dict[Location, str]) -> None:
    for location, raw_path in lines.items():
        if image := config.file_index.find_image(raw_path, location.path.parent):
            config.splits.setdefault(image, []).append(split)
        else:
            config.diagnostics.append(
                location.create_diagnostic("warning", "missing-image", f"{raw_path} not found; add the image")
            )


def _read_image_list(path: Path) -> dict[Location, str]:
    lines = enumerate(read_text(path, MAX_INDEX_BYTES).splitlines(), 1)
    return {Location(path, line_number): line.strip() for line_number, line in lines if line.strip()}


def _find_existing_images(lines: dict[Location, str]) -> list[Path]:
    paths = (make_absolute(location.path.parent / raw_path.replace("\\", "/")) for location, raw_path in lines.items())
    return [path for path in paths if path.is_file()]


def _find_yaml(directory: Path) -> Path | None:
    for pattern in ("*", "*/*"):  # an archive often extracts into a subdirectory
        paths = [path for path in sorted(directory.glob(pattern)) if path.suffix.lower() in (".yaml", ".yml")]
        paths = [path for path in paths if path.stem.lower() == "data"] or [
            path for path in paths if re.search(rb"(?m)^\W*names\W*:", read_bytes(path))
        ]
        if len(paths) > 1:
            raise InvalidFileError(f"contains both {paths[0]} and {paths[1]}", path=directory, hint="specify one")
        if paths:
            return paths[0]
    return None


def _load_yaml(path: Path) -> dict[str, Any]:
    try:
        # BaseLoader keeps class names such as `no` and `007` as strings.
        document = yaml.load(read_bytes(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else None
        raise InvalidFileError(
            f"invalid UTF-8 YAML ({getattr(error, 'problem', error)})", path=path, line=line, hint="correct the file"
        ) from error
    if not isinstance(document, dict):
        raise InvalidFileError(
            "not a YAML mapping",
            path=path,
            hint="specify a data.yaml with the keys train, val and names, or the dataset directory",
        )
    return {key.lower(): value for key, value in document.items() if value not in ("", "null", "~")}


def _parse_class_names(path: Path, document: dict[str, Any]) -> list[str]:
    names = document.get("names", [])
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise InvalidFileError("names must be a list of class names, or map consecutive IDs from 0 to them", path=path)
    if names and document.get("nc", str(len(names))) != str(len(names)):
        raise InvalidFileError(
            f"nc is {document['nc']}, but names has {len(names)} entries", path=path, hint="correct nc or names"
        )
    return [name.strip() for name in names]


def _read_class_list(file_index: FileIndex) -> list[str]:
    for file_name in _CLASS_LIST_FILE_NAMES:
        names_by_path = {
            path: [line.strip() for line in read_text(path).splitlines() if line.strip()]
            for path in file_index.files
            if path.name.lower() == file_name
        }
        if names_by_path:
            reference_path = max(names_by_path, key=lambda path: len(names_by_path[path]))
            for path, names in names_by_path.items():
                if names != names_by_path[reference_path][: len(names)]:
                    raise InvalidFileError(
                        f"class IDs differ from those in {reference_path}",
                        path=path,
                        hint="renumber the labels in one directory",
                    )
            return names_by_path[reference_path]
    return []


def _resolve_split_paths(yaml_path: Path, document: dict[str, Any]) -> tuple[list[tuple[str, Path]], list[Diagnostic]]:
    """Return (split, path) for each image directory or image list file, and a warning for each missing path."""
    split_paths, diagnostics = [], []
    for key in filter(document.__contains__, SPLIT_ALIASES):
        for raw_path in document[key] if isinstance(document[key], list) else [document[key]]:
            if not isinstance(raw_path, str):
                raise InvalidFileError(f"{key} must be a path or a list of paths", path=yaml_path)
            if path := _resolve_path(yaml_path.parent, f"{document.get('path', '.')}", raw_path):
                split_paths.append((SPLIT_ALIASES[key], path))
            else:
                diagnostics.append(
                    Diagnostic("warning", "missing-side", yaml_path, f"{key}: {raw_path} not found; correct the path")
                )
    return split_paths, diagnostics


def _resolve_path(directory: Path, base_path: str, raw_path: str) -> Path | None:
    """Paths in a data.yaml are often stale, so also try each suffix of the path relative to `directory`."""
    full_path = Path(base_path.replace("\\", "/"), raw_path.replace("\\", "/"))
    # Roboflow writes ../train/images for ./train/images. Try that first: the literal path may be another dataset.
    candidates = [Path(*full_path.parts[1:])] if full_path.parts[:1] == ("..",) else []
    candidates += [full_path, *(Path(*full_path.parts[start:]) for start in range(1, len(full_path.parts)))]
    return next((path for candidate in candidates if (path := make_absolute(directory / candidate)).exists()), None)


def _get_label_directory(image_directory: Path) -> Path:
    return Path(re.sub(r"(.*[/\\])images(?=$|[/\\])", r"\1labels", str(image_directory)))
