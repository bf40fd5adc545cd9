"""`python run_module.py -m MODULE` runs MODULE on an emulated GPU, with only the packages of `make gpu-check`."""

import hashlib
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

BLOCKED_PACKAGES = """accelerate faster_coco_eval matplotlib nncf onnx onnxruntime onnxscript onnxsim openvino pycuda
platformdirs psutil pytest rich safetensors scipy tensorrt tensorrt_rtx tomli torchvision typer ultralytics yaml"""


def block_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError(f"network access is disabled on the emulated machine ({event})")


def reduce_kernel_builds(directory):
    """Limit the sweep to one unused tiling, and resolve each kernel's library once for all the steps' processes."""
    from flawline_kernels.ops import tilings
    from support.emulation.kernels import build

    lines = tilings.TILING_TABLE_PATH.read_text().splitlines()
    extra_tiling = next(line for line in lines if line.startswith("TRY(HAM"))
    tilings.TILING_TABLE_PATH = directory / "tilings.inc"
    tilings.TILING_TABLE_PATH.write_text("\n".join([*(line for line in lines if line.startswith("USE")), extra_tiling]))
    build_kernel = build.build_kernel

    def build_kernel_once(*arguments):
        link = directory / hashlib.sha256(repr(arguments).encode()).hexdigest()
        if not link.exists():
            link.symlink_to(build_kernel(*arguments))
        return link

    build.build_kernel = build_kernel_once


def main():
    sys.path[0] = str(Path(__file__).parents[2])  # tests/, instead of this directory
    sys.modules.update(dict.fromkeys(BLOCKED_PACKAGES.split()))
    sys.addaudithook(block_network_access)

    import torch._dynamo  # imported once here instead of in each step

    from support.emulation.device import EmulatedDevice
    from support.emulation.libraries import patch_gpu_libraries

    with (
        tempfile.TemporaryDirectory() as directory,
        EmulatedDevice().patch_cuda_bindings() as device,
        patch_gpu_libraries(device),
        mock.patch.object(torch, "compile", autospec=True, side_effect=lambda function, **options: function),
    ):
        reduce_kernel_builds(Path(os.environ.setdefault("EMULATED_KERNEL_DIRECTORY", directory)))
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
