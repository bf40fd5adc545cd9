"""Opens the backend for a device, and runs the parity check on it."""

import logging
import re
import shutil

from flawline.bundles.bundle import Bundle
from flawline.errors import BackendError, ConfigError
from flawline.inference.backend import Backend
from flawline.inference.parity import check_parity

GPU_SLOT_COUNT = 3

_logger = logging.getLogger("flawline")


def parse_device(device: str) -> tuple[str, int]:
    """Return the device type ("auto", "cpu" or "cuda") and the GPU index, which defaults to 0."""
    match = re.fullmatch(r"(auto|cpu|cuda)(?:(?<=cuda):(\d+))?", str(device).strip().lower())
    if match is None:
        raise ConfigError(f"invalid device {device!r}", hint='specify "auto", "cpu", "cuda" or "cuda:N"')
    return match[1], int(match[2] or 0)


def open_backend(bundle: Bundle, device: str, threads: int | None = None) -> Backend:
    """Open a backend for `bundle` on `device`.

    "auto" selects the GPU if one is available and the bundle has an engine. A failure after that selection is raised,
    with no fallback to the CPU.
    """
    device_type, device_index = parse_device(device)
    # Querying CuPy takes longer than the rest of start-up, so skip it when the result would be unused.
    if device_type == "cuda" or (device_type == "auto" and (bundle.engines or shutil.which("nvidia-smi"))):
        from flawline.backends.cuda.devices import get_gpu_unavailable_reason

        unavailable_reason = get_gpu_unavailable_reason(device_index)
        if unavailable_reason is None and (bundle.engines or device_type == "cuda"):
            from flawline.backends.engine_selection import open_gpu_backend

            golden = bundle.golden()
            return open_gpu_backend(
                bundle, lambda backend: check_parity(backend, golden, bundle.manifest), device_index, GPU_SLOT_COUNT
            )
        if device_type == "cuda":
            raise BackendError(
                f"device {device!r} can't be used: {unavailable_reason}", hint="run `flawline doctor`, or use the CPU"
            )
        if unavailable_reason is None:
            _logger.warning("%s has no TensorRT engine, so it runs on the CPU; run `flawline build`", bundle.path)
        elif bundle.engines:
            _logger.warning("%s has a TensorRT engine, but runs on the CPU: %s", bundle.path, unavailable_reason)

    from flawline.backends.cpu.loader import open_cpu_backend

    return open_cpu_backend(bundle, threads)
