"""A bundle: the directory in which a model is deployed.

`manifest.json` lists every other file with its SHA-256, and is always written last.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from flawline.common.filesystem import make_temporary_sibling_path, write_file_atomically
from flawline.errors import ConfigError, ModelError, format_validation_error
from flawline.inference.golden import Golden
from flawline.inference.parity import Parity
from flawline.manifest import Manifest, Precision

MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.onnx"
BUNDLED_MODELS_DIRECTORY = Path(__file__).parents[1] / "models"
DEFAULT_MODEL = "magnetic-tile"


class EngineRecord(BaseModel):
    """The manifest's entry for one TensorRT engine. Unknown keys are preserved."""

    model_config = ConfigDict(frozen=True, extra="allow")

    file: str = ""  # relative to the bundle; `save_engines` sets it
    package: str  # "tensorrt" or "tensorrt_rtx"
    version: str
    gpus: list[str] = []  # target architectures, such as "sm_86"; empty means all that the package supports
    precision: Precision
    batch: int = 1
    plugin_layers: int = 0
    kernel_count: int | None = None  # launches per inference; None if the builder doesn't report its layers
    plugin_library: str | None = None  # set if the engine requires the C++ plugins
    parity: Parity | None = None  # None if the build did not run the parity check on a GPU


class BundleContents(BaseModel):
    """The keys of a bundle's manifest.json that are not part of the model's `Manifest`."""

    model_config = ConfigDict(frozen=True)

    files: dict[str, str]  # maps each relative path to its SHA-256
    engines: list[EngineRecord] = []
    calibration: dict[str, Any] | None = None  # the record of the threshold calibration

    @field_validator("files")
    @classmethod
    def _check_file_names(cls, files: dict[str, str]) -> dict[str, str]:
        for name in files:
            if PurePosixPath(name).is_absolute() or ".." in name or "\\" in name or ":" in name:
                raise ValueError(f"{name!r} is outside the bundle")
        if MODEL_FILE not in files:
            raise ValueError(f"{MODEL_FILE} is not listed")
        return files


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def list_bundled_model_names() -> list[str]:
    return sorted(path.parent.name for path in BUNDLED_MODELS_DIRECTORY.glob(f"*/{MANIFEST_FILE}"))


