"""From an option file's bytes to its keys and values."""

import codecs
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from jaxtrain.errors import UsageError

_MOST_BYTES, _MOST_VALUES, _MOST_LEVELS = 2**20, 100_000, 32


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node)  # before merge keys copy what their aliases stand for
        return super().construct_document(node)


class _StrictLoader(_Loader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML lets the last of two equal keys win, in silence."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"'{key.value}' is set a second time"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text, and a run named 2024-05-01 as a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _parse_yaml(text: str, repeats: bool) -> Any:
    try:
        text = text.replace(":\N{NO-BREAK SPACE}", ": ")  # from a web page
        return yaml.load(text, _Loader if repeats else _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def _parse_json(text: str, repeats: bool) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"'{twice[0]}' is set a second time")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=dict if repeats else once_each)


PARSERS: dict[str, Callable[[str, bool], Any]] = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".toml": lambda text, _: tomllib.loads(text),
    ".json": _parse_json,
}


def parse(path: Path, *, repeats: bool = False) -> dict[str, Any]:
    """With `repeats`, a key may be set again, and its last value counts."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise ValueError("it is larger than 1 MiB")
        values = PARSERS.get(path.suffix.lower(), _parse_yaml)(_decode(content), repeats)
        _check_size(values)
    except OSError as error:
        raise UsageError(f"Cannot read '{path}': {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read '{path}': {error}. Correct the file.") from None
    if not isinstance(values, dict) or not values:
        raise UsageError(f"'{path}' holds no options. Write one a line, as in 'epochs: 50'.")
    return {str(key): value for key, value in values.items()}


def _check_size(root: Any) -> None:
    """Of values or of YAML's nodes. An alias counts in full wherever it is used."""
    level, count = [root], 0
    for _ in range(_MOST_LEVELS):
        below: list[Any] = []
        for item in level:
            below += _children(item)
            if count + len(below) > _MOST_VALUES:
                raise ValueError(f"it has over {_MOST_VALUES:,} values, aliases included")
        level, count = below, count + len(below)
    if level:
        raise ValueError(f"it is nested over {_MOST_LEVELS} levels deep")


def _children(item: Any) -> list[Any]:
    if isinstance(item, yaml.MappingNode):
        return [node for pair in item.value for node in pair]
    if isinstance(item, yaml.SequenceNode):
        return item.value
    return list(item.values()) if isinstance(item, dict) else item if isinstance(item, list) else []


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:  # what Windows editors wrote for years
        return data.decode("cp1252")
