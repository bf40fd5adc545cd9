"""Surface-defect detection for production lines."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flawline.detector import Detector
    from flawline.errors import FlawlineError
    from flawline.images import read_image
    from flawline.imaging.pixel_formats import RawFrame
    from flawline.result import Result, Verdict
    from flawline.tasks.detection.rules import Rules

# ONNX Runtime starts sending telemetry on import, and onnxsim and NNCF import it before flawline does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = ["Detector", "FlawlineError", "RawFrame", "Result", "Rules", "Verdict", "read_image"]

_EXPORT_MODULES = {
    "Detector": "detector",
    "FlawlineError": "errors",
    "RawFrame": "imaging.pixel_formats",
    "Result": "result",
    "Rules": "tasks.detection.rules",
    "Verdict": "result",
    "read_image": "images",
}


def __getattr__(name: str) -> Any:
    """Import `name` lazily, so that a command loads only the modules that it uses."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'flawline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"flawline.{_EXPORT_MODULES[name]}"), name)
