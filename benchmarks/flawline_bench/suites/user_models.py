"""Times a user's models on their images, on every available backend."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from flawline.backends.cuda.devices import get_gpu_unavailable_reason
from flawline.bundles.bundle import Bundle
from flawline.common.sequences import subsample_evenly
from flawline.errors import ConfigError, FlawlineError, FrameError
from flawline.images import list_images, read_image, write_image
from flawline.imaging.frames import convert_to_model_pixels
from flawline.imaging.windows import Fit
from flawline.loading import is_onnx_file, locate_model, open_model
from flawline_bench.harness.backends import CPU_LABEL, TENSORRT_LABELS, RunnerFactory, ensure_engines
from flawline_bench.harness.runners import Runner
from flawline_bench.harness.subprocesses import create_detect_program, summarize_runs
from flawline_bench.suites.accuracy import measure_accuracy
from flawline_bench.suites.latency import MAX_FRAMES, FramesBySource, describe_frames, measure_latency
from flawline_train.evaluation.eval_dataset import EvalDataset
from flawline_train.evaluation.evaluator import DetectorOptions, open_model_for_dataset


def open_user_model(model: str, image_path: Path | None, eval_dataset: EvalDataset | None) -> Bundle:
    """Open `model`. A third-party ONNX file gets its golden frames from `eval_dataset` or `image_path`."""
    if eval_dataset:
        return open_model_for_dataset(model, eval_dataset)
    if not is_onnx_file(locate_model(model)):
        return open_model(model)
    if not (image_path and image_path.is_dir()):
        raise ConfigError(
            "an ONNX file has no golden frames", path=model, hint="pass a directory of typical images with --images"
        )
    return open_model(model, image_path)


def read_frames(image_path: Path | None, bundle: Bundle) -> FramesBySource:
    """Read one image, an even subsample of a directory, or the golden frames if `image_path` is None."""
    if image_path is None:
        return {f"golden frame {index}": frame for index, frame in enumerate(bundle.golden().frames)}
    if not (paths := list_images(image_path) if image_path.is_dir() else [image_path]):
        raise FrameError("contains no JPEG, PNG, BMP or TIFF images", path=image_path)
    return {str(path): read_image(path) for path in subsample_evenly(paths, MAX_FRAMES)}


def benchmark_models(
    bundles: Mapping[str, Bundle],
    frames_by_source: FramesBySource,
    seconds: float,
    frames_per_pause: int,
    fit: Fit | None = None,
    eval_dataset: EvalDataset | None = None,
) -> dict[str, Any]:
    frames, no_gpu_reason = list(frames_by_source.values()), get_gpu_unavailable_reason()
    skip_reasons = {"GPU backends": no_gpu_reason} if no_gpu_reason else {}
    runners: dict[str, Runner] = {}
    with ExitStack() as exit_stack:
        for model, bundle in bundles.items():
            factory = RunnerFactory(bundle, fit, frames, exit_stack)
            runners[f"{model}, {CPU_LABEL}"] = factory.open_cpu_runner()
            for label, open_runner in ({} if no_gpu_reason else factory.get_gpu_openers()).items():
                try:
                    runners[f"{model}, {label}"] = open_runner()
                except FlawlineError as error:
                    skip_reasons[f"{model}, {label}"] = str(error)
        rows = measure_latency(runners, frames_by_source, seconds, frames_per_pause)

    startup_rows = {}
    for model, bundle in bundles.items():
        bundles_by_device = {"cpu": bundle}
        if engine_labels := [label for label in TENSORRT_LABELS.values() if f"{model}, {label}" in rows]:
            bundles_by_device["cuda"] = ensure_engines(bundle)
        for device, device_bundle in bundles_by_device.items():
            startup_rows[f"{model}, {device}"] = _time_startup(device_bundle, frames[0], device, fit)
            if eval_dataset:  # a detector selects the fastest engine
                names = [f"{model}, {label}" for label in ([CPU_LABEL] if device == "cpu" else engine_labels)]
                fastest_name = min(names, key=lambda name: rows[name]["frame"]["p50_ms"])
                rows[fastest_name]["accuracy"] = measure_accuracy(
                    device_bundle, eval_dataset, DetectorOptions(device, fit)
                )
    return {
        "models": {model: describe_model(bundle) for model, bundle in bundles.items()},
        "frames": describe_frames(frames_by_source),
        "latency": rows,
        "starts": startup_rows,
        "not_run": skip_reasons,
    }


def describe_model(bundle: Bundle) -> dict[str, Any]:
    field_names = {"architecture", "input_size", "channels", "precision"}
    return bundle.manifest.model_dump(mode="json", include=field_names) | {"checksum": bundle.checksum[:12]}


def _time_startup(bundle: Bundle, frame: np.ndarray, device: str, fit: Fit | None) -> dict[str, Any]:
    options = ["--device", device, *(["--fit", fit] if fit else [])]
    with tempfile.TemporaryDirectory() as directory:
        write_image(Path(directory, "frame.png"), convert_to_model_pixels(frame, bundle.manifest))
        return summarize_runs([create_detect_program(bundle.path, Path(directory), *options).time_process(1)])
