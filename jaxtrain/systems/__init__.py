"""The training systems that jaxtrain reimplements. Each is one folder, and one line of `FOLDERS`.

Shared code reaches a system only through this table. A folder's `__init__` holds its `SYSTEM`
record and imports nothing else, so `--help` and the data workers never wait for JAX.
"""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

FOLDERS = [
    "jaxtrain.vision",  # what several systems share
    "jaxtrain.systems.topomoe",
    "jaxtrain.systems.dnw",
    "jaxtrain.systems.neosr",
    "jaxtrain.systems.subspaces",
    "jaxtrain.systems.pytorch_framework",
    "jaxtrain.systems.timm",
]


@dataclass(frozen=True)
class System:
    """What a folder offers. Code is named as `module:attribute`, relative to that folder."""

    package: str
    models: str | None = None
    """A mapping from names to `Architecture`s. Each may bring a layout for its checkpoints."""
    tasks: Mapping[str, str] = field(default_factory=dict)
    """`Task` classes, by the name that a config gives as its `task`."""
    option_file: str | None = None
    """The `OptionFile` class that reads the original's option files."""
    config_reader: str | None = None
    """For options that are not one file: a function of `--config` and the overrides.

    It returns the settings and the overrides that are left, or None if they are not its own.
    """
    commands: Mapping[str, str] = field(default_factory=dict)
    """Modules like those of `jaxtrain.commands`, by the name of the command."""
    files: Sequence[str] = ()
    """Regular expressions for the files that it writes into the subfolders of a run."""
    data_task: str | None = None
    """A function from a path to the name of its task, if data there can only be meant for that."""
    refuse_model: str | None = None
    """A function that raises `UsageError` for a model that only the original has."""
    recognise_model: str | None = None
    """A function from a state dict to the name and options of the model that it fits, or None."""

    describe_file: str | None = None
    """A function of a bare file of weights and the overrides. It gives a config, or None."""

    def load(self, name: str) -> Any:
        return pkgutil.resolve_name(f"{self.package}.{name}")


def systems() -> list[System]:
    return [importlib.import_module(folder).SYSTEM for folder in FOLDERS]


def provided(key: str) -> Iterator[Any]:
    """What each system names under `key`. A system is imported only once it is reached."""
    return (system.load(name) for system in systems() if (name := getattr(system, key)))
