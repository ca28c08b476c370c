"""The callbacks of one run: the user's, then those that its settings ask for."""

import inspect
from collections.abc import Sequence
from typing import Any

from jaxtrain.ensembles.boosting import Boosting
from jaxtrain.ensembles.loss_files import LossFiles
from jaxtrain.ensembles.prediction_files import PredictionFiles, are_wanted
from jaxtrain.errors import UsageError, suggest
from jaxtrain.plugins import import_plugin
from jaxtrain.runs.folder import RunFolder
from jaxtrain.settings import Settings
from jaxtrain.training.callbacks import Callback, Callbacks
from jaxtrain.training.task import Task


def assemble(task: Task, folder: RunFolder, given: Sequence[Callback]) -> list[Callback]:
    settings = task.settings
    callbacks = users_callbacks(settings, given)
    editors = Callbacks(callbacks)
    if settings.boost_epochs:
        callbacks.append(Boosting(task, folder))
    if settings.save_losses:
        callbacks.append(LossFiles(task, folder, editors))
    if are_wanted(settings):
        callbacks.append(PredictionFiles(task, folder, editors))
    return callbacks


def users_callbacks(settings: Settings, given: Sequence[Callback] = ()) -> list[Callback]:
    """A class is made anew for each run, so a fold starts with fresh state."""
    callbacks = []
    for entry in (*settings.callbacks, *given):
        found: Any = import_plugin(entry) if isinstance(entry, str) else entry
        is_class = isinstance(found, type) and issubclass(found, Callback)
        callback = _make(found) if is_class else found
        if not isinstance(callback, Callback):
            raise UsageError(
                f"The callback {entry!r} is not a jaxtrain.Callback. Give a subclass of "
                "jaxtrain.Callback, or an instance of one."
            )
        for name in dir(callback):
            is_unknown = name.startswith(("on_", "edit_")) and not hasattr(Callback, name)
            if is_unknown and callable(getattr(callback, name)):
                known = [n for n in vars(Callback) if not n.startswith("_")]
                raise UsageError(
                    f"{type(callback).__name__}.{name} would never be called, because "
                    "jaxtrain.Callback has no such method. " + suggest(name, known)
                )
        callbacks.append(callback)
    return callbacks


def _make(kind: type[Callback]) -> Callback:
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise UsageError(
            f"The callback {kind.__name__} cannot be created without arguments: it is {error}. "
            "Give its arguments default values, or pass an instance of the class."
        ) from None
    return kind()
