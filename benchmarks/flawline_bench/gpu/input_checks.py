"""The input modes of a GPU detector. Each mode yields pairs of its result and the result for a plain host frame."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
import torch

from flawline import Detector, RawFrame
from flawline.imaging.frames import convert_to_model_pixels
from flawline.imaging.pixel_formats import PIXEL_FORMATS
from flawline.imaging.windows import build_tile_grid
from flawline.result import Result, Verdict
from flawline.tasks.detection.decode import Detections
from flawline.tasks.detection.tile_merge import merge_windows
from flawline_bench.baselines.torch_engine import TorchEngine
from flawline_bench.gpu.comparison import copy_to_pinned_buffer, open_detector
from flawline_bench.gpu.runner import StepResult, capture_errors, combine_results, find_missing_modules
from flawline_bench.harness.seeded_models import BenchmarkModel, create_seeded_model, generate_frame

ResultPairs = Iterator[tuple[Result, Result | Detections]]
InputMode = Callable[[Detector, Sequence[np.ndarray]], ResultPairs]

_SLEEP_CYCLES = 50_000_000  # about 25 ms, far longer than a detection that failed to synchronize would take


def _create_conversion_mode(convert: Callable[[Detector, np.ndarray], Any]) -> InputMode:
    return lambda detector, frames: ((detector(convert(detector, frame)), detector(frame)) for frame in frames)


def _pad_rows(frame: np.ndarray) -> np.ndarray:
    return np.pad(frame, ((0, 0), (0, 5), (0, 0)))


def _upload_strided_array(_: Detector, frame: np.ndarray) -> Any:
    return cupy.asarray(_pad_rows(frame[::-1]))[::-1, :-5]


def _upload_interface_array(detector: Detector, frame: np.ndarray) -> Any:
    array = _upload_strided_array(detector, frame)
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__, owner=array)


def _upload_raw_frame(_: Detector, frame: np.ndarray) -> RawFrame:
    rows = _pad_rows(frame[..., ::-1])
    return RawFrame(cupy.asarray(rows.ravel()), frame.shape[1], len(frame), "RGB8", rows[0].nbytes)


def _detect_pending_tensors(detector: Detector, frames: Sequence[np.ndarray]) -> ResultPairs:
    """Pass tensors whose content is still being written on another stream."""
    for frame in frames:
        with torch.cuda.stream(torch.cuda.Stream()):
            planes = torch.from_numpy(frame.transpose(2, 0, 1).copy()).cuda()
            pending_tensor = torch.zeros_like(planes)
            torch.cuda._sleep(_SLEEP_CYCLES)
            pending_tensor.copy_(planes)
            result = detector(pending_tensor.permute(1, 2, 0))
        yield result, detector(frame)


def detect_pycuda_arrays(detector: Detector, frames: Sequence[np.ndarray]) -> ResultPairs:
    from pycuda import driver, gpuarray

    driver.init()
    driver.Device(0).retain_primary_context().push()
    try:
        yield from [(detector(gpuarray.to_gpu(frame)), detector(frame)) for frame in frames]
    finally:
        driver.Context.pop()


def _detect_camera_formats(detector: Detector, frames: Sequence[np.ndarray]) -> ResultPairs:
    height, width, _ = frames[0].shape
    for pixel_format in ("Mono16", "Mono12p", "Mono12Packed", "BayerGR8"):
        rows = np.resize(frames[0], (height, PIXEL_FORMATS[pixel_format].compute_row_bytes(width))).copy()
        rows[8:24, :24] = 0  # adds contrast in every pixel format
        raw_frame = RawFrame(rows, width, height, pixel_format)
        yield detector(raw_frame), detector(convert_to_model_pixels(raw_frame, detector.manifest))


def _create_concurrent_mode(detect_all: Callable[[Detector, list[np.ndarray]], list[Result]]) -> InputMode:
    def detect_frames(detector: Detector, frames: Sequence[np.ndarray]) -> ResultPairs:
        expected = [detector(frame) for frame in frames]
        indices = [0, 1, 1, 0, 1, 0, 0]
        actual = detect_all(detector, [frames[index] for index in indices])
        return zip(actual, [expected[index] for index in indices], strict=True)

    return detect_frames


def _detect_in_threads(detector: Detector, frames: list[np.ndarray]) -> list[Result]:
    with ThreadPoolExecutor(4) as executor:
        return list(executor.map(detector, frames))


def _detect_tiles(detector: Detector, _: Sequence[np.ndarray]) -> ResultPairs:
    size = detector.manifest.input_size[0]
    frame = generate_frame(size + size // 2, seed=7)
    windows = build_tile_grid((len(frame), len(frame)), (size, size), 1)
    tile_results = [detector(window.crop_pixels(frame)) for window in windows]
    tile_detections = [Detections(result.boxes, result.scores, result.class_ids) for result in tile_results]
    yield detector(frame), merge_windows(windows, tile_detections)


INPUT_MODES: dict[str, InputMode] = {
    "lent buffer": _create_conversion_mode(copy_to_pinned_buffer),
    "strided host array": _create_conversion_mode(lambda _, frame: _pad_rows(frame[..., ::-1])[:, :-5, ::-1]),
    "CuPy array, flipped and pitched": _create_conversion_mode(_upload_strided_array),
    "CUDA array interface": _create_conversion_mode(_upload_interface_array),
    "raw frame on the GPU": _create_conversion_mode(_upload_raw_frame),
    "torch tensor, still being written": _detect_pending_tensors,
    "camera formats": _detect_camera_formats,
    "stream": _create_concurrent_mode(lambda detector, frames: list(detector.stream(frames))),
    "batch": _create_concurrent_mode(Detector.batch),
    "four threads": _create_concurrent_mode(_detect_in_threads),
    "tiles": _detect_tiles,
}


def check_input_modes(size: int) -> StepResult:
    """Check every input mode on AHF with flawline's kernels, at batch size 2."""
    model = create_seeded_model("ahf", size)
    modes = INPUT_MODES if find_missing_modules(["pycuda"]) else INPUT_MODES | {"PyCUDA array": detect_pycuda_arrays}
    detector, parity_result = open_detector(model, partial(TorchEngine, model.network, model.manifest, 2), "tile")
    with detector:
        results = {name: capture_errors(partial(check_input_mode, modes[name], detector, model)) for name in modes}
    return parity_result | combine_results("routes", results | {"CUDA graph": {"passed": parity_result["graph"]}})


def check_input_mode(mode: InputMode, detector: Detector, model: BenchmarkModel) -> StepResult:
    detection_count = 0
    for actual, expected in mode(detector, model.golden.frames):
        if actual.verdict is Verdict.FAULT:
            return {"passed": False, "error": actual.reason}
        np.testing.assert_array_equal(actual.class_ids, expected.class_ids)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=2e-3)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.5)
        detection_count += len(actual.boxes)
    if not detection_count:
        return {"passed": False, "error": "no frame has a detection to compare"}
    return {"passed": True, "detections": detection_count}
