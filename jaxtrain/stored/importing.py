"""A PyTorch checkpoint, turned into a run folder that training resumes."""

import math
import shlex
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxtrain.console import log, logging_to
from jaxtrain.data.examples import Examples
from jaxtrain.errors import UsageError, abridge
from jaxtrain.interop import hub, optimizer_state
from jaxtrain.interop.fitting import complete, count_outputs, fit
from jaxtrain.interop.layout import Snapshot, Tensors
from jaxtrain.settings import Settings
from jaxtrain.task import RunLength, Task
from jaxtrain.tasks import create_task
from jaxtrain.tasks.classification.task import Classification
from jaxtrain.training import runtime
from jaxtrain.training.checkpoint import Record, name_arrays
from jaxtrain.training.claim import locked
from jaxtrain.training.folder import RunFolder
from jaxtrain.training.initial import read_source, report_frozen, take_weights
from jaxtrain.training.plan import run_length
from jaxtrain.training.program import Program, outline
from jaxtrain.training.saving import Saver
from jaxtrain.training.sharding import Layout
from jaxtrain.training.state import LossScale, TrainState


def import_run(
    source: str,
    config: Mapping[str, Any],
    workdir: str | Path | None,
    *,
    weights_only: bool = False,
    overwrite: bool = False,
) -> Path:
    """Make the run, and return its folder. `source` is a file or `hf://OWNER/NAME`."""
    task = create_task(config)
    settings = task.settings
    _check_single(settings)
    folder = RunFolder(workdir) if workdir else RunFolder.default(settings)
    folder.check_place()
    with (
        runtime.configured(settings),
        locked(folder.path),
        logging_to(folder.log(0)) as open_log,
    ):
        _check_folder(folder, task, source, overwrite)
        snapshot = read_source(task, source)
        train, length = _open_training_data(task), None
        with suppress(UsageError):  # a batch too large for the data is for training to refuse
            length = None if train is None else run_length(train, settings)
        if isinstance(task, Classification):
            _name_classes(task, snapshot, source, has_data=train is not None)
        program = Program(task, length or RunLength(1, 1), Layout.create(settings.sharding))
        state = _convert(program, snapshot, source, weights_only)
        step = int(state.step)
        if length and 0 < step < length.steps:
            _compare_schedules(program, snapshot, step, length)
        last = _validation_row(snapshot, step) if step else {}
        per_epoch = length.steps_per_epoch if length else None
        if last:  # the source's own, by which an export finds its rate again
            per_epoch = max(round(step / last["epoch"]), 1)

        # The folder changes only once nothing is left to refuse.
        if overwrite:
            folder.clear()
        store_run(folder, task, state, last, per_epoch)
        open_log()
        log.info(f"Imported step {step} into '{folder.path}'.")
        if length and step >= length.steps:
            log.info(f"The config's run has {length.steps:,} updates, so this one is finished.")
        else:
            flags = shlex.join([f"--config={folder.config}", f"--workdir={folder.path}"])
            log.info(f"To continue training: python -m jaxtrain.main {flags}")
    return folder.path


def store_run(
    folder: RunFolder,
    task: Task,
    state: TrainState,
    last: dict[str, Any],
    steps_per_epoch: int | None = None,
) -> None:
    """Start a run folder with one checkpoint. `last` is its validation row, if it has one."""
    settings = task.settings
    folder.begin(settings)
    with closing(Saver(folder, settings.keep_checkpoints)) as saver:
        record = Record(int(state.step), steps_per_epoch, settings.to_json(), task.describe(), last)
        saver.save(state, record)


def _check_single(settings: Settings) -> None:
    for one, many in (("fold", "folds"), ("bag", "bags")):
        if getattr(settings, many) and not getattr(settings, one):
            raise UsageError(
                f"A checkpoint is one model, but '{many}' is {getattr(settings, many)}. Say which "
                f"it is with --config.{one}=N, or pass --config.{many}=0."
            )


def _check_folder(folder: RunFolder, task: Task, source: str, overwrite: bool) -> None:
    if folder.checkpoints in Path(source).expanduser().resolve().parents:
        raise UsageError(f"'{source}' lies among the run's checkpoints. Choose another --workdir.")
    has_results = folder.steps() or folder.metrics.exists() or folder.members()
    if not overwrite and folder.config.exists() and has_results:
        raise UsageError(
            f"'{folder.path}' holds a run already. Choose another --workdir, or delete that run "
            "with --overwrite."
        )
    folder.check(task.settings, overwrite=True, allow_changes=False)


def _open_training_data(task: Task) -> Examples | None:
    try:
        return task.examples(task.settings.data.train_split, training=True)
    except UsageError as error:
        log.info(f"Importing without the training data. {error}")
        return None


def _name_classes(task: Classification, snapshot: Snapshot, source: str, has_data: bool) -> None:
    """Where neither the config nor the data name the model's outputs, the source does."""
    settings = task.settings
    is_kept = hub.is_hub_name(source) and not settings.finetune.new_head
    if settings.data.classes or (has_data and not is_kept):
        return
    count = settings.model.given.get("num_classes")
    if count is None:
        count = _count_outputs(task, snapshot)
    if has_data and len(task.classes) == count:
        return
    if len(snapshot.classes) == count:
        task.classes = tuple(snapshot.classes)
        return
    task.classes = tuple(map(str, range(count)))
    if count:
        log.warning(
            f"The classes are called {abridge(task.classes, 3)}. To name them, import with "
            "--config.data.classes=FILE, in the order of the model's outputs."
        )


