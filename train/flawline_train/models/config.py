"""Network configuration: one component name for each slot. The defaults are YOLOv8n."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import nn

from flawline.common.config import Settings
from flawline.errors import ConfigError

ACTIVATIONS: dict[str, type[nn.Module]] = {"silu": nn.SiLU, "relu": nn.ReLU}

Width = Annotated[int, Field(gt=0, multiple_of=8)]
Depth = Annotated[int, Field(ge=0)]


def check_choice(setting_name: str, name: str, choices: Collection[str]) -> str:
    """Return `name`, or raise ConfigError if it is not in `choices`."""
    if name not in choices:
        raise ConfigError(f"unknown {setting_name} {name!r}", hint=f"the choices are {', '.join(choices)}")
    return name


class NetworkConfig(Settings):
    widths: tuple[Width, Width, Width, Width, Width] = (16, 32, 64, 128, 256)  # at strides 2 to 32
    depths: tuple[Depth, Depth, Depth, Depth] = (1, 2, 2, 1)  # at strides 4 to 32
    activation: str = "silu"
    downsample: str = "conv"
    block: str = "c2f"
    attention: str = "none"
    neck: str = "pan"
    head: str = "decoupled"
    box_loss: str = "ciou"
    box_bins: PositiveInt = 16
    # For ADConv. At stride 2, an even dilation never reads an odd row or column, and misses a 1-pixel crack there.
    dilation: PositiveInt = 3

    @property
    def activation_class(self) -> type[nn.Module]:
        return ACTIVATIONS[self.activation]
