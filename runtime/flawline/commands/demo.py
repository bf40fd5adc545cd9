"""`flawline demo`: the bundled model on its own golden frames."""

import statistics
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from flawline.backends.cuda.devices import get_gpu_unavailable_reason
from flawline.backends.tensorrt.library import find_tensorrt_package
from flawline.bundles.bundle import DEFAULT_MODEL
from flawline.cli import load_command
from flawline.detector import Detector
from flawline.images import write_image
from flawline.loading import open_model
from flawline.tasks.detection.drawing import annotate_frame, concatenate_images

_TIMED_ROUNDS = 10


def run_demo(
    model: Annotated[str, typer.Argument(help="A bundled model's name, a bundle or a checkpoint.")] = DEFAULT_MODEL,
    out: Annotated[Path, typer.Option(help="The output directory for images and the engine.")] = Path("demo"),
) -> None:
    """Inspect a few real parts, save annotated images, and build the engine if TensorRT is installed."""
    bundle = open_model(model)
    frames = bundle.golden().frames
    out.mkdir(parents=True, exist_ok=True)
    with Detector(bundle) as detector:
        width, height = bundle.manifest.input_size
        print(f"{model}: {bundle.manifest.architecture} at {width}x{height}, on {detector.backend}")
        annotated_images = []
        for part_number, frame in enumerate(frames, 1):
            result, path = detector(frame), out / f"part-{part_number}.png"
            annotated_images.append(annotate_frame(frame, result, detector.classes, bundle.manifest.bit_depth))
            write_image(path, annotated_images[-1])
            print(f"  {path}  {result.verdict:<6}  {result.reason}".rstrip())
        write_image(out / "parts.png", concatenate_images(annotated_images))
        print(f"  {out / 'parts.png'}   all parts")
        _print_timings(detector, frames * _TIMED_ROUNDS)

    if find_tensorrt_package() is None:
        print('TensorRT is not installed, so no engine is built. Run pip install ".[rtx]" and rerun the demo.')
        return
    print("Building the FP16 TensorRT engine")
    load_command("build")(model=str(bundle.path), out=out / "bundle")
    if get_gpu_unavailable_reason() is None:
        with Detector(out / "bundle", "cuda") as detector:
            print(f"On {detector.backend}:")
            _print_timings(detector, frames * _TIMED_ROUNDS)


def _print_timings(detector: Detector, frames: list[np.ndarray]) -> None:
    latencies = []
    for frame in frames:
        start_time = time.perf_counter()
        detector(frame)
        latencies.append(time.perf_counter() - start_time)
    start_time = time.perf_counter()
    frames_per_second = sum(1 for _ in detector.stream(frames)) / (time.perf_counter() - start_time)
    print(f"Median latency: {statistics.median(latencies) * 1e3:.1f} ms; streaming: {frames_per_second:.0f} frames/s")
