"""Fixtures that several packages' tests share. The slow ones are built once for all xdist workers."""

import os
from pathlib import Path

import pytest
from filelock import FileLock


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(shared_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAWLINE_CACHE", str(shared_directory / "cache"))
        yield


@pytest.fixture
def cli(capfd):
    from support.cli import CommandRunner

    return CommandRunner(capfd)


@pytest.fixture(scope="session")
def get_or_build_fixture(shared_directory):
    """Return a function of `(name, build)` that returns a path written by `build(path)`. Do not modify it."""
    # Set FLAWLINE_TEST_FIXTURES to keep fixtures between runs.
    fixture_directory = Path(os.environ.get("FLAWLINE_TEST_FIXTURES", shared_directory))

    def get_or_build_path(name, build):
        path = fixture_directory / name
        with FileLock(f"{path}.lock"):
            if not path.exists():
                build(path)
        return path

    return get_or_build_path


@pytest.fixture(scope="session")
def real_data():
    if "FLAWLINE_DATA" not in os.environ:
        pytest.skip("FLAWLINE_DATA is not set to the directory of public data sets")
    return Path(os.environ["FLAWLINE_DATA"])


@pytest.fixture(scope="session")
def simulated_data(get_or_build_fixture):
    """A YOLO data set of 150 grey 128x128 parts."""
    from flawline_train.data.augmentation.simulation import write_simulated_dataset

    return get_or_build_fixture("simulated", lambda path: write_simulated_dataset(path, 150))


@pytest.fixture(scope="session")
def trained_checkpoint(get_or_build_fixture, simulated_data):
    """A `swift` checkpoint that detects the simulated defects, at 128x128."""

    def train_model(path):
        from flawline_train.data.loader import load_dataset
        from flawline_train.training.recipe import Recipe
        from flawline_train.training.trainer import Trainer

        Trainer(load_dataset(simulated_data), Recipe(model="swift", size=128, epochs=25), path).run_training()

    return get_or_build_fixture("trained", train_model) / "model.safetensors"


@pytest.fixture(scope="session")
def trained_bundle(get_or_build_fixture, trained_checkpoint):
    """`trained_checkpoint`, exported with the defaults."""
    from flawline_export.bundling import export_model

    return get_or_build_fixture("bundle", lambda path: export_model(trained_checkpoint, path))
