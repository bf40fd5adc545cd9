"""Reading TOML config files, and validating them with pydantic models."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from flawline.errors import ConfigError, format_validation_error


class Settings(BaseModel):
    """A frozen model whose error for an unknown key lists the valid keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_known_keys(cls, values: Any) -> Any:
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        if isinstance(values, dict) and (unknown_keys := [key for key in values if key not in valid_keys]):
            raise ValueError(f"unknown key {unknown_keys[0]!r}; the keys are {', '.join(valid_keys)}")
        return values


def read_toml(path: Path) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{error.strerror}", path=path) from error
    except UnicodeDecodeError as error:
        raise ConfigError("not UTF-8 text", path=path, hint="save it as UTF-8") from error
    except tomli.TOMLDecodeError as error:
        raise ConfigError(f"not valid TOML: {error}", path=path) from error


def check_settings[SettingsT: Settings](
    model: type[SettingsT], values: dict[str, Any], source: Path | str
) -> SettingsT:
    """Validate `values` as `model`, or raise a `ConfigError` that names `source`, their file or other origin."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise ConfigError(format_validation_error(error), path=source) from error
