"""The mapping from a mask's pixel values and colors to classes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from flawline.errors import FrameError
from flawline.images import read_header

IGNORE_INDEX = 255  # in a mask of class indices, marks unlabeled pixels such as VOC's object outlines

_LABEL_MAP_LINE_PATTERN = re.compile(r"(.+?):(\d+), *(\d+), *(\d+)(:.*)?")  # CVAT's name:r,g,b:parts:actions


def _pack_rgb(red: int, green: int, blue: int) -> int:
    return red << 16 | green << 8 | blue


class LabelMap:
    def __init__(self, mask_paths: Sequence[Path], lines: list[str]) -> None:
        """`lines` are the lines of the dataset's class list."""
        self._mask_paths = mask_paths
        matches = [match for line in lines if (match := _LABEL_MAP_LINE_PATTERN.fullmatch(line))]
        colors = {match[1]: _pack_rgb(*map(int, match.group(2, 3, 4))) for match in matches}
        self.class_names = [name for name in colors or lines if name.strip("_").lower() not in ("background", "ignore")]
        self._declared_indices = {
            color: self.class_names.index(name) + 1 if name in self.class_names else 0 for name, color in colors.items()
        }

    def get_class_name(self, value: int | str) -> str:
        if isinstance(value, int) and value <= len(self.class_names):
            return self.class_names[value - 1]
        return value if isinstance(value, str) else "defect" if value == 1 else f"defect {value}"

    @cached_property
    def index_by_color(self) -> dict[int, int]:
        """The class index of each 0xRRGGBB color. Empty if the dataset has no label map and no shared palette."""
        return self._declared_indices or {
            color: index for index, color in reversed(list(enumerate(self._read_shared_palette())))
        }

    def _read_shared_palette(self) -> list[int]:
        """Labeling tools use one palette for all masks. PNG optimizers create one per file, in arbitrary order."""
        palettes = set(map(_read_palette, self._mask_paths))
        palette = max(palettes, key=len, default=b"")
        reds, greens, blues = (palette[start::3] for start in range(3))
        # The default web palette starts with several black entries.
        is_class_palette = not any(palette[:3]) and any(palette[3:6])
        if reds == greens == blues or not is_class_palette or not all(map(palette.startswith, palettes)):
            return []
        return list(map(_pack_rgb, reds, greens, blues))


def _read_palette(path: Path) -> bytes:
    with suppress(OSError, FrameError), path.open("rb") as file:  # errors are reported when the mask is decoded
        if (header := read_header(file, path)).format == "PNG" and header.palette:
            return bytes(header.palette.palette)
    return b""
