"""Where a user's code steps into a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtrain.data.examples import Examples
from jaxtrain.errors import UsageError
from jaxtrain.training.task import Arrays, HostArrays, Runner, Task

if TYPE_CHECKING:
    from jaxtrain.training.plan import Plan


@dataclass(frozen=True)
class Progress:
    """A run between two updates. Do not keep it: the next update takes over its arrays."""

    _plan: "Plan"
    model: Runner
    """The weights of this moment, with `score`, `collect` and `stream`."""
    scores: dict[str, Any]
    """The latest validation row."""
    unvalidated: bool = False
    """A stop cut this step's validation short. That and `on_epoch_end` come when it resumes."""
    is_last: bool = False
    """The run ends with this step, by its length or by early stopping."""

    @property
    def task(self) -> Task:
        return self._plan.task

    @property
    def splits(self) -> Mapping[str, Examples]:
        """The examples under `train`, and under `val` and `test` if the run has those."""
        return self._plan.splits

    @property
    def step(self) -> int:
        """The updates made."""
        return self.model.step

    @property
    def epoch(self) -> float:
        return self.step / self._plan.length.steps_per_epoch

    @property
    def output(self) -> Path | None:
        """A folder for files, which may not exist yet. None in all processes but the first."""
        return self.model.output


class Callback:
    """Override what you need. A method that is left alone costs nothing.

    Every process of a job makes every call, but only the first edits losses and predictions.
    After a crash, what followed the last checkpoint happens again. A method that starts with `on_`
    may raise `StoppedError`, and the run is then saved and stops as after a signal.
    """

    def on_run_start(self, run: Progress) -> None:
        """Before the first update of each fold or bag, and again whenever it resumes."""

    def on_epoch_start(self, run: Progress) -> None:
        """Before an epoch's first update."""

    def on_batch_end(self, step: int, metrics: dict[str, float]) -> None:
        """An update's scalars. They come in order, up to two steps late, so no device waits."""

    def on_epoch_end(self, run: Progress) -> None:
        """After an epoch, which the end of the run may cut short, and after its validation."""

    def on_checkpoint(self, run: Progress) -> None:
        """Before a checkpoint. What is written here is on the disk if the run resumes from it."""

    def on_run_end(self, run: Progress) -> None:
        """After the last epoch, before the last checkpoint."""

    def edit_examples(self, split: str, training: bool, examples: Examples) -> Examples:
        """The examples to load in place of the task's."""
        return examples

    def edit_batch(self, step: int, batch: Arrays) -> Arrays:
        """Before update `step`: its batch on the devices, with the same shapes and shardings."""
        return batch

    def edit_losses(self, epoch: int, losses: HostArrays) -> HostArrays:
        """Under `save_losses`, an epoch's scalars before they are logged and saved."""
        return losses

    def edit_predictions(self, split: str, step: int, predictions: HostArrays) -> HostArrays:
        """A split's predictions, before they are saved."""
        return predictions

    def edit_summary(self, summary: dict[str, Any]) -> dict[str, Any]:
        """The content of `summary.json`, before it is saved and returned."""
        return summary


class Callbacks(Callback):
    """Several, each of which edits what the one before returned."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = tuple(callbacks)

    def overriding(self, method: str) -> list[Callback]:
        plain = getattr(Callback, method)
        return [
            c for c in self._callbacks if getattr(getattr(c, method), "__func__", 0) is not plain
        ]

    def edit_examples(self, split: str, training: bool, examples: Examples) -> Examples:
        return self._edit("edit_examples", examples, split, training)

    def edit_batch(self, step: int, batch: Arrays) -> Arrays:
        return self._edit("edit_batch", batch, step)

    def edit_losses(self, epoch: int, losses: HostArrays) -> HostArrays:
        return self._edit("edit_losses", losses, epoch)

    def edit_predictions(self, split: str, step: int, predictions: HostArrays) -> HostArrays:
        return self._edit("edit_predictions", predictions, split, step)

    def edit_summary(self, summary: dict[str, Any]) -> dict[str, Any]:
        return self._edit("edit_summary", summary)

    def _edit(self, method: str, value: Any, *context: Any) -> Any:
        for callback in self._callbacks:
            value = getattr(callback, method)(*context, value)
            if value is None:
                raise UsageError(
                    f"{type(callback).__name__}.{method} returned nothing. Return its last "
                    "argument, changed or not."
                )
        return value
