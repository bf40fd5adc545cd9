"""A stub engine for the emulated device that detects bright specks, and stub GPU arrays to use as its input."""

import ctypes

import numpy as np
from cupy.cuda import runtime

from flawline.imaging.frames import convert_to_network_input
from flawline.imaging.geometry import Letterbox
from flawline.inference.golden import Golden
from flawline.manifest import Manifest


def make_stub_manifest(channels=1, **overrides):
    defaults = {"classes": ["speck"], "thresholds": [0.5], "input_size": (64, 32), "strides": (8,), "box_bins": 1}
    return Manifest(architecture="stub", channels=channels, **defaults | overrides)


def compute_stub_logits(image):
    """Return logits with a detection for each 8x8 cell whose first channel (red or grey) exceeds 0.75."""
    _, height, width = image.shape
    peaks = image[0].astype(np.float32).reshape(height // 8, 8, width // 8, 8).max((1, 3)).reshape(-1, 1)
    return np.full((len(peaks), 4), 0.5, np.float32), 8 * (peaks - 0.75)


def make_part_frame(*specks, size=(64, 32), seed=0):
    """Return a grey frame with a bright speck in each (x, y) cell of `specks`. A dark mark makes it non-blank."""
    frame = np.random.default_rng(seed).integers(98, 103, size[::-1], np.uint8)
    frame[8:16, 20:28] = 20
    for x, y in specks:
        frame[8 * y + 2 : 8 * y + 6, 8 * x + 2 : 8 * x + 6] = 255
    return frame


def get_speck_boxes(*specks):
    return [[8 * x, 8 * y, 8 * x + 8, 8 * y + 8] for x, y in specks]


def record_stub_golden(manifest):
    def run_reference(pixels):
        return compute_stub_logits(
            convert_to_network_input(
                Letterbox.from_sizes((64, 32), manifest.input_size).resize_and_pad(pixels, 255), 255
            )
        )

    return Golden.from_reference(
        [make_part_frame((1, 2)), make_part_frame(), make_part_frame((5, 0))], run_reference, manifest
    )


class StubEngine:
    """`before_enqueue(stream)` may raise, or return True to enqueue nothing.

    `before_run()` runs on the emulated device, and may return True to write no output.
    """

    name, precision = "stub", "fp16"
    input_dtype = output_dtype = np.dtype(np.float16)

    def __init__(self, device, manifest, batch_size=1):
        (width, height), self.device = manifest.input_size, device
        self.input_shape = batch_size, manifest.channels, height, width
        self.output_shapes = (batch_size, width * height // 64, 4), (batch_size, width * height // 64, 1)
        self.before_enqueue, self.before_run = lambda stream: None, lambda: None
        self.compute_logits = compute_stub_logits
        self.executor_count, self.inference_count, self.closed = 0, 0, False

    def create_executor(self):
        self.executor_count += 1
        return StubExecutor(self)

    def close(self):
        assert not self.executor_count
        self.closed = True


class StubExecutor:
    def __init__(self, engine):
        self.engine = engine

    def enqueue(self, stream, images, box_logits, class_logits):
        engine, view_memory = self.engine, self.engine.device.view_memory

        def run_network():
            engine.inference_count += 1
            if engine.before_run():
                return
            box_output, class_output = map(
                view_memory, (box_logits, class_logits), engine.output_shapes, [np.float16] * 2
            )
            for index, image in enumerate(view_memory(images, engine.input_shape, np.float16)):
                box_output[index], class_output[index] = engine.compute_logits(image)

        if not engine.before_enqueue(stream):
            engine.device.enqueue_work(stream, run_network)

    def close(self):
        self.engine.executor_count -= 1


class PendingArray:
    """A view of a frame that another library is still writing, on `stream`, in the current context."""

    def __init__(self, device, frame, stream, make_view=lambda array: array):
        self.stream, self.device_index = stream, runtime.getDevice()
        base_array = device.view_memory(runtime.malloc(frame.nbytes), frame.shape, frame.dtype)
        device.enqueue_work(stream, lambda: np.copyto(base_array, frame))
        self.array = make_view(base_array)


class InterfaceArray(PendingArray):
    """Emulates a Numba array, or, with `exports_stream = False`, a PyCUDA array."""

    exports_stream = True

    @property
    def __cuda_array_interface__(self):
        return self.array.__array_interface__ | {"stream": self.stream if self.exports_stream else None}


class DLPackArray(PendingArray):
    """Emulates a torch tensor. NumPy creates the capsule."""

    def __dlpack_device__(self):
        return 2, self.device_index

    def __dlpack__(self, *, stream):
        event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        runtime.eventRecord(event, self.stream)
        runtime.streamWaitEvent(stream, event)
        runtime.eventDestroy(event)
        return self.array.__dlpack__()


class CupyArray(DLPackArray):
    """CuPy 14 divides strides by the element size as unsigned numbers."""

    def __dlpack__(self, *, stream):
        from flawline.backends.cuda.arrays import _get_capsule_pointer

        capsule = super().__dlpack__(stream=stream)
        strides = _get_capsule_pointer(capsule, b"dltensor").contents.strides
        for axis, stride in enumerate(self.array.strides if strides else ()):
            strides[axis] = ctypes.c_int64(ctypes.c_uint64(stride).value // self.array.itemsize).value
        return capsule
