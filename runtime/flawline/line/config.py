"""The TOML file of `flawline line`."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, create_model, model_validator

from flawline.bundles.bundle import list_bundled_model_names
from flawline.common.config import Settings, check_settings, read_toml
from flawline.line.core.id_sequence import MAX_REGISTER_VALUE
from flawline.line.settings import Milliseconds, NonEmptyString, StationSettings
from flawline.line.sources import SOURCE_SETTINGS_CLASSES
from flawline.line.sources.base import SourceSettings

PLC_ID_SETTINGS = {"first_id": 1, "last_id": MAX_REGISTER_VALUE}


class ModbusSettings(Settings):
    host: NonEmptyString
    port: int = Field(502, ge=1, le=65535, strict=True)
    unit: int = Field(1, ge=0, le=255, strict=True)
    address: int = Field(0, ge=0, le=65500, strict=True)
    poll_ms: Milliseconds = 2
    timeout_ms: Milliseconds = 1000

    @property
    def timeout(self) -> float:
        return self.timeout_ms / 1000


class MetricsSettings(Settings):
    host: NonEmptyString = "127.0.0.1"
    port: int = Field(9464, ge=0, le=65535, strict=True)


class LineSettings(StationSettings):
    """`read_config` adds an optional table for each entry of `SOURCE_SETTINGS_CLASSES`."""

    model: NonEmptyString
    modbus: ModbusSettings | None = None
    metrics: MetricsSettings | None = None

    @property
    def source(self) -> SourceSettings:
        return next(filter(None, (getattr(self, name) for name in SOURCE_SETTINGS_CLASSES)))

    @model_validator(mode="after")
    def _check_tables(self) -> Self:
        if sum(getattr(self, name) is not None for name in SOURCE_SETTINGS_CLASSES) != 1:
            table_names = ", ".join(f"[{name}]" for name in SOURCE_SETTINGS_CLASSES)
            raise ValueError(f"specify exactly one source table: {table_names}")
        id_keys = self.model_fields_set & PLC_ID_SETTINGS.keys()
        if self.modbus and any(getattr(self, key) != PLC_ID_SETTINGS[key] for key in id_keys):
            raise ValueError(f"first_id, last_id: with [modbus], ids are 1 to {MAX_REGISTER_VALUE}; remove both keys")
        if self.modbus:
            self.source.check_plc_compatibility(self)
        return self


def read_config(path: Path) -> LineSettings:
    """Read and validate a config file. Relative paths in it are resolved against its directory."""
    values = read_toml(path)
    path_keys = [(values, "rules"), (values, "golden"), (values.get("records"), "folder")]
    path_keys += [(values.get(name), "path") for name in SOURCE_SETTINGS_CLASSES]
    if values.get("model") not in list_bundled_model_names():
        path_keys.append((values, "model"))
    for table, key in path_keys:
        if isinstance(table, dict) and isinstance(table.get(key), str) and table[key]:
            table[key] = str(path.parent / Path(table[key]).expanduser())
    source_fields: dict[str, Any] = {
        name: (settings_class | None, None) for name, settings_class in SOURCE_SETTINGS_CLASSES.items()
    }
    settings = check_settings(create_model("Line", __base__=LineSettings, **source_fields), values, path)
    return settings.model_copy(update=PLC_ID_SETTINGS) if settings.modbus else settings