@dataclass(frozen=True)
class Bundle:
    """An immutable view of a bundle directory.

    Reading a bundle never writes to it. Methods that modify the directory return an updated `Bundle`.

    Attributes:
        path: The bundle directory.
        manifest: The model's classes, input format and thresholds.
        contents: The file checksums, engine records and calibration record.
        is_read_only: True for a bundle in the package or the cache, which must be copied before it is modified.
    """

    path: Path
    manifest: Manifest
    contents: BundleContents
    is_read_only: bool = False

    @classmethod
    def open_directory(cls, path: Path) -> Self:
        """Open the bundle directory `path`. `flawline.loading.open_model` also accepts other model formats."""
        manifest_path = path / MANIFEST_FILE
        try:
            text = manifest_path.read_bytes()
        except OSError as error:
            raise ModelError(
                str(error.strerror), path=manifest_path, hint="specify a directory written by `flawline export`"
            ) from error
        manifest = Manifest.parse_json(text, manifest_path)
        try:
            return cls(path, manifest, BundleContents.model_validate(json.loads(text)))
        except ValidationError as error:
            raise ModelError(
                format_validation_error(error), path=manifest_path, hint="copy or export the bundle again"
            ) from error

    @classmethod
    def write_directory(
        cls,
        path: Path,
        model: bytes,
        manifest: Manifest,
        frames: Sequence[np.ndarray],
        *,
        extra_files: Mapping[str, bytes] | None = None,
    ) -> "Bundle":
        """Write the serialized `model` and its FP32 outputs on golden `frames` (defective and good alternate)."""
        from flawline.bundles.reference import ReferenceModel

        check_destination(path)
        golden = Golden.from_reference(frames, ReferenceModel(model, manifest).compute_logits, manifest)
        files = {MODEL_FILE: model, **golden.to_files(), **(extra_files or {})}
        contents = BundleContents(files={name: compute_sha256(content) for name, content in files.items()})
        return cls(path, manifest, contents)._replace_directory(files)

    @property
    def checksum(self) -> str:
        """The SHA-256 of the model file."""
        return self.contents.files[MODEL_FILE]

    @property
    def engines(self) -> list[EngineRecord]:
        return self.contents.engines

    def read_verified_file(self, name: str = MODEL_FILE) -> bytes:
        """Return the content of the file `name` after verifying its checksum."""
        path = self.path / name
        hint = "copy the bundle again, or " + (
            f"run `flawline build {self.path}`" if name.endswith(".engine") else "export it again"
        )
        try:
            content = path.read_bytes()
        except OSError as error:
            raise ModelError(str(error.strerror), path=path, hint=hint) from error
        if compute_sha256(content) != self.contents.files.get(name):
            raise ModelError(
                "truncated or modified: its checksum does not match the manifest" if content else "empty",
                path=path,
                hint=hint,
            )
        return content

    def golden(self) -> Golden:
        """Load the golden frames and the FP32 reference outputs that the parity check uses.

        Returns:
            A `Golden` whose `frames` is a list of (height, width) or (height, width, 3) arrays.

        Raises:
            ModelError: If a golden file is missing or corrupt, or does not match the manifest.
        """
        names = [name for name in self.contents.files if name.startswith(Golden.DIRECTORY)]
        return Golden.from_files({name: self.read_verified_file(name) for name in names}, self.manifest, self.path)

    def copy_to_directory(self, path: Path) -> "Bundle":
        if path.exists() and path.samefile(self.path):
            return self
        check_destination(path)
        files = {name: self.read_verified_file(name) for name in self.contents.files}
        return Bundle(path, self.manifest, self.contents)._replace_directory(files)

    def save_thresholds(self, thresholds: Sequence[float], calibration: dict[str, Any] | None = None) -> "Bundle":
        """Store one threshold per class, and the JSON-serializable `calibration` record."""
        try:
            manifest = Manifest.model_validate({**self.manifest.model_dump(), "thresholds": list(thresholds)})
        except ValidationError as error:
            raise ConfigError(format_validation_error(error), path=self.path) from error
        with self._reload_for_update() as current_bundle:
            contents = current_bundle.contents.model_copy(update={"calibration": calibration})
            return Bundle(self.path, manifest, contents)._write_manifest()

    def save_engines(self, engines: Sequence[tuple[EngineRecord, bytes]]) -> "Bundle":
        """Replace the bundle's engines with these (record, serialized plan) pairs, preserving their order."""
        with self._reload_for_update() as current_bundle:
            previous_files = {record.file for record in current_bundle.engines} & set(current_bundle.contents.files)
            files = {
                name: digest for name, digest in current_bundle.contents.files.items() if name not in previous_files
            }
            records = []
            for record, plan in engines:
                digest = compute_sha256(plan)
                name = f"{record.precision}-{'plugins' if record.plugin_layers else 'native'}-{digest[:8]}.engine"
                write_file_atomically(self.path / name, plan)
                files[name] = digest
                records.append(record.model_copy(update={"file": name}))
            contents = current_bundle.contents.model_copy(update={"files": files, "engines": records})
            updated_bundle = replace(current_bundle, contents=contents)._write_manifest()
            for name in previous_files - set(files):
                (self.path / name).unlink(missing_ok=True)
            return updated_bundle

    @contextmanager
    def _reload_for_update(self) -> Iterator["Bundle"]:
        """Yield the bundle reloaded from disk, so that a long build does not overwrite a concurrent calibration."""
        if self.is_read_only:
            raise ConfigError("a packaged or cached bundle is read-only", path=self.path, hint="pass --out BUNDLE")
        current_bundle = Bundle.open_directory(self.path)
        if current_bundle.checksum != self.checksum:
            raise ModelError("the model was replaced by another process", path=self.path, hint="run the command again")
        try:
            yield current_bundle
        except OSError as error:
            raise ModelError(
                f"cannot be modified ({error.strerror})", path=self.path, hint="pass --out BUNDLE"
            ) from error

    def _write_manifest(self) -> "Bundle":
        manifest_values = self.manifest.model_dump(mode="json") | self.contents.model_dump(mode="json")
        write_file_atomically(
            self.path / MANIFEST_FILE, json.dumps(manifest_values, indent=2, ensure_ascii=False).encode() + b"\n"
        )
        return self

    def _replace_directory(self, files: Mapping[str, bytes]) -> "Bundle":
        target = self.path.resolve()
        staging_path, backup_path = make_temporary_sibling_path(target), make_temporary_sibling_path(target)
        try:
            staging_path.mkdir(parents=True)
            if (target / MANIFEST_FILE).exists():
                _copy_user_files(Bundle.open_directory(target), staging_path)
            for name, content in files.items():
                (staging_path / name).parent.mkdir(parents=True, exist_ok=True)
                write_file_atomically(staging_path / name, content)
            replace(self, path=staging_path)._write_manifest()
            if target.exists():
                target.rename(backup_path)
            try:
                staging_path.rename(target)
            except BaseException:
                if backup_path.exists():
                    backup_path.rename(target)
                raise
        except OSError as error:
            raise ModelError(
                f"cannot be written ({error.strerror})", path=self.path, hint="specify another directory"
            ) from error
        finally:
            shutil.rmtree(staging_path, ignore_errors=True)
        shutil.rmtree(backup_path, ignore_errors=True)
        return self


def check_destination(path: Path) -> None:
    """Raise `ConfigError` unless `path` is absent, an empty directory or a bundle. Call it before slow work."""
    if path.is_dir() and path.samefile(Path.cwd()):
        raise ConfigError(
            "cannot replace the working directory with a bundle", path=path, hint="specify a new directory"
        )
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        try:
            Bundle.open_directory(path)
        except ModelError as error:
            raise ConfigError(
                "exists and is not a bundle", path=path, hint="specify a new or empty directory"
            ) from error


def _copy_user_files(bundle: Bundle, destination: Path) -> None:
    """Copy the files that the manifest does not list, such as rules and notes."""
    bundle_files = {bundle.path / name for name in [MANIFEST_FILE, *bundle.contents.files]}
    shutil.copytree(
        bundle.path,
        destination,
        symlinks=True,
        ignore=lambda parent, names: [name for name in names if Path(parent, name) in bundle_files],
        dirs_exist_ok=True,
    )
