"""The settings that, with the dataset, determine a training run's result."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from flawline.common.config import Settings, check_settings, read_toml
from flawline.imaging.geometry import Size, parse_size
from flawline_train.data.augmentation.transforms import AugmentationConfig, Probability
from flawline_train.data.dataset import MAX_DEFAULT_INPUT_SIZE, Dataset, compute_default_input_size
from flawline_train.models import NetworkConfig, get_network_config
from flawline_train.models.config import check_choice
from flawline_train.models.network import check_config

_PRESET_DIRECTORY = Path(__file__).with_name("recipes")


class Recipe(Settings):
    """Training settings. The fields are the keys of a recipe file."""

    model: str = "ahf"
    network: dict[str, Any] = Field(default_factory=dict)  # overrides of the model's NetworkConfig
    size: int | str | None = None  # if None, the frames' size and aspect ratio, up to 640
    tile_scale: PositiveFloat | None = None  # input pixels per frame pixel; if None, full frames are resized
    epochs: PositiveInt = 100
    batch: PositiveInt = 16  # per device
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    learning_rate: PositiveFloat = 0.006
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 0.05
    good_share: Annotated[float, Field(ge=0, lt=1)] = 0.35  # fraction of samples, before synthesis
    calm_share: Probability = 0.15  # final fraction of the epochs, with no mosaic, mixup or crop
    crop: Annotated[float, Field(gt=0, le=1)] = 0.67  # fraction of the input's edge lengths, before calm_share
    teacher: str | None = None  # a checkpoint path or "imagenet", for feature distillation
    augment: AugmentationConfig = AugmentationConfig()
    seed: NonNegativeInt = 0

    @property
    def input_size(self) -> Size:
        return parse_size(str(self.size or MAX_DEFAULT_INPUT_SIZE))

    def resolve_size(self, dataset: Dataset) -> Self:
        """Return a recipe whose `size` matches the training frames, unless `size` or `tile_scale` is set."""
        if self.size or self.tile_scale:
            return self
        return self.model_copy(update={"size": "{}x{}".format(*compute_default_input_size(dataset.train))})

    @property
    def config(self) -> NetworkConfig:
        values = get_network_config(self.model).model_dump() | self.network
        return check_config(check_settings(NetworkConfig, values, "the recipe's [network]"))


def list_presets() -> list[str]:
    return sorted(path.stem for path in _PRESET_DIRECTORY.glob("*.toml"))


def load_recipe(source: str | None, **overrides: Any) -> Recipe:
    """Load the TOML file or preset named `source`, and apply the `overrides` that are not None."""
    values: dict[str, Any] = {}
    if source is not None:
        is_file = source.lower().endswith(".toml") or Path(source).is_file()
        values = read_toml(
            Path(source) if is_file else _PRESET_DIRECTORY / f"{check_choice('recipe', source, list_presets())}.toml"
        )
    values |= {key: value for key, value in overrides.items() if value is not None}
    recipe = check_settings(Recipe, values, source or "the options")
    _ = recipe.config, recipe.input_size  # validate both before any data is read
    return recipe
