"""The subset of torch.cuda, CuPy's arrays and PyCUDA that the benchmarks use, on an emulated device.

PyTorch computes on the CPU. Its mocks keep the real functions' signatures.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np
import torch
from cupy.cuda import driver, runtime

from flawline.backends.cuda.resources import Context
from flawline_bench.baselines.torch_engine import TorchExecutor
from support.stub_engine import CupyArray, InterfaceArray


@contextmanager
def patch_gpu_libraries(device):
    """Patch torch.cuda and `cupy.asarray` to use the emulated `device`."""
    default_stream = SimpleNamespace(cuda_stream=0)
    original_enqueue, original_as_tensor = TorchExecutor.enqueue, torch.as_tensor
    current_stream = ContextVar("stream", default=default_stream)  # each thread has its own, as in PyTorch

    @contextmanager
    def use_stream(stream):
        token = current_stream.set(stream)
        try:
            yield
        finally:
            current_stream.reset(token)

    def use_pool(pool):
        assert current_stream.get() is default_stream, (
            "use_mem_pool was called on a non-default stream; during a capture PyTorch would find no graph and raise"
        )
        return nullcontext()

    def convert_to_tensor(value, **options):
        if interface := getattr(value, "__cuda_array_interface__", None):
            return torch.from_numpy(device.view_memory(interface["data"][0], interface["shape"], interface["typestr"]))
        return original_as_tensor(value, **options)

    def enqueue_as_one_kernel(executor, stream, *pointers):
        device.enqueue_work(stream, lambda: original_enqueue(executor, stream, *pointers))

    def upload_array(array):
        with Context(0).make_current():
            return _DualProtocolArray(device, array, runtime.streamLegacy)

    with ExitStack() as stack:
        for name, side_effect in {
            "stream": use_stream,
            "current_stream": lambda: current_stream.get(),
            "use_mem_pool": use_pool,
            "_sleep": lambda cycles: None,
        }.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, autospec=True, side_effect=side_effect))
        for owner, name, value in [
            (torch.cuda, "ExternalStream", lambda stream: SimpleNamespace(cuda_stream=stream)),
            (torch.cuda, "Stream", lambda: default_stream),
            (torch.cuda, "MemPool", object),
            (torch, "as_tensor", convert_to_tensor),
            (torch.Tensor, "cuda", lambda tensor, device=None, non_blocking=False: tensor),
            (torch.Tensor, "pin_memory", lambda tensor: tensor),
            (TorchExecutor, "enqueue", enqueue_as_one_kernel),
            (cupy, "asarray", upload_array),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


class _DualProtocolArray(CupyArray, InterfaceArray):
    def __getitem__(self, index):
        self.array = self.array[index]
        return self


def create_pycuda_stubs(device):
    """Return stub PyCUDA modules by name, for `sys.modules`."""
    context_stack = []

    def push_context():
        context_stack.append(driver.ctxGetCurrent())
        runtime.setDevice(0)

    class Allocation(int):
        def free(self):
            runtime.free(self)

    def create_stream():
        handle = runtime.streamCreateWithFlags(runtime.streamDefault)
        return SimpleNamespace(handle=handle, synchronize=lambda: runtime.streamSynchronize(handle))

    def to_gpu(frame):
        array = InterfaceArray(device, frame, runtime.streamLegacy)
        array.exports_stream = False
        return array

    driver_module = SimpleNamespace(
        init=lambda: None,
        Device=lambda index: SimpleNamespace(retain_primary_context=lambda: SimpleNamespace(push=push_context)),
        Context=SimpleNamespace(pop=lambda: driver.ctxSetCurrent(context_stack.pop())),
        Stream=create_stream,
        pagelocked_empty=np.empty,
        mem_alloc=lambda size: Allocation(runtime.malloc(size)),
        memcpy_htod_async=lambda destination, array, stream: runtime.memcpyAsync(
            destination, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, stream.handle
        ),
        memcpy_dtoh_async=lambda array, source, stream: runtime.memcpyAsync(
            array.ctypes.data, source, array.nbytes, runtime.memcpyDeviceToHost, stream.handle
        ),
    )
    package = SimpleNamespace(
        __spec__=ModuleSpec("pycuda", None), driver=driver_module, gpuarray=SimpleNamespace(to_gpu=to_gpu)
    )
    return {"pycuda": package, "pycuda.driver": driver_module}
