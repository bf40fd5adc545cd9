"""The tile sizes in cuda/tilings.inc, which the C++ plugins include and the sweep rewrites."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from flawline_kernels.jit.compiler import CUDA_SOURCE_DIRECTORY

TILING_TABLE_PATH = CUDA_SOURCE_DIRECTORY / "tilings.inc"
_ENTRY_PATTERN = re.compile(r"^(USE|TRY)\((.*)\)$", re.MULTILINE)
_preferred_tilings: set[str] = set()


@dataclass(frozen=True)
class Tiling:
    """One entry of cuda/tilings.inc, whose header documents the template arguments."""

    text: str  # such as "HAM<64, 128, 8, 16>"
    widths: tuple[int, ...]  # an ADConv's input and output channels, or a HAM's channels
    tile_sizes: tuple[int, ...]

    @classmethod
    def from_text(cls, text: str) -> Self:
        numbers = tuple(map(int, re.findall(r"\d+", text)))
        width_count = 2 if text.startswith("ADConv") else 1
        return cls(text, numbers[:width_count], numbers[width_count:])


@cache
def get_candidate_tilings(*widths: int) -> tuple[Tiling, ...]:
    """Return the tilings of a layer with the channel counts `widths`. The first is the default."""
    entries = _ENTRY_PATTERN.findall(TILING_TABLE_PATH.read_text())
    entries.sort(key=lambda entry: (entry[1] not in _preferred_tilings, entry[0] != "USE"))
    return tuple(tiling for _, text in entries if (tiling := Tiling.from_text(text)).widths == widths)


def set_preferred_tilings(tiling_texts: Iterable[str]) -> None:
    """Make `tiling_texts` the defaults for their channel counts, in this process only."""
    _preferred_tilings.clear()
    _preferred_tilings.update(tiling_texts)
    get_candidate_tilings.cache_clear()


def write_default_tilings(tiling_texts: Iterable[str], table_path: Path = TILING_TABLE_PATH) -> None:
    """Rewrite `table_path` so that each of `tiling_texts` is the USE entry for its channel counts."""
    text_by_widths = {Tiling.from_text(text).widths: text for text in tiling_texts}
    content = table_path.read_text()
    if unknown := set(text_by_widths.values()) - {text for _, text in _ENTRY_PATTERN.findall(content)}:
        raise ValueError(f"{table_path} has no line for {min(unknown)}; run the sweep again on this checkout")

    def rewrite_entry(entry: re.Match[str]) -> str:
        selected_text = text_by_widths.get(Tiling.from_text(entry[2]).widths)
        return f"{'USE' if selected_text == entry[2] else 'TRY'}({entry[2]})" if selected_text else entry[0]

    table_path.write_text(_ENTRY_PATTERN.sub(rewrite_entry, content))
    get_candidate_tilings.cache_clear()
