"""Listing a dataset's files, reading them within size limits, and matching label files to images."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from flawline.errors import DataError, FrameError
from flawline.images import is_image_name, read_image, walk_directories
from flawline_train.data.validation.diagnostics import InvalidFileError

MAX_FILES = 1_000_000
MAX_LABEL_BYTES = 8 << 20  # for the label file of one image
MAX_INDEX_BYTES = 512 << 20  # for a file that covers the entire dataset, or embeds an image

CONTACT_SHEET_NAME = "sheet.png"  # in the dataset's root directory

SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# These directory names identify a file type, so they are ignored when label files are matched to images.
_FILE_TYPE_DIRECTORY_PATTERN = re.compile(
    r"(jpeg|png)?(images?|imgs?)|labels?|ann(otations?|s)?|xmls?|jsons?|txts?|masks?|gt|ground_?truth|segmentationclass"
)
_GOOD_NAME_PATTERN = re.compile(r"(mt_|defect[_ -])?free|good|ok|normal|no[_ -]?defects?")


def normalize_name(text: str) -> str:
    """Return a comparison key that ignores case, and the Unicode encoding of accents and spaces."""
    return unicodedata.normalize("NFKC", text).casefold()


def make_absolute(path: Path) -> Path:
    """Return an absolute path without `..` components. Symlinks are not resolved."""
    return Path(os.path.normpath(path.absolute()))


def parse_split_name(name: str) -> str | None:
    """Return the split in a name such as `valid` or `instances_train2017`, or None unless there is exactly one."""
    splits = {SPLIT_ALIASES[word] for word in re.findall(r"[^\W\d_]+", normalize_name(name)) if word in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else None


def _infer_split(directory_names: Sequence[str]) -> str | None:
    splits = (SPLIT_ALIASES.get(re.sub(r"[\d_ -]|images?|set", "", name.lower())) for name in directory_names[::-1])
    return next(filter(None, splits), None)


def is_good_name(name: str) -> bool:
    """Return True if a class or directory name, such as `ok`, denotes good parts."""
    return _GOOD_NAME_PATTERN.fullmatch(name.lower()) is not None


def is_file_type_directory(name: str) -> bool:
    return _FILE_TYPE_DIRECTORY_PATTERN.fullmatch(name.lower()) is not None


def read_bytes(path: Path, max_bytes: int = MAX_LABEL_BYTES) -> bytes:
    try:
        if path.stat().st_size > max_bytes:
            raise InvalidFileError(
                f"file size exceeds the limit of {max_bytes >> 20} MiB", path=path, hint="divide it into smaller files"
            )
        return path.read_bytes()
    except OSError as error:
        raise InvalidFileError(error.strerror or str(error), path=path) from error


def read_text(path: Path, max_bytes: int = MAX_LABEL_BYTES) -> str:
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidFileError("not UTF-8 text", path=path, hint="save it as UTF-8") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path, MAX_INDEX_BYTES))
    except json.JSONDecodeError as error:
        raise InvalidFileError(
            f"invalid JSON ({error.msg})", path=path, line=error.lineno, hint="export it again"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InvalidFileError("not UTF-8 JSON", path=path, hint="save it as UTF-8, or export it again") from error


def read_dataset_image(path: Path) -> np.ndarray:
    """Call `read_image`, and raise its errors as `InvalidFileError`."""
    try:
        return read_image(path)
    except FrameError as error:
        raise InvalidFileError(error.reason, path=path, hint=error.hint) from error


def list_files(directories: Iterable[Path]) -> list[Path]:
    """List all non-hidden files in `directories` recursively. Follow symlinks, and visit each directory once."""
    files: list[Path] = []
    for root, directory, names in walk_directories(directories, DataError, (".", "__MACOSX")):
        files += [directory / name for name in sorted(names) if not name.startswith(".")]
        if len(files) > MAX_FILES:
            raise DataError(f"exceeds the limit of {MAX_FILES:,} files", path=root, hint="specify a smaller directory")
    return files


class FileIndex:
    """The files of a dataset. All paths are absolute."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.root = root
        self.files = files
        self.images = list(filter(is_image_name, files))
        self._directory_name_cache: dict[Path, tuple[str, ...]] = {}

    def filter_by_suffix(self, suffix: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() == suffix]

    def exclude_files(self, paths: Iterable[Path]) -> Self:
        """Return a new index without `paths`."""
        excluded_paths = set(paths)
        return type(self)(self.root, [path for path in self.files if path not in excluded_paths])

    def get_directory_names(self, path: Path) -> tuple[str, ...]:
        """Return the directory names from the root to `path`, except those that only identify a file type."""
        if (parent := path.parent) not in self._directory_name_cache:
            names = Path(os.path.relpath(parent, self.root)).parts
            self._directory_name_cache[parent] = tuple(name for name in names if not is_file_type_directory(name))
        return self._directory_name_cache[parent]

    def find_good_directory(self, path: Path) -> Path | None:
        """Return the nearest ancestor of `path`, within the dataset, whose name denotes good parts."""
        names = {name for name in self.get_directory_names(path) if is_good_name(name)}
        return next(directory for directory in path.parents if directory.name in names) if names else None

    def infer_split(self, path: Path) -> str | None:
        """Return the split that the directory names of `path` imply."""
        return _infer_split(self.get_directory_names(path)) or SPLIT_ALIASES.get(self.root.name.lower())

    def match_label_files(self, label_stems: dict[Path, str]) -> dict[Path, Path]:
        """Map each image to its label file: of the files with its stem, the one in the most similar directory."""
        label_by_image: dict[Path, Path] = {}
        unmatched_keys = {label: self._build_match_keys(label, stem) for label, stem in label_stems.items()}
        for level, images_by_key in enumerate(self._images_by_match_key):
            labels_by_key = defaultdict(list)
            for label, keys in unmatched_keys.items():
                labels_by_key[keys[level]].append(label)
            for key, labels in labels_by_key.items():
                images = [image for image in images_by_key.get(key, ()) if image not in label_by_image]
                is_unique = len(images) == len(labels) == 1
                if is_unique and not self._has_directory_conflict(images[0], self.get_directory_names(labels[0])):
                    label_by_image[images[0]] = labels[0]
                    del unmatched_keys[labels[0]]
        return label_by_image

    def find_image(self, raw_path: str, directory: Path, split: str | None = None) -> Path | None:
        """Return the image that a file in `directory` refers to as `raw_path`, which may be from another machine."""
        raw_path = raw_path.strip().replace("\\", "/")
        for base_directory in (directory, self.root):
            if image := self._image_by_path.get(os.path.normpath(base_directory / raw_path)):
                return image
        components = tuple(normalize_name(raw_path).split("/"))
        parent_names = [name for name in components[:-1] if not is_file_type_directory(name)][-1:]
        for start in range(max(0, len(components) - 4), len(components)):
            images = self._images_by_path_suffix.get(components[start:], [])
            if split:
                images = [image for image in images if self.infer_split(image) in (split, None)]
            if len(images) > 1:
                images = [image for image in images if image.is_relative_to(directory)]
            if len(images) == 1:
                return None if self._has_directory_conflict(images[0], parent_names) else images[0]
        return None

    def _has_directory_conflict(self, image: Path, directory_names: Sequence[str]) -> bool:
        """Return True if `directory_names` denote another split, batch or class, so only the file name matches."""
        actual_names = set(map(normalize_name, self.get_directory_names(image)))
        expected_names = set(map(normalize_name, directory_names))
        if not (actual_names - expected_names and expected_names - actual_names):
            return False
        splits = {_infer_split(directory_names), self.infer_split(image)} - {None}
        return len(splits) > 1 or not self._image_directory_names.isdisjoint(expected_names - actual_names)

    @cached_property
    def _image_directory_names(self) -> set[str]:
        return {normalize_name(name) for names in set(map(self.get_directory_names, self.images)) for name in names}

    def _build_match_keys(self, path: Path, stem: str) -> list[tuple[object, ...]]:
        """Return lookup keys, from the most specific to the least."""
        names, stem_key = tuple(map(normalize_name, self.get_directory_names(path))), normalize_name(stem)
        return [(path.parent, stem), (names, stem_key), (names[-1:], stem_key), (stem_key,)]

    @cached_property
    def _images_by_match_key(self) -> list[dict[tuple[object, ...], list[Path]]]:
        index_by_level: dict[int, dict[tuple[object, ...], list[Path]]] = defaultdict(dict)
        for image in self.images:
            for level, key in enumerate(self._build_match_keys(image, image.stem)):
                index_by_level[level].setdefault(key, []).append(image)
        return list(index_by_level.values())

    @cached_property
    def _image_by_path(self) -> dict[str, Path]:
        return {str(image): image for image in self.images}

    @cached_property
    def _images_by_path_suffix(self) -> dict[tuple[str, ...], list[Path]]:
        images_by_suffix = defaultdict(list)
        for image in self.images:
            components = tuple(normalize_name(image.as_posix()).split("/"))
            for length in range(1, min(4, len(components)) + 1):
                images_by_suffix[components[-length:]].append(image)
        return images_by_suffix
