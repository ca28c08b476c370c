"""The page of the Python API, from the signatures and docstrings of the public names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import jaxtrain

_INTRODUCTION = """\
# Python API

These are all the public names. The submodules of `jaxtrain` and `parity` are private, and may
change in any release."""

_ORDER = (
    "train load_config default_config load Run create_model list_models from_torch state_dict "
    "load_state_dict Probe Callback Progress Task Settings Update ParamGroup"
)
_WIDTH = 88


def blocks() -> Iterator[str]:
    yield _INTRODUCTION
    loader = griffe.GriffeLoader(search_paths=[Path(jaxtrain.__file__).parents[1]])
    packages = {name: loader.load(name) for name in ("jaxtrain", "parity")}
    names = [f"jaxtrain.{name}" for name in dict.fromkeys([*_ORDER.split(), *jaxtrain.__all__])]
    for name in [*names, "parity.compare"]:
        package, _, attribute = name.partition(".")
        found = packages[package][attribute]
        if not found.docstring:
            raise ValueError(f"{name} needs a docstring.")
        yield f"## `{name}`"
        if found.is_function:
            yield _signature(name, found)
        yield from _docstring(found)
        if found.is_class and attribute != "Settings":  # which has a page of its own
            yield from _members(attribute, found)


def _members(owner: str, found: Any) -> Iterator[str]:
    members = [m for name, m in found.members.items() if m.docstring and not name.startswith("_")]
    yield "\n".join(
        f"- `{m.name}`: {_one_line(m.docstring.value)}" for m in members if m.is_attribute
    )
    for member in members:
        if member.is_function:
            yield f"### `{owner}.{member.name}`"
            yield _signature(member.name, member)
            yield from _docstring(member)


def _signature(name: str, function: Any) -> str:
    parts: list[str] = []
    for p in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(p.kind.value, "")
        if p.kind.value == "keyword-only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if p.name not in ("self", "cls"):
            parts.append(f"{stars}{p.name}" + (f"={p.default}" if p.default and not stars else ""))
    line = f"{name}({', '.join(parts)})"
    if len(line) > _WIDTH:
        line = "\n".join([f"{name}(", *(f"    {part}," for part in parts), ")"])
    return f"```python\n{line}\n```"


def _docstring(found: Any) -> Iterator[str]:
    for section in found.docstring.parse("google", warnings=False, returns_multiple_items=False):
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters" | "attributes":
                yield "\n".join(f"- `{p.name}`: {_one_line(p.description)}" for p in section.value)
            case "returns":
                yield f"**Returns:** {_one_line(section.value[0].description)}"
            case "raises":
                yield "**Raises:**"
                yield "\n".join(
                    f"- `{e.annotation}`: {_one_line(e.description)}" for e in section.value
                )
            case other:
                raise ValueError(f"The docstring of {found.name} has a section of kind {other}.")


def _one_line(text: str) -> str:
    return " ".join(text.split())
