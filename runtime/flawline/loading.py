"""Resolving a MODEL argument to a bundle."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from flawline.bundles.bundle import BUNDLED_MODELS_DIRECTORY, MANIFEST_FILE, Bundle, list_bundled_model_names
from flawline.errors import ConfigError, ModelError
from flawline.images import list_images, read_image
from flawline_kernels.cache import CacheEntry

ModelSource = Bundle | str | os.PathLike[str]

CHECKPOINT_FILE = "model.safetensors"
MAX_GOLDEN_FRAMES = 8


def open_model(model: ModelSource, golden: str | os.PathLike[str] | None = None) -> Bundle:
    """Open a model as a bundle. A checkpoint or an ONNX file is converted once, and the bundle is cached.

    Args:
        model: A bundle or its directory, a bundled model's name, a checkpoint or an Ultralytics ONNX file.
        golden: For an ONNX file only, a directory of typical good and defective images. At most 8 of them become
            the golden frames.

    Returns:
        The bundle.

    Raises:
        ModelError: The model is missing, corrupt or in an unsupported format.
        ConfigError: `model` has the wrong type, or `golden` is missing or empty for an ONNX file, or is specified for
            another type of model.
        FrameError: The `golden` directory or one of its images can't be read.
        MissingExtraError: `model` is a checkpoint, and the `export` extra is not installed.
    """
    path = model.path if isinstance(model, Bundle) else locate_model(model)
    if is_onnx_file(path):
        return _open_onnx_file(path, golden)
    if golden is not None:
        raise ConfigError("has its own golden frames", path=path, hint="specify golden only for an ONNX file")
    if isinstance(model, Bundle):
        return model
    if path.is_dir():
        return replace(Bundle.open_directory(path), is_read_only=is_bundled_model(path))
    return _get_or_build_bundle([path], lambda output_directory: _export_checkpoint(path, output_directory))


def is_onnx_file(path: Path) -> bool:
    """Return True if `path`, from `locate_model`, is a standalone ONNX file."""
    return path.suffix.lower() == ".onnx" and path.is_file()


def is_bundled_model(path: Path) -> bool:
    """Return True if `path`, from `locate_model`, is a bundle that is installed with the package."""
    return path.resolve().parent == BUNDLED_MODELS_DIRECTORY.resolve()


def locate_model(model: str | os.PathLike[str]) -> Path:
    """Return the path of the bundle directory, checkpoint or standalone ONNX file that `model` refers to."""
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(f"model must be a path or a bundled model's name, got {type(model).__name__}")
    path = Path(model).expanduser()
    if (path / MANIFEST_FILE).exists():
        return path
    if (path / CHECKPOINT_FILE).exists():
        return path / CHECKPOINT_FILE
    if str(model) in list_bundled_model_names():  # takes precedence over a data set directory of the same name
        return BUNDLED_MODELS_DIRECTORY / str(model)
    suffix = path.suffix.lower()
    if not path.exists():
        names = ", ".join(list_bundled_model_names())
        raise ModelError(
            "no such file or directory",
            path=model,
            hint=f"specify a bundle, a checkpoint, an ONNX file, or a bundled model ({names})",
        )
    if suffix in (".pt", ".pth"):
        raise ModelError(
            "pickled models are not loaded, because they can run arbitrary code",
            path=path,
            hint=f"run `yolo export model={path} format=onnx` and specify the ONNX file",
        )
    if path.is_dir():
        raise ModelError(f"has no {MANIFEST_FILE}", path=path, hint="specify a directory written by `flawline export`")
    if (path.parent / MANIFEST_FILE).exists():
        bundle = (
            Bundle.open_directory(path.parent) if suffix in (".json", ".engine") or path.name == "model.onnx" else None
        )
        if bundle and path.name in (MANIFEST_FILE, *bundle.contents.files):
            return path.parent
    if suffix not in (".onnx", ".safetensors"):
        raise ModelError(
            "not a model", path=path, hint="specify a bundle directory, a .safetensors checkpoint or an .onnx file"
        )
    return path


def _open_onnx_file(path: Path, golden: str | os.PathLike[str] | None) -> Bundle:
    if golden is None:
        raise ConfigError(
            "an ONNX file has no golden frames for the parity check",
            path=path,
            hint="specify a directory of typical good and defective images with --golden DIR or golden=DIR",
        )
    image_paths = list_images(Path(golden))
    if not image_paths:
        raise ConfigError("contains no images", path=golden, hint="add a few typical good and defective images")
    image_paths = image_paths[:: -(-len(image_paths) // MAX_GOLDEN_FRAMES)]

    def write_bundle(output_directory: Path) -> None:
        from flawline.bundles.ultralytics_import import import_ultralytics_model

        model, manifest = import_ultralytics_model(path)
        Bundle.write_directory(
            output_directory, model.SerializeToString(), manifest, list(map(read_image, image_paths))
        )

    return _get_or_build_bundle([path, *image_paths], write_bundle)


def _export_checkpoint(path: Path, output_directory: Path) -> None:
    from importlib import metadata

    metadata.entry_points(group="flawline.converters")["checkpoint"].load()(path, output_directory)


def _get_or_build_bundle(source_paths: Sequence[Path], write_bundle: Callable[[Path], None]) -> Bundle:
    """Return the bundle cached for the content of `source_paths`. On a miss, call `write_bundle(directory)` first."""
    try:
        entry = CacheEntry("bundles", map(Path.read_bytes, source_paths))
    except OSError as error:
        raise ModelError(error.strerror or str(error), path=error.filename) from error
    return replace(
        Bundle.open_directory(entry.get_or_build_directory(write_bundle, _is_valid_bundle)), is_read_only=True
    )


def _is_valid_bundle(path: Path) -> bool:
    try:
        bundle = Bundle.open_directory(path)
        return all(map(bundle.read_verified_file, bundle.contents.files))
    except ModelError:
        return False
