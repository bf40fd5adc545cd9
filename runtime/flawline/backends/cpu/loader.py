"""Opens the CPU backend in the fastest precision that passes the parity check, and caches the compiled models."""

import io
import logging
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from flawline.backends.cpu.backend import CpuBackend
from flawline.bundles.bundle import MODEL_FILE, Bundle
from flawline.common.imports import import_openvino
from flawline.errors import ModelError, ParityError
from flawline.inference.backend import ComputePrecision
from flawline.inference.parity import check_parity
from flawline_kernels.cache import CacheEntry

SLOT_COUNT = 2  # one frame is preprocessed while another is in inference

_PRECISION_BY_ELEMENT_TYPE: dict[str, ComputePrecision] = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}
_log = logging.getLogger("flawline")


def open_cpu_backend(bundle: Bundle, threads: int | None = None) -> CpuBackend:
    loader = _BackendLoader(bundle, threads)
    content = bundle.read_verified_file()  # also on a cache hit, so that a corrupt bundle fails on every machine
    return loader.load_cached_backend() or loader.compile_backend(content)


def detect_int8_saturation(core: Any) -> bool:
    """Return whether INT8 convolutions saturate on this CPU, as on x86 without VNNI. OpenVINO does not report it."""
    openvino = import_openvino()
    ops, shape = openvino.opset13, (1, 16, 4, 4)
    parameter = ops.parameter(shape, np.float32)
    activations = ops.fake_quantize(parameter, *map(np.float32, (0, 1, 0, 1)), 256)
    weights = ops.fake_quantize(np.ones((16, 16, 1, 1), np.float32), *map(np.float32, (-1, 1, -1, 1)), 255)
    model = openvino.Model([ops.convolution(activations, weights, [1, 1], [0, 0], [0, 0], [1, 1])], [parameter])
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False})
    return bool(compiled(np.ones(shape, np.float32))[0].min() < 0.9 * shape[1])  # saturation halves the sum


class _BackendLoader:
    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        openvino = import_openvino()
        self._bundle, self._golden, self._core = bundle, bundle.golden(), openvino.Core()
        # Pinned threads stall whenever the host program, a camera driver or another detector uses their core.
        self._settings = {"INFERENCE_NUM_THREADS": threads or 0, "ENABLE_CPU_PINNING": False}
        cpu_properties = [
            self._core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        ]
        self._saturates = bundle.manifest.precision == "int8" and detect_int8_saturation(self._core)
        model_settings = bundle.manifest.model_dump(exclude={"thresholds", "iou_threshold", "max_detections"})
        files = {name: digest for name, digest in bundle.contents.files.items() if not name.endswith(".engine")}
        key = [openvino.__version__, cpu_properties, self._saturates, threads, model_settings, files]
        self._cache_entry = CacheEntry("openvino", key, packages=["flawline"])

    def load_cached_backend(self) -> CpuBackend | None:
        """Return None on a cache miss. An entry exists only if it passed the full parity check on this CPU."""
        if (content := self._cache_entry.read_bytes()) is None:
            return None
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                element_type = archive.comment.decode()
                blobs = [archive.read(name) for name in archive.namelist()]
            settings = self._settings | {"INFERENCE_PRECISION_HINT": element_type}
            models = [self._core.import_model(blob, "CPU", settings) for blob in blobs]
            return self._create_checked_backend(models, element_type, single_round=True)
        except Exception:  # recompiling fixes any defect of a cache entry
            return None

    def compile_backend(self, content: bytes) -> CpuBackend:
        if self._bundle.manifest.precision != "int8":
            return self._compile_graph(content, None)
        from flawline.backends.cpu.saturation import requantize_weights, split_weights

        # The bundle passed the parity check at export with the stored weights (None) or the requantized ones, so
        # every CPU tries both. Where the stored weights saturate, `split_weights` computes their exact result.
        transforms = [requantize_weights, split_weights, None] if self._saturates else [None, requantize_weights]
        errors: list[ParityError] = []
        for transform in transforms:
            try:
                backend = self._compile_graph(content, transform)
            except ParityError as error:
                errors.append(error)
                continue
            if errors and self._saturates:
                fallback = "split weights, which can be slower than FP32" if transform else "weights that can saturate"
                _log.warning("%s; this CPU has no VNNI, so using %s", errors[0].reason, fallback)
            return backend
        raise errors[0]

    def _compile_graph(self, content: bytes, transform: Callable[[Any], Any] | None) -> CpuBackend:
        from flawline.backends.cpu.model_builder import build_models

        fastest_type = self._core.get_property("CPU", "INFERENCE_PRECISION_HINT").to_string()
        try:
            models = build_models(self._core, content, self._bundle.manifest, transform)
            if fastest_type != "f32":
                try:
                    return self._compile_models(models, fastest_type)
                except ParityError as error:
                    _log.warning("%s; using FP32, which is slower", error.reason)
            return self._compile_models(models, "f32")
        except RuntimeError as error:
            details = " ".join(str(error).split())
            raise ModelError(
                f"OpenVINO cannot run the model ({details})", path=self._bundle.path / MODEL_FILE
            ) from error

    def _compile_models(self, models: list[Any], element_type: str) -> CpuBackend:
        settings = self._settings | {"INFERENCE_PRECISION_HINT": element_type}
        compiled = [self._core.compile_model(model, "CPU", settings) for model in models]
        backend = self._create_checked_backend(compiled, element_type, single_round=False)
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            archive.comment = element_type.encode()
            for index, model in enumerate(compiled):
                model.export_model(blob := io.BytesIO())  # without a stream, the return type varies by version
                archive.writestr(f"{index}.blob", blob.getvalue())
        self._cache_entry.write_bytes(content.getvalue())
        return backend

    def _create_checked_backend(self, models: list[Any], element_type: str, single_round: bool) -> CpuBackend:
        manifest = self._bundle.manifest
        precision = "int8" if manifest.precision == "int8" else _PRECISION_BY_ELEMENT_TYPE[element_type]
        backend = CpuBackend(models, manifest, precision, SLOT_COUNT)
        check_parity(backend, self._golden, manifest, single_round=single_round)
        return backend
