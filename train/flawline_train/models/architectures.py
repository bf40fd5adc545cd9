"""The named networks, and the rows of the papers' ablation tables, each a small difference from YOLOv8."""

from typing import Any

from flawline_train.models.config import NetworkConfig, check_choice

_SMALL_WIDTHS: dict[str, Any] = {"widths": (32, 64, 128, 256, 512)}
_AH_SLOTS: dict[str, Any] = {"downsample": "adconv", "attention": "ham"}
_F_SLOTS: dict[str, Any] = {"block": "faster"}
_FS_SLOTS: dict[str, Any] = {**_F_SLOTS, "downsample": "spdconv"}
_FSB_SLOTS: dict[str, Any] = {**_FS_SLOTS, "neck": "bifpn"}

ARCHITECTURES: dict[str, NetworkConfig] = {
    "yolov8n": NetworkConfig(),
    "yolov8s": NetworkConfig(**_SMALL_WIDTHS),
    "ahf": NetworkConfig(**_AH_SLOTS, box_loss="focal-eiou"),
    "fsnb": NetworkConfig(**_SMALL_WIDTHS, **_FSB_SLOTS, box_loss="nwd"),
    "fsnb-n": NetworkConfig(**_FSB_SLOTS, box_loss="nwd"),
    "swift": NetworkConfig(
        widths=(16, 32, 48, 80, 96),
        depths=(0, 1, 1, 1),
        activation="relu",
        block="residual",
        neck="top-down",
        head="shared",
    ),
}

# Ablation variants, which train, export and build like the architectures above.
VARIANTS: dict[str, NetworkConfig] = {
    **{
        f"yolov8n+{name}": NetworkConfig(downsample=name)
        for name in ("gsconv", "spdconv", "dyconv", "odconv", "adconv")
    },
    **{f"yolov8n+{name}": NetworkConfig(attention=name) for name in ("ca", "gam", "ema", "bam", "ham")},
    **{f"yolov8n+{name}": NetworkConfig(box_loss=name) for name in ("iou", "diou", "eiou", "alpha-iou", "focal-eiou")},
    "yolov8n+adconv+focal-eiou": NetworkConfig(downsample="adconv", box_loss="focal-eiou"),
    **{
        f"yolov8{scale}+{step}": NetworkConfig(**widths, **slots)
        for scale, widths in (("n", {}), ("s", _SMALL_WIDTHS))
        for step, slots in (("f", _F_SLOTS), ("fs", _FS_SLOTS), ("fsb", _FSB_SLOTS))
    },
}


def get_network_config(name: str) -> NetworkConfig:
    configs = ARCHITECTURES | VARIANTS
    return configs[check_choice("model", name, configs)]
