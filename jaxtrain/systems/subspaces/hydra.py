"""Hydra's `defaults`: a list of the other YAML files that a file is composed from.

OmegaConf does not read that list. Hydra does, but keeps its state in a process-wide singleton,
imports the search paths and plugins that a file names, and reads files past our limits on size.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.config.syntax import MOST_LEVELS, Reader, is_yaml
from jaxtrain.errors import UsageError
from jaxtrain.schema import merge

_SELF = "_self_"
_HEADER = re.compile(r"\s*#\s*@package[ \t]+([\w.]+)")

Keys = tuple[str, ...]


def compose(path: Path) -> dict[str, Any]:
    """The values of all those files. A later one wins, and a file itself is last by default."""
    reader = Reader()
    return _compose(reader, path, path.parent, ()) if is_yaml(path) else reader.parse(path)


def _compose(reader: Reader, path: Path, root: Path, package: Keys) -> dict[str, Any]:
    """`package` is where the file's values go, unless its first line says otherwise."""
    own = reader.parse(path)
    if header := _HEADER.match(reader.texts[path]):
        package = tuple(key for key in header[1].split(".") if key != "_global_")
    entries = own.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise UsageError(f"In '{path}': 'defaults' is not a list. Start each entry with '- '.")
    if len(package) > MOST_LEVELS:
        raise UsageError(f"'{path}' is nested over {MOST_LEVELS} levels deep. Correct the file.")
    for key in reversed(package):
        own = {key: own}

    values: dict[str, Any] = {}
    for entry in entries if _SELF in entries else [*entries, _SELF]:
        if entry == _SELF:
            values = merge(values, own)
            continue
        for name, is_optional in _names(entry, path):
            file = (root if name.startswith("/") else path.parent) / f"{name.lstrip('/')}.yaml"
            if file.is_file() or not is_optional:
                groups = tuple(filter(None, name.split("/")[:-1]))
                with reader.following("defaults", path, file):
                    values = merge(values, _compose(reader, file, root, package + groups))
    return values


def _names(entry: Any, path: Path) -> Iterator[tuple[str, bool]]:
    """The files of one entry, as `GROUP/NAME`, and whether each may be absent."""
    is_choice = isinstance(entry, dict) and len(entry) == 1
    key, options = next(iter(entry.items())) if is_choice else ("", entry)
    *words, group = str(key).split() or [""]
    if group.lstrip("/").partition("/")[0] == "hydra":  # its own launcher and logging
        return
    for option in options if is_choice and isinstance(options, list) else [options]:
        if option is None:
            continue
        name = (f"{group}/{option}" if group else str(option)).removesuffix(".yaml")
        if words not in ([], ["optional"]) or re.search(r"[@${\[]", name):
            raise UsageError(
                f"In '{path}': 'defaults' has {entry!r}. Only 'NAME' and '[optional] GROUP: NAME' "
                "are read. Give the file that Hydra prints with --cfg=job."
            )
        yield name, bool(words)
