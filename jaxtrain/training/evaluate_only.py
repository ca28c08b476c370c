"""Scoring the first weights in place of a run. It needs no training data, and writes nothing."""

from collections.abc import Sequence
from typing import Any

from jaxtrain.cluster import job
from jaxtrain.console import log
from jaxtrain.schema import flatten
from jaxtrain.task import RunLength, Task
from jaxtrain.training import runtime
from jaxtrain.training.callbacks import Callback, Callbacks
from jaxtrain.training.initial import initial_state
from jaxtrain.training.program import Program
from jaxtrain.training.reporting import describe_scores
from jaxtrain.training.sharding import Layout
from jaxtrain.training.splits import open_scored
from jaxtrain.training.validation import Validator


def evaluate_only(task: Task, callbacks: Sequence[Callback], *, dry_run: bool) -> dict[str, Any]:
    settings = task.settings
    job.require_same("settings", flatten(settings.to_json()))
    with runtime.configured(settings):
        splits = open_scored(task, Callbacks(callbacks))
        layout = Layout.create(settings.sharding, settings.fsdp_devices)
        program = Program(task, RunLength(1, 1), layout)
        state = initial_state(program)._replace(memory={})
        if dry_run:
            log.info("This was a dry run: the weights fit the model, and nothing was scored.")
            return {"steps": 0}
        scores, _ = Validator(program, splits).score(state, step=0)
    for split, metrics in scores.items():
        log.info(f"{split:<5} {describe_scores(metrics)}")
    return {"last": scores.pop("val")} | scores
