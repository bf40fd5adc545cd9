"""The model metadata that is stored in a checkpoint or bundle."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from flawline.errors import ModelError, format_validation_error

FORMAT_VERSION = 1

Precision = Literal["fp32", "fp16", "int8"]


def compute_full_scale(bit_depth: int) -> int:
    """Return the maximum pixel value at `bit_depth`."""
    return (1 << bit_depth) - 1


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class FrameProfile(_FrozenModel):
    """Statistics of the training frames. Ranges are (min, max); grey levels are fractions of full scale."""

    width: tuple[int, int]
    height: tuple[int, int]
    brightness: tuple[float, float]  # a frame's mean
    contrast: tuple[float, float]  # a frame's standard deviation
    scale: float  # input pixels for each frame pixel, the median over the training frames
    tiled: bool = False  # training used tiles at `scale`, not full frames resized to the input
    digests: str = ""  # space-separated hex digests of the training images, to distinguish them from new images


class Manifest(_FrozenModel):
    """A model's input format, classes and decoding parameters. The field names are keys of manifest.json."""

    format_version: int = FORMAT_VERSION
    architecture: str
    network: dict[str, Any] = {}  # the settings that rebuild the PyTorch network
    classes: list[str] = Field(min_length=1)
    input_size: tuple[PositiveInt, PositiveInt]  # width, height
    channels: Literal[1, 3]
    bit_depth: int = Field(default=8, ge=8, le=16)  # the network input is pixel / (2**bit_depth - 1)
    bit_depth_guessed: bool = False  # inferred from the maximum training pixel value, because none was specified
    strides: tuple[PositiveInt, ...] = (8, 16, 32)
    box_bins: int = Field(default=16, ge=1)  # 1 means that the head outputs distances, not their distributions
    thresholds: list[Annotated[float, Field(gt=0, lt=1)]]  # one for each class
    iou_threshold: float = Field(default=0.5, gt=0, le=1)  # 1 disables NMS
    max_detections: int = Field(default=300, ge=1)
    precision: Precision = "fp32"
    training_frames: FrameProfile | None = None

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.thresholds) != len(self.classes):
            raise ValueError(f"got {len(self.thresholds)} thresholds for {len(self.classes)} classes")
        return self

    @property
    def full_scale(self) -> int:
        return compute_full_scale(self.bit_depth)

    @property
    def trained_on_tiles(self) -> bool:
        return self.training_frames is not None and self.training_frames.tiled

    @classmethod
    def parse_json(cls, text: str | bytes, source: Path | str) -> Self:
        """Parse and validate JSON `text`, or raise a `ModelError` that names `source`."""
        try:
            values = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise ModelError(
                    f"format_version {values['format_version']} exceeds the supported maximum of {FORMAT_VERSION}",
                    path=source,
                    hint="upgrade flawline",
                )
            return cls.model_validate(values)
        except ValidationError as error:
            raise ModelError(f"invalid manifest: {format_validation_error(error)}", path=source) from error
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(
                f"the manifest is corrupt ({error})", path=source, hint="copy or export the model again"
            ) from error
