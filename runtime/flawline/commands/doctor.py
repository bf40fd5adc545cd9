"""`flawline doctor`: installed libraries, GPUs and the selected backend."""

import json
from typing import Annotated

import typer

from flawline.backends.diagnostics import collect_diagnostics
from flawline.commands.options import JsonOption
from flawline.loading import open_model

_LABELS = {
    "flawline": "flawline",
    "python": "Python",
    "openvino": "OpenVINO",
    "driver": "NVIDIA driver",
    "cuda": "CUDA",
    "nvrtc": "NVRTC",
    "cupy": "CuPy",
    "tensorrt": "TensorRT",
}


def print_diagnostics(
    model: Annotated[str | None, typer.Argument(help="A bundle or a bundled model's name, to check it too.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the driver, CUDA, TensorRT and CuPy, the backend that would be used, and what to install."""
    report = collect_diagnostics(open_model(model) if model else None)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    rows = [(label, report[key] or "not found") for key, label in _LABELS.items()]
    for index, gpu in enumerate(report["gpus"]):
        suffix = ", integrated" if gpu["integrated"] else ""
        details = f"{gpu['architecture']}, {gpu['memory'] / 2**30:.0f} GiB{suffix}"
        rows.append((f"cuda:{index}", f"{gpu['name']} ({details})"))
    rows += [("Engine", engine) for engine in report["engines"]]
    rows.append(("Backend", report["backend"] + ("" if model or report["advice"] else ", for a bundle with an engine")))
    rows += [("For the GPU", advice) for advice in report["advice"]]
    for label, value in rows:
        print(f"{label:<14} {value}")
