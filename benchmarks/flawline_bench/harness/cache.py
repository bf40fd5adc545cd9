"""Caches the models and images that benchmarks prepare, so that a second run only measures."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from flawline_kernels.cache import CacheEntry


def get_or_build_directory(
    namespace: str, name: str, cache_key: Sequence[object], build: Callable[[Path], object]
) -> Path:
    """Return the cached directory for `name` and `cache_key`. On a miss, print `name` and call `build(directory)`."""

    def log_and_build(directory: Path) -> None:
        print(f"Preparing {name}", file=sys.stderr)
        build(directory)

    return CacheEntry(f"bench-{namespace}", [name, *cache_key]).get_or_build_directory(log_and_build)
