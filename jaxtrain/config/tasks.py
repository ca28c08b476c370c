"""Tasks by name: those of the systems, and a user's own."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.data.folds import as_member
from jaxtrain.errors import UsageError, suggest
from jaxtrain.plugins import import_plugin, is_plugin
from jaxtrain.systems import systems
from jaxtrain.training.task import Task


def list_tasks() -> list[str]:
    return [name for system in systems() for name in system.tasks]


def find_task(name: str) -> type[Task]:
    for system in systems():
        if isinstance(name, str) and name in system.tasks:
            return system.load(system.tasks[name])
    if not isinstance(name, str) or not is_plugin(name):
        raise UsageError(f"Unknown task '{name}'. {suggest(str(name), list_tasks())}")
    task = import_plugin(name)
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UsageError(f"The task '{name}' is not a subclass of jaxtrain.Task.")
    return task


def create_task(config: Mapping[str, Any], description: Mapping[str, Any] | None = None) -> Task:
    """The task that a config names, with its settings validated."""
    if "task" not in config:
        raise UsageError("The config has no 'task'. Start from jaxtrain.default_config(TASK).")
    kind = find_task(config["task"])
    settings = kind.Settings.parse(config)
    return (as_member(kind) if settings.is_member else kind)(settings, description)
