"""Importing the CPU inference libraries with their telemetry, which is on by default, disabled."""

import importlib
import sys
from typing import Any

_CONVERTER_MODULE = "openvino.tools.ovc"


def import_onnxruntime() -> Any:
    """Import ONNX Runtime and disable its telemetry on Windows. On Linux, importing `flawline` has disabled it."""
    onnxruntime = importlib.import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_onnxruntime_session(model: bytes, threads: int = 0) -> Any:
    """Create a CPU session; `threads=0` uses every core. Logging is disabled, since errors are also raised."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def import_openvino() -> Any:
    """Import OpenVINO, and call this before importing NNCF. Both use a no-op stub if `openvino_telemetry` is absent."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    # The runtime doesn't use the optional model converter, which nearly doubles the import time: load it on first use.
    sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
    try:
        openvino: Any = importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER_MODULE]
    openvino.convert_model = lambda *args, **options: importlib.import_module(_CONVERTER_MODULE).convert_model(
        *args, **options
    )
    return openvino
