"""Generate docs/api.md from the Google-style docstrings of the public names. Run: python docs/generate_api.py"""

import enum
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import flawline
import flawline.errors
import flawline.line

PAGE_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

Look up flawline's public Python classes, functions and exceptions here. [Runtime](runtime.md) and [Line](line.md)
explain how to use them. Import them from these three modules:

```python
from flawline import Detector
from flawline.errors import BackendError
from flawline.line import Station
```

This page is generated from docstrings. To change it, edit the docstring and run `python docs/generate_api.py`."""

# Listed explicitly, because these classes also have members that only flawline's own modules may call.
PUBLIC_MEMBERS = {
    "Detector": ("__call__", "submit", "stream", "batch", "lend", "close"),
    "Result": ("detections",),
    "Cause": ("code",),
    "Inspection": ("verdict", "reason", "as_dict"),
    "Part": ("wait",),
    "Station": ("trigger", "push", "fault", "reload", "close", "ready", "failure"),
}
# The classes that users instantiate. The constructors of the others are not shown.
PUBLIC_CONSTRUCTORS = ("Detector", "RawFrame", "Rules", "Station")
LIST_SECTIONS = ("Args", "Attributes", "Raises")
SECTION_PATTERN = re.compile(r"(?m)^([A-Z][a-z]+):\n((?:\n* {4}.*\n?)+)")


def render_page() -> str:
    """Return the Markdown of docs/api.md."""
    error_names = [
        name
        for name, value in vars(flawline.errors).items()
        if inspect.isclass(value) and issubclass(value, flawline.FlawlineError) and name not in flawline.__all__
    ]
    paragraphs = [
        INTRODUCTION,
        *render_module(flawline, flawline.__all__),
        *render_module(flawline.line, flawline.line.__all__),
        *render_module(flawline.errors, error_names),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def render_module(module: ModuleType, names: list[str]) -> Iterator[str]:
    yield f"## `{module.__name__}`"
    for name in names:
        value = getattr(module, name)
        yield f"### `{name}`"
        if inspect.isfunction(value) or name in PUBLIC_CONSTRUCTORS:
            yield format_signature(name, value)
        elif issubclass(value, Exception):
            yield f"A subclass of `{value.__bases__[0].__name__}`."
        yield render_docstring(value.__doc__)
        if isinstance(value, enum.EnumType):
            members: list[enum.Enum] = list(value)
            yield "**Members:** " + ", ".join(f"`{member.name} = {member.value!r}`" for member in members)
        for member_name in PUBLIC_MEMBERS.get(name, ()):
            member = getattr(value, member_name)
            yield f"#### `{name}.{member_name}`"
            yield format_signature(member_name, member) if callable(member) else "A read-only property."
            yield render_docstring(member.__doc__)


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """Format a signature without `self` or annotations, which name private types and vary with the Python version."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    signature = str(inspect.Signature(parameters)).replace("<factory>", "...")
    signature = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", signature)  # a class as a default value
    signature = re.sub(r"<(\w+\.\w+): [^>]+>", r"\1", signature)  # an enum member as a default value
    return f"`{name}{signature}`"


def render_docstring(docstring: str | None) -> str:
    """Convert the sections of a Google-style docstring to Markdown. Other text is unchanged."""
    return SECTION_PATTERN.sub(render_section, inspect.cleandoc(docstring or "")).strip()


def render_section(section: re.Match[str]) -> str:
    title, body = section[1], textwrap.dedent(section[2]).strip()
    if title not in LIST_SECTIONS:
        return f"**{title}:** {body}\n"
    entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body)]
    items = "".join(f"- `{name}`: {description}\n" for name, _, description in entries)
    return f"**{'Arguments' if title == 'Args' else title}:**\n\n{items}"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
