"""CSV files that assign a split or a part ID to each image."""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from flawline.common.filesystem import write_file_atomically
from flawline.images import IMAGE_SUFFIXES
from flawline_train.data.dataset import Sample
from flawline_train.data.file_index import (
    MAX_INDEX_BYTES,
    SPLIT_ALIASES,
    FileIndex,
    make_absolute,
    normalize_name,
    read_text,
)
from flawline_train.data.validation.diagnostics import InvalidFileError

_SPLIT_COLUMN_NAMES = ("split", "side", "set", "subset")
_PART_COLUMN_NAMES = ("part", "part_id", "part id", "serial", "tile", "group")
_NULL_VALUES = ("", "-", "?", "na", "n/a", "nan", "none", "null", "unknown", "#n/a", "#ref!", "#value!", "#div/0!")
_FORMULA_PREFIXES = tuple("=+-@\t\r")


def read_splits(path: Path, file_index: FileIndex) -> dict[Path, list[str]]:
    splits: dict[Path, list[str]] = {}
    for line, image, value in _read_column(path, file_index, _SPLIT_COLUMN_NAMES):
        if value.lower() not in SPLIT_ALIASES:
            raise InvalidFileError(f"unknown split {value!r}", path=path, line=line, hint="use train, val or test")
        splits.setdefault(image, []).append(SPLIT_ALIASES[value.lower()])
    return splits


def read_part_ids(path: Path, file_index: FileIndex) -> dict[Path, str]:
    part_ids: dict[Path, str] = {}
    for line, image, value in _read_column(path, file_index, _PART_COLUMN_NAMES):
        part_id = normalize_name(value).removesuffix(".0")
        if part_id not in _NULL_VALUES and part_ids.setdefault(image, part_id) != part_id:
            raise InvalidFileError(
                f"{image.name} has conflicting part IDs {part_ids[image]} and {part_id}",
                path=path,
                line=line,
                hint="remove one row",
            )
    return part_ids


def write_split_csv(path: Path, root: Path, rows: Iterable[tuple[Sample, str]]) -> None:
    """Write (sample, split) `rows` to a file that is valid for both --split and --parts."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["path", "split", "part"])
    for sample, split in rows:
        # Escape the cells that a spreadsheet would evaluate as formulas.
        name, part_id = Path(os.path.relpath(sample.path, root)).as_posix(), sample.part
        name = f"./{name}" if name.startswith(_FORMULA_PREFIXES) else name
        writer.writerow([name, split, f"'{part_id}" if part_id.startswith(_FORMULA_PREFIXES) else part_id])
    write_file_atomically(path, buffer.getvalue().encode("utf-8-sig", "replace"))


def _read_column(path: Path, file_index: FileIndex, column_names: tuple[str, ...]) -> Iterator[tuple[int, Path, str]]:
    """Yield (line number, image, value) for each row. Rows before the first image path are titles and headers."""
    rows = read_csv_rows(path)
    start = next((index for index, (_, cells) in enumerate(rows) if any(map(_is_image_path, cells))), None)
    if start is None:
        raise InvalidFileError(
            "contains no image path",
            path=path,
            hint=f"use rows of path,{column_names[0]}, and include the file extensions",
        )
    image_column = list(map(_is_image_path, rows[start][1])).index(True)
    header = [cell.lower() for cell in rows[start - 1][1]] if start else []
    columns = [header.index(name) for name in column_names if name in header][:1] or [
        index for index, cell in enumerate(rows[start][1]) if cell and index != image_column
    ]
    if len(columns) != 1:
        raise InvalidFileError(
            "cannot identify the value column",
            path=path,
            line=rows[start][0],
            hint=f"add the column header {column_names[0]!r}",
        )
    directory, root = make_absolute(path).parent, file_index.root
    for line, cells in rows[start:]:
        if [cell.lower() for cell in cells] == header or (cells[0].startswith("#") and len(cells) == 1):
            continue
        name, value = (cells[index] if index < len(cells) else "" for index in (image_column, columns[0]))
        if (image := file_index.find_image(name, root) or file_index.find_image(name, directory)) is None:
            raise InvalidFileError(
                f"{name!r} does not match exactly one image in {root}",
                path=path,
                line=line,
                hint="specify its path relative to that directory",
            )
        yield line, image, value


def read_csv_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return (line number, cells) for each non-empty row. The delimiter is detected."""
    text = read_text(path, MAX_INDEX_BYTES)
    lines = text.splitlines()
    delimiter = max("\t;|,", key=lambda character: sum(character in line for line in lines))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InvalidFileError(
            f"invalid CSV ({error})", path=path, line=reader.line_num, hint="save it as CSV again"
        ) from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _is_image_path(cell: str) -> bool:
    return cell.lower().endswith(tuple(IMAGE_SUFFIXES))
