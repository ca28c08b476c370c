"""Markdown tables, and the row that describes one option."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", "&#124;") for c in cells) + " |"

    lines = [line(row) for row in rows]
    return "\n".join([line(headings), "|---" * len(headings) + "|", *lines]) if lines else ""


def option_row(label: str, field: FieldInfo, default: Any) -> tuple[str, str, str]:
    """The description, with any allowed values that it does not name itself."""
    if not (meaning := field.description):
        raise ValueError(f"The option {label} needs a docstring.")
    choices = [show(value) for value in _literals(field.annotation)]
    if not all(choice in meaning for choice in choices):
        meaning += f" The choices are {listed(choices)}."
    return label, "" if field.is_required() and not default else show(default), meaning


def show(value: Any) -> str:
    if isinstance(value, tuple | list) and not value:
        return "empty"
    return f"`{typed(value)}`" if value != "" else "empty"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def typed(value: Any) -> str:
    """As on the command line."""
    if isinstance(value, tuple | list):
        return ",".join(map(typed, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def _literals(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for argument in get_args(annotation):
            yield from _literals(argument)
