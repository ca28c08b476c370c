"""The converted models of a run, which its checkpoints keep as graphs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from jaxtrain.console import log
from jaxtrain.errors import UsageError
from jaxtrain.interop.graphs.conversion import Origin
from jaxtrain.interop.graphs.storage import read_conversions
from jaxtrain.models.architecture import Architecture
from jaxtrain.models.registry import look_up, resolving
from jaxtrain.models.torch_modules import Builder, from_stored
from jaxtrain.plugins import is_plugin
from jaxtrain.runs.checkpoint import Checkpoint
from jaxtrain.runs.folder import RunFolder


def stored_models(
    checkpoint: Checkpoint, check_trust: Callable[[], None] = lambda: None
) -> dict[str, Architecture]:
    """By name. `check_trust` is called before any code is imported for what the graphs lack."""
    if not (graphs := checkpoint.graphs):
        return {}

    @cache
    def live(name: str) -> Builder:
        check_trust()
        if not isinstance(builder := look_up(name).build, Builder):
            raise UsageError(f"'{name}' is no longer a PyTorch module. Restore its code.")
        return builder

    def create(origin: Origin, seed: int) -> Any:
        return live(origin.name).source(origin.options, seed)

    def factory(name: str, /, **options: Any) -> Any:
        return live(name).factory(**options)

    found = read_conversions(graphs, checkpoint.path, create)
    return {
        name: from_stored([c for c in found if c.origin.name == name], partial(factory, name))
        for name in {conversion.origin.name for conversion in found}
    }


def models_to_train(
    workdir: str | Path | None, given: Mapping[str, Architecture] | None = None
) -> AbstractContextManager[None]:
    """Let the run in `workdir` continue with its graphs.

    The user's own code still counts where it can be imported, so that an edit is never ignored.
    """
    stored = _latest_models(RunFolder(workdir)) if workdir else {}

    def resolve(name: str) -> Architecture:
        if given and name in given:
            return given[name]
        if name in stored and is_plugin(name):
            try:
                return look_up(name)
            except UsageError as error:
                log.warning(
                    f"The run continues with the conversion of '{name}' that its checkpoint "
                    f"stores. {error}"
                )
        return stored.get(name) or look_up(name)

    return resolving(resolve)


def _latest_models(folder: RunFolder) -> dict[str, Architecture]:
    """Those of the last checkpoint that is whole. Folds and bags all have the same."""
    for step in reversed(folder.steps()):
        with suppress(UsageError):
            return stored_models(folder.checkpoint(step))
    return _latest_models(members[0]) if (members := folder.members()) else {}
