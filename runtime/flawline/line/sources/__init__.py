"""The frame sources of `flawline line`.

Each module except `base` is a source. The module name is its config table's name, and `SETTINGS_CLASS` validates it.
"""

import importlib
import pkgutil

from flawline.line.sources.base import SourceSettings

SOURCE_SETTINGS_CLASSES: dict[str, type[SourceSettings]] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").SETTINGS_CLASS
    for module in pkgutil.iter_modules(__path__)
    if module.name != "base"
}
