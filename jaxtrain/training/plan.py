"""What a run will do, worked out and checked before anything is compiled or written."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from jaxtrain.backends.cuda.targets import Target
from jaxtrain.cluster import job
from jaxtrain.data.examples import Examples
from jaxtrain.data.pipeline import steps_per_epoch, train_batches
from jaxtrain.errors import UsageError
from jaxtrain.settings import Settings
from jaxtrain.task import Arrays, RunLength, Task
from jaxtrain.training.callbacks import Callback, Callbacks
from jaxtrain.training.checkpoint import Checkpoint
from jaxtrain.training.flops import count_flops
from jaxtrain.training.program import Program
from jaxtrain.training.sharding import Layout
from jaxtrain.training.splits import Resumed, Splits, data_changed
from jaxtrain.training.validation import Validator


@dataclass(frozen=True)
class Cadence:
    """Every `period` steps, unless that is 0, and at the last."""

    period: int
    last: int

    def __contains__(self, step: int) -> bool:
        return step == self.last or (self.period > 0 and step % self.period == 0)


class Plan:
    """Epochs are converted here, once. From then on the trainer counts updates."""

    def __init__(
        self,
        task: Task,
        callbacks: Sequence[Callback] = (),
        target: Target | None = None,
        resumed: Resumed | None = None,
    ) -> None:
        self.task, self.callbacks = task, Callbacks(callbacks)
        self.settings: Settings = task.settings
        settings = self.settings
        layout = Layout.create(settings.sharding, settings.fsdp_devices, target)
        _check_batch_size(settings, layout.size)
        self.data = Splits(task, self.callbacks, resumed)
        self.splits, self.train = self.data.examples, self.data.examples["train"]
        sizes = {f"the {role} split": len(examples) for role, examples in self.splits.items()}
        job.require_same("numbers of examples", sizes)
        self.length = run_length(self.train, settings)
        if resumed and not resumed.allow_changes:
            _check_epoch(resumed.checkpoint, self.length.steps_per_epoch)

        def every(period: int | None, epochs: int = 1) -> Cadence:
            default = epochs * self.length.steps_per_epoch
            return Cadence(default if period is None else period, self.length.steps)

        self.logs = every(settings.log_every)
        self.validations = every(settings.eval_every, settings.eval_epochs)
        self.checkpoints = every(settings.checkpoint_every, settings.checkpoint_epochs)
        self.figures = every(settings.figure_every, settings.figure_epochs)
        self.epochs = every(None)

        self.program = Program(task, self.length, layout)
        example = self.train.load(0, np.random.default_rng(0))
        self.batch = layout.outline(example, settings.batch_size)
        self.traced_step = self.program.trace(self.batch)
        self.flops = count_flops(self.traced_step.jaxpr.jaxpr)
        self.validator = Validator(
            self.program, {role: self.splits[role] for role in settings.scored}
        )
        self.validator.check_best_metric()

    def batches(self, steps: range) -> AbstractContextManager[Iterator[Arrays]]:
        """The training batches of `steps`, on the devices."""
        settings, layout = self.settings, self.program.layout
        source = train_batches(
            self.train,
            settings.data,
            batch_size=settings.batch_size,
            seed=settings.seed,
            steps=steps,
            share=layout.share,
        )
        return layout.prefetch(source, settings.data.prefetch)


def _check_epoch(checkpoint: Checkpoint, steps: int) -> None:
    """All that a checkpoint knows of its data, if it was imported or has format 1."""
    if (before := checkpoint.record.steps_per_epoch) not in (None, steps):
        raise data_changed(checkpoint, f"an epoch has {steps:,} steps, and had {before:,}")


def _check_batch_size(settings: Settings, devices: int) -> None:
    multiple = devices * settings.accum_steps
    if settings.batch_size % multiple:
        parts = f" × {settings.accum_steps} 'accum_steps'" if settings.accum_steps > 1 else ""
        raise UsageError(
            f"'batch_size' ({settings.batch_size}) cannot be divided evenly over {devices} "
            f"devices{parts}. Use a multiple of {multiple}, such as "
            f"{-(-settings.batch_size // multiple) * multiple}."
        )


def run_length(train: Examples, settings: Settings) -> RunLength:
    per_epoch = steps_per_epoch(train, settings.batch_size, settings.data)
    if not per_epoch:
        raise UsageError(
            f"'batch_size' ({settings.batch_size}) exceeds the {len(train)} training examples. "
            "Lower it, or raise 'data.epoch_repeats'."
        )
    steps = settings.steps or (settings.epochs or 0) * per_epoch
    return RunLength(1 if settings.debug else steps, per_epoch)
