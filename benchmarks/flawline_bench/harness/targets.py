"""Performance targets and their measured values."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Target:
    name: str
    goal: float
    value: float | None = None  # None if it was not measured
    source: str | None = None  # the runner or layer that `value` was measured on
    unit: str = "x"
    is_upper_bound: bool = False

    @property
    def is_met(self) -> bool:
        return self.value is not None and (self.value <= self.goal if self.is_upper_bound else self.value >= self.goal)

    def to_bench_json(self) -> dict[str, Any]:
        """Serialize with the keys of a `flawline bench` report."""
        return {
            "name": self.name,
            "goal": self.goal,
            "figure": self.value and round(self.value, 3),
            "unit": self.unit,
            "at_most": self.is_upper_bound,
            "met": self.is_met,
        }

    def to_gpu_check_json(self) -> dict[str, Any]:
        """Serialize with the keys of a `make gpu-check` report."""
        entry = {"target": self.name, "goal": round(self.goal, 1), "figure": self.value}
        return entry if self.value is None else entry | {"met": self.is_met, "by": self.source}
