"""Opens a bundle on each backend that this machine supports."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from flawline.backends.cuda.engine import Engine
from flawline.backends.factory import open_backend
from flawline.bundles.bundle import Bundle
from flawline.errors import BackendError, ModelError, require_extra
from flawline.imaging.windows import Fit, plan_windows
from flawline.inference.parity import check_parity
from flawline_bench.harness.cache import get_or_build_directory
from flawline_bench.harness.runners import ProfiledRunner, Runner

CPU_LABEL, PYTORCH_LABEL, PYCUDA_LABEL = "CPU", "PyTorch on CUDA", "PyCUDA loop"
TENSORRT_LABELS = {False: "TensorRT, no plugins", True: "TensorRT, plugins"}


def ensure_engines(bundle: Bundle) -> Bundle:
    """Return `bundle` if it has TensorRT engines, or else a cached copy with engines built for this GPU."""
    if bundle.engines:
        return bundle
    from flawline.backends.cuda.devices import get_gpu_info
    from flawline.backends.tensorrt.library import load_tensorrt
    from flawline_export.tensorrt.engines import build_engines

    cache_key = [bundle.checksum, bundle.manifest, str(load_tensorrt()), get_gpu_info(0).name]
    return Bundle.open_directory(
        get_or_build_directory("engines", "engines", cache_key, partial(build_engines, bundle.path))
    )


class RunnerFactory:
    """Opens runners that have passed the parity check, or raises `FlawlineError`. `exit_stack` closes them."""

    def __init__(self, bundle: Bundle, fit: Fit | None, frames: Sequence[np.ndarray], exit_stack: ExitStack) -> None:
        self._bundle, self._fit, self._frames, self._exit_stack = bundle, fit, frames, exit_stack

    def open_cpu_runner(self) -> Runner:
        return self._register_runner(
            ProfiledRunner(open_backend(self._bundle, "cpu"), self._bundle.manifest, self._fit)
        )

    def get_gpu_openers(self) -> dict[str, Callable[[], Runner]]:
        engine_loaders: dict[str, Callable[[], Engine]] = {
            label: partial(self._load_tensorrt_engine, use_plugins) for use_plugins, label in TENSORRT_LABELS.items()
        }
        engine_loaders[PYTORCH_LABEL] = self._load_torch_engine
        openers = {label: partial(self._open_pipeline, loader) for label, loader in engine_loaders.items()}
        return {**openers, PYCUDA_LABEL: self._open_pycuda_loop}

    def _load_tensorrt_engine(self, use_plugins: bool) -> Engine:
        from flawline.backends.tensorrt.engine import load_engine

        bundle = ensure_engines(self._bundle)
        for record in bundle.engines:
            if bool(record.plugin_layers) == use_plugins:
                return load_engine(bundle, record)
        raise ModelError(f"the model has no engine {'with' if use_plugins else 'without'} plugins")

    def _load_torch_engine(self) -> Engine:
        if not self._bundle.manifest.network:
            raise ModelError("the manifest has no network config, so the model cannot be loaded into PyTorch")
        with require_extra("train"):
            import torch

            from flawline_bench.baselines.torch_engine import TorchEngine, read_network
        if not torch.cuda.is_available():
            raise BackendError("CUDA is not available to the installed PyTorch")
        return TorchEngine(read_network(self._bundle), self._bundle.manifest)

    def _open_pipeline(self, load_engine: Callable[[], Engine]) -> Runner:
        from flawline.backends.cuda.backend import GpuBackend

        manifest = self._bundle.manifest
        backend = GpuBackend(load_engine, manifest)
        runner = self._register_runner(ProfiledRunner(backend, manifest, self._fit))
        check_parity(backend, self._bundle.golden(), manifest)
        return runner

    def _open_pycuda_loop(self) -> Runner:
        with require_extra("train"):
            from flawline_bench.baselines.loops import PyCudaLoop

        manifest = self._bundle.manifest
        if any(len(plan_windows((frame.shape[1], frame.shape[0]), manifest, self._fit)) > 1 for frame in self._frames):
            raise ModelError("the PyCUDA loop does not support tiled frames")
        loop = PyCudaLoop(partial(self._load_tensorrt_engine, False), manifest)
        self._register_runner(loop)
        loop.check_parity(self._bundle.golden())
        loop.backend = TENSORRT_LABELS[False]
        return loop

    def _register_runner(self, runner: Runner) -> Runner:
        return self._exit_stack.enter_context(closing(runner))
