"""YOLOv8 with typed slots. To add a component, define it in its slot's module and add it to the registry there."""

from flawline_train.models.architectures import ARCHITECTURES, VARIANTS, get_network_config
from flawline_train.models.config import NetworkConfig
from flawline_train.models.network import SLOTS, STRIDES, Network, build_network, measure_complexity

__all__ = [
    "ARCHITECTURES",
    "SLOTS",
    "STRIDES",
    "VARIANTS",
    "Network",
    "NetworkConfig",
    "build_network",
    "get_network_config",
    "measure_complexity",
]
