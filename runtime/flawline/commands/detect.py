"""`flawline detect`: verdicts for image files."""

import json
import os
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from flawline.cli import report_error
from flawline.commands.options import JsonOption
from flawline.detector import Detector
from flawline.errors import BackendError, ConfigError, FlawlineError, FrameError
from flawline.images import list_images, read_image, write_image
from flawline.result import Result, Verdict

_ANNOTATED_SUFFIX = ".verdict.jpg"


def detect_defects(
    model: Annotated[str, typer.Argument(help="A bundle, a checkpoint, an ONNX file or a bundled model's name.")],
    paths: Annotated[list[Path], typer.Argument(help="Image files, and directories to search.")],
    as_json: JsonOption = False,
    out: Annotated[Path | None, typer.Option(help="Save annotated images in this directory.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    fit: Annotated[str | None, typer.Option(help="For large frames: tile, or resize.")] = None,
    rules: Annotated[Path | None, typer.Option(help="Verdict rules, in TOML.")] = None,
    golden: Annotated[Path | None, typer.Option(help="Typical images, for an ONNX file's parity check.")] = None,
    threads: Annotated[int | None, typer.Option(help="The maximum number of CPU threads.")] = None,
) -> None:
    """Print a verdict for each image: pass, reject or fault. With --json, each is one line of JSON.

    An unreadable or unsupported image is a fault. The other images are still inspected, and the exit status is 1.
    """
    image_paths = _find_images(paths, out)
    output_paths = _prepare_output_paths(image_paths, out) if out else {}
    verdict_counts: Counter[Verdict] = Counter()
    has_errors = False
    with Detector(model, device, fit=fit, rules=rules, golden=golden, threads=threads) as detector:  # type: ignore[arg-type]
        for image in _submit_images(detector, image_paths):
            result = image.wait_for_result()
            verdict_counts[result.verdict] += 1
            if isinstance(image.outcome, FrameError):
                has_errors = True
                report_error(image.outcome)
            elif out and image.pixels is not None:
                _save_annotated_image(output_paths[image.path], image.pixels, result, detector)
            print(_format_result(image.path, result, detector.classes, as_json), flush=True)
        if detector.failure:
            raise BackendError(detector.failure)
    summary = ", ".join(f"{verdict_counts[verdict]} {verdict}" for verdict in Verdict)
    if not as_json:
        print(f"{summary}, on {detector.backend}", file=sys.stderr)
    if has_errors:
        raise typer.Exit(1)


@dataclass(frozen=True)
class _SubmittedImage:
    path: Path
    pixels: np.ndarray | None
    outcome: Future[Result] | FrameError

    def wait_for_result(self) -> Result:
        return Result.create_fault(str(self.outcome)) if isinstance(self.outcome, FrameError) else self.outcome.result()


def _find_images(paths: Sequence[Path], output_directory: Path | None) -> list[Path]:
    image_paths = []
    for path in paths:
        if not path.is_dir():
            if not path.exists():
                raise FrameError("no such file or directory", path=path)
            image_paths.append(path)
            continue
        images = list_images(path)
        if output_directory and path.resolve() in output_directory.resolve().parents:  # skip a previous run's output
            nested_output = path / output_directory.resolve().relative_to(path.resolve())
            images = [
                image
                for image in images
                if not (nested_output in image.parents and image.match(f"*{_ANNOTATED_SUFFIX}"))
            ]
        if not images:
            raise FrameError("contains no JPEG, PNG, BMP or TIFF images", path=path)
        image_paths += images
    return image_paths


def _prepare_output_paths(image_paths: Sequence[Path], output_directory: Path) -> dict[Path, Path]:
    """Create `output_directory`, and map each image to a unique path in it, keeping subdirectories and suffixes."""
    absolute_paths = [os.path.abspath(path) for path in image_paths]  # noqa: PTH100
    common_root = os.path.commonpath([os.path.dirname(path) for path in absolute_paths])  # noqa: PTH120
    if any(output_directory.resolve() == directory.resolve() for directory in {path.parent for path in image_paths}):
        raise ConfigError("contains the input images", path=output_directory, hint="pass another directory to --out")
    output_directory.mkdir(parents=True, exist_ok=True)
    return {
        path: output_directory / (os.path.relpath(absolute_path, common_root) + _ANNOTATED_SUFFIX)
        for path, absolute_path in zip(image_paths, absolute_paths, strict=True)
    }


def _submit_images(detector: Detector, image_paths: Sequence[Path]) -> Iterator[_SubmittedImage]:
    """Yield the images in order, decoding the next files while the detector runs."""
    pending: deque[_SubmittedImage] = deque()
    for path in image_paths:
        try:
            pending.append(_submit_image(detector, path))
        except FlawlineError:
            yield from pending
            raise
        if len(pending) >= detector.depth:
            yield pending.popleft()
    yield from pending


def _submit_image(detector: Detector, path: Path) -> _SubmittedImage:
    try:
        pixels = read_image(path)
    except FrameError as error:
        return _SubmittedImage(path, None, error)
    try:
        return _SubmittedImage(path, pixels, detector.submit(pixels))
    except FrameError as error:
        return _SubmittedImage(path, None, error.with_path(path))


def _save_annotated_image(path: Path, pixels: np.ndarray, result: Result, detector: Detector) -> None:
    from flawline.imaging.frames import convert_to_model_pixels
    from flawline.tasks.detection.drawing import annotate_frame

    path.parent.mkdir(parents=True, exist_ok=True)
    if pixels.dtype.kind == "f":
        pixels = convert_to_model_pixels(np.nan_to_num(pixels, posinf=1, neginf=0).clip(0, 1), detector.manifest)
    write_image(path, annotate_frame(pixels, result, detector.classes, detector.manifest.bit_depth))


def _format_result(path: Path, result: Result, classes: list[str], as_json: bool) -> str:
    if as_json:
        return json.dumps(
            {
                "source": str(path),
                "verdict": result.verdict,
                "reason": result.reason,
                "detections": result.detections(classes),
            }
        )
    return f"{result.verdict:<6}  {path}" + (f"  {result.reason}" if result.reason else "")