def _count_outputs(task: Classification, snapshot: Snapshot) -> int:
    """The rows of the source's head, or 0 if it has none."""
    trial = type(task)(task.settings)
    trial.classes = ("any",)
    return count_outputs(outline(trial)[1], snapshot.weights or snapshot.ema)


def _convert(program: Program, snapshot: Snapshot, source: str, weights_only: bool) -> TrainState:
    """The source's optimizer state and step belong to its raw weights, as they were."""
    weights, is_unchanged = take_weights(program, snapshot, source)
    report_frozen(program)
    arrays: Tensors = {}
    if is_unchanged and not weights_only:
        arrays = _average(program, snapshot, source) | _optimizers(program, snapshot, source)
        arrays |= _loss_scales(program, snapshot)
    elif snapshot.optimizers:
        log.info("The optimizer and the step start afresh.")

    state = program.init(weights)
    named = name_arrays(state)
    for name in arrays.keys() & named.keys():  # a frozen parameter has no optimizer state
        named[name] = jax.device_put(arrays[name].astype(named[name].dtype), named[name].sharding)
    return jax.tree.unflatten(jax.tree.structure(state), list(named.values()))


def _average(program: Program, snapshot: Snapshot, source: str) -> Tensors:
    if not snapshot.ema:
        return {}
    if not program.settings.ema_decay:
        log.warning("The moving average is left out. To keep it, set 'ema_decay'.")
        return {}
    # Some keep an average of the parameters alone.
    buffers = {t.name for t in program.tensors if not t.is_parameter}
    live = complete(program.tensors, snapshot.weights)
    tensors = {name: live[name] for name in buffers} | complete(program.tensors, snapshot.ema)
    average, _ = fit(program.tensors, tensors, program.settings.finetune, source)
    if lost := [name for name in sorted(buffers) if not np.array_equal(tensors[name], live[name])]:
        log.warning(
            f"The moving average has buffers of its own, such as {lost[0]}. Here it uses the "
            "model's. To take it whole, as the weights, set 'init_weights' to ema."
        )
    return {f"ema/{path}": array for path, array in average.items()}


def _loss_scales(program: Program, snapshot: Snapshot) -> Tensors:
    """A run that does not train in float16 has no place for them."""
    if not snapshot.loss_scale:
        return {}
    scale = LossScale._make(map(np.array, snapshot.loss_scale))
    return name_arrays({"loss_scales": {update.name: scale for update in program.updates}})


def _optimizers(program: Program, snapshot: Snapshot, source: str) -> Tensors:
    """Their state and the step, named as in a checkpoint."""
    if not snapshot.optimizers:
        log.info("It has no optimizer state, so the run starts at step 0.")
        return {}
    optimizers: list[object] = [group.optimizer for group in program.groups]
    portable = [o for o in optimizers if isinstance(o, optimizer_state.Portable)]
    if not len(portable) == len(optimizers) == len(snapshot.optimizers):
        raise UsageError(
            f"'{source}' has {len(snapshot.optimizers)} optimizers. This task has "
            f"{len(optimizers)}, and can import {len(portable)}. Pass --weights_only."
        )
    arrays: Tensors = {}
    counts = [0]
    for group, optimizer, saved in zip(program.groups, portable, snapshot.optimizers, strict=True):
        try:
            own = optimizer_state.from_torch(
                optimizer, program.members(group), program.frozen, saved
            )
        except UsageError as error:
            raise UsageError(f"Cannot continue the run of '{source}'. {error}") from None
        counts.append(int(own.get(optimizer.torch_slots.get("step", ""), 0)))
        arrays |= {f"optimizers/{group.name}/{name}": array for name, array in own.items()}
    # An optimizer does not count the updates that a loss scaler skipped.
    return arrays | {"step": np.array(max(*counts, snapshot.step or 0))}


def _compare_schedules(program: Program, snapshot: Snapshot, step: int, length: RunLength) -> None:
    """A wrong batch size or length changes the rest of the run, and nothing else would show it."""
    for group, saved in zip(program.groups, snapshot.optimizers, strict=True):
        theirs = next((options.get("lr") for options in saved["param_groups"]), None)
        # A script saves the rate of its last update, or of its next.
        ours = [float(group.schedule(count)) for count in (step - 1, step)]
        if isinstance(theirs, float) and not any(
            math.isclose(theirs, r, rel_tol=1e-3) for r in ours
        ):
            there = f", against {step / snapshot.epochs:,.0f} there" if snapshot.epochs else ""
            log.warning(
                f"The learning rate at step {step} was {theirs:.4g} there and is {ours[0]:.4g} "
                f"here, in a run of {length.steps:,} updates. An epoch has "
                f"{length.steps_per_epoch:,}{there}. Check 'optimizer.lr', 'epochs' and "
                "'batch_size', which counts all devices."
            )


def _validation_row(snapshot: Snapshot, step: int) -> dict[str, Any]:
    """What the source says of itself, which an export gives back."""
    if not snapshot.epochs:
        return {}
    best = {} if snapshot.best_accuracy is None else {"best_accuracy": snapshot.best_accuracy}
    return {"split": "val", "step": step, "epoch": snapshot.epochs, "loss": snapshot.loss} | best
