import pytest

from flawline import Detector


@pytest.fixture
def bundle_factory(tmp_path_factory):
    from support.stub_model import write_stub_bundle

    return lambda **overrides: write_stub_bundle(tmp_path_factory.mktemp("stub") / "bundle", **overrides)


@pytest.fixture
def bundle(bundle_factory):
    return bundle_factory()


@pytest.fixture
def detector_factory(bundle_factory):
    """A function that creates a CPU detector for a stub bundle. `overrides` are manifest fields."""
    detectors = []

    def create_detector(fit=None, rules=None, **overrides):
        detectors.append(Detector(bundle_factory(**overrides), "cpu", fit=fit, rules=rules))
        return detectors[-1]

    yield create_detector
    for detector in detectors:
        detector.close()


@pytest.fixture
def detector(detector_factory):
    return detector_factory()
