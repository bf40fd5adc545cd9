import pytest

pytest.importorskip("cupy")

from flawline import Detector
from flawline.backends.cuda.backend import GpuBackend
from support.emulation.device import EmulatedDevice
from support.stub_engine import StubEngine, make_stub_manifest


@pytest.fixture
def device():
    with EmulatedDevice(device_count=2).patch_cuda_bindings() as device:
        yield device


@pytest.fixture
def detector_factory(device):
    """A factory for detectors with a real `GpuBackend`. `engine` is a stub, which `configure_engine` may modify."""
    detectors = []

    def open_detector(manifest=None, batch_size=1, device_index=0, configure_engine=lambda engine: None, **options):
        manifest = manifest or make_stub_manifest()
        engine = StubEngine(device, manifest, batch_size)
        configure_engine(engine)
        detectors.append(Detector.from_backend(GpuBackend(lambda: engine, manifest, device_index), manifest, **options))
        detectors[-1].engine = engine
        return detectors[-1]

    yield open_detector
    for detector in detectors:
        detector.close()
