"""Verdict rules: which detections count against a part."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from flawline.common.config import Settings, check_settings, read_toml
from flawline.errors import ConfigError


def _check_zone(zone: tuple[float, float, float, float]) -> tuple[float, float, float, float]:
    if zone[0] >= zone[2] or zone[1] >= zone[3]:
        raise ValueError(f"a zone must be [left, top, right, bottom] with left < right and top < bottom, got {zone}")
    return zone


def _check_nesting(zones: object) -> object:
    if isinstance(zones, list | tuple) and any(isinstance(zone, int | float) for zone in zones):
        raise ValueError("expected a list of zones, even for a single zone: [[left, top, right, bottom]]")
    return zones


Zone = Annotated[tuple[float, float, float, float], AfterValidator(_check_zone)]
Zones = Annotated[list[Zone], BeforeValidator(_check_nesting)]


class ClassRule(Settings):
    """The rule for one class. A detection's size is the larger of its box's width and height.

    Attributes:
        min_size_px: Smaller detections, in frame pixels, are not counted.
        min_size_mm: The same in millimetres. It requires `Rules.pixels_per_mm`, and excludes `min_size_px`.
        allowed: The maximum number of counted detections on a passing part.
        ignore: Zones as in `Rules.ignore`, for this class only.
    """

    min_size_px: float | None = Field(default=None, ge=0, strict=True)
    min_size_mm: float | None = Field(default=None, ge=0, strict=True)
    allowed: int = Field(default=0, ge=0, strict=True)
    ignore: Zones = Field(default_factory=list)


class Rules(Settings):
    """Verdict rules, which select the detections that reject a part. By default, every detection does.

    Attributes:
        pixels_per_mm: The frame's resolution, for rules that specify `min_size_mm`.
        ignore: Zones for all classes, each [left, top, right, bottom] in frame pixels. A detection is not counted if
            its box is entirely inside a zone.
        classes: The rule for each class name, as a `ClassRule` or a dict of its fields.

    Raises:
        pydantic.ValidationError: A key is unknown, or a value is invalid.
    """

    pixels_per_mm: float | None = Field(default=None, gt=0, strict=True)
    ignore: Zones = Field(default_factory=list)
    classes: dict[str, ClassRule] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_units(self) -> Self:
        for name, rule in self.classes.items():
            if rule.min_size_mm is not None and rule.min_size_px is not None:
                raise ValueError(f"classes.{name} has both min_size_px and min_size_mm; specify only one")
            if rule.min_size_mm is not None and self.pixels_per_mm is None:
                raise ValueError(f"classes.{name}.min_size_mm requires the top-level key pixels_per_mm")
        return self


RulesSource = Rules | Mapping[str, Any] | str | os.PathLike[str] | None


class RuleEvaluator:
    """Evaluates verdict rules, from a `Rules`, a mapping or a TOML file, for one model's classes."""

    def __init__(self, rules: RulesSource, classes: Sequence[str]) -> None:
        source = "rules"
        if isinstance(rules, str | os.PathLike):
            source = str(rules)
            rules = check_settings(Rules, read_toml(Path(rules)), source)
        elif isinstance(rules, Mapping):
            rules = check_settings(Rules, dict(rules), source)
        elif not isinstance(rules, Rules | None):
            raise ConfigError(f"rules must be a TOML file's path, a dict or flawline.Rules, got {type(rules).__name__}")
        self._rules, self._classes = rules or Rules(), classes
        for name in self._rules.classes:
            if name not in classes:
                raise ConfigError(f"the model has no class {name!r}; its classes are {', '.join(classes)}", path=source)

    def __call__(self, boxes: np.ndarray, class_ids: np.ndarray) -> str | None:
        """Return the reason for rejecting the part, or None if it passes."""
        reasons, id_list = [], class_ids.tolist()
        for class_id in sorted(set(id_list)):
            name = self._classes[class_id]
            rule = self._rules.classes.get(name, _DEFAULT_RULE)
            if rule is _DEFAULT_RULE and not self._rules.ignore:
                count = id_list.count(class_id)
            else:
                count = self._count_defects(boxes[class_ids == class_id], rule)
            if count > rule.allowed:
                reasons.append(f"{count} {name}" + (f" ({rule.allowed} allowed)" if rule.allowed else ""))
        return ", ".join(reasons) or None

    def _count_defects(self, boxes: np.ndarray, rule: ClassRule) -> int:
        if min_size := rule.min_size_px or (rule.min_size_mm or 0) * (self._rules.pixels_per_mm or 0):
            boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).max(1) >= min_size]
        for zone in self._rules.ignore + rule.ignore:
            boxes = boxes[(boxes[:, :2] < zone[:2]).any(1) | (boxes[:, 2:] > zone[2:]).any(1)]
        return len(boxes)


_DEFAULT_RULE = ClassRule()
