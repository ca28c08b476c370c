"""A finished or unfinished run, opened for use on whatever devices are here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtrain import trust
from jaxtrain.config.overrides import apply_overrides
from jaxtrain.task import RunLength, Task
from jaxtrain.tasks import create_task
from jaxtrain.training import runtime
from jaxtrain.training.checkpoint import Checkpoint
from jaxtrain.training.evaluation import Evaluator
from jaxtrain.training.folder import find_checkpoint
from jaxtrain.training.program import Program
from jaxtrain.training.runner import LoadedModel
from jaxtrain.training.sharding import Layout

_WITH_THE_SOURCE = ("join", "lengths", "lq_source", "lq_template", "meta_info", "val_sets")


@dataclass(frozen=True)
class StoredRun:
    checkpoint: Checkpoint
    task: Task
    program: Program

    @property
    def has_other_data(self) -> bool:
        """Whether an override replaced the source that the run was made with."""
        stored = self.checkpoint.record.config.get("data", {})
        return self.task.settings.data.source != stored.get("source")

    @property
    def home(self) -> Path:
        """Where results go by default: the run's folder, or here for a checkpoint on its own."""
        checkpoints = self.checkpoint.path.parent
        return checkpoints.parent if checkpoints.name == "checkpoints" else Path()

    @contextmanager
    def loaded(
        self, activity: str, *, ema: bool = False, output: Path | None = None
    ) -> Iterator[LoadedModel]:
        """The weights on the devices. `activity` labels the progress bar."""
        with runtime.configured(self.task.settings):
            evaluator = Evaluator(self.task, self.program.skeleton, self.program.layout)
            weights = self.checkpoint.weights(self.program, ema=ema)
            yield LoadedModel(evaluator, *weights, self.checkpoint.record.step, output, activity)


def open_run(
    path: str | Path,
    step: str | int = "last",
    overrides: Mapping[str, Any] | None = None,
    *,
    trust_code: bool = False,
) -> StoredRun:
    """The task and program of a checkpoint. The training data need not be present."""
    checkpoint = find_checkpoint(path, step)
    record, overrides = checkpoint.record, overrides or {}
    trust.check(record.config, path, trust_code=trust_code)
    config = apply_overrides(record.config, overrides)
    if config["data"].get("source") != record.config["data"].get("source"):
        config = _without_own_data(config, overrides)
    description = dict(record.description)
    if stored := description.get("preprocessing"):  # which would otherwise win over an override
        changed = {name: config["data"][name] for name in stored if f"data.{name}" in overrides}
        if "model.img_size" in overrides:
            changed["size"] = config["model"]["img_size"]
        description["preprocessing"] = stored | changed
    task = create_task(config, description)
    # No step will be taken, so the schedule's length is of no account.
    return StoredRun(checkpoint, task, Program(task, RunLength(1, 1), Layout.create("data")))


def _without_own_data(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Another source is taken as it is: not cut into folds, nor joined or paired with the run's."""
    kept = {
        key: value
        for key, value in config["data"].items()
        if key not in _WITH_THE_SOURCE or f"data.{key}" in overrides
    }
    if config.get("folds"):
        kept |= {"train_split": "train", "val_split": "val"}
    return config | {"folds": 0, "fold": None, "data": kept}
