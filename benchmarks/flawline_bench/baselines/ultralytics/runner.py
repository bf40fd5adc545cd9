"""Ultralytics' `predict` as a runner."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flawline_bench.harness.runners import Runner


class UltralyticsRunner(Runner):
    def __init__(self, predict: Callable[[np.ndarray], Any], backend: str) -> None:
        self._predict, self.backend = predict, backend

    def __call__(self, frame: np.ndarray) -> int:
        (result,) = self._predict(frame)
        self._stage_ms = result.speed
        return len(result.boxes)

    def get_stage_seconds(self) -> tuple[float, float]:
        return self._stage_ms["preprocess"] / 1e3, self._stage_ms["inference"] / 1e3
