"""What a task may offer beyond training.

A command uses one of the abstract classes only if the task inherits from it. The three protocols at
the end are found by name, and only when a setting of the run asks for them.
"""

import abc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

import jax

from jaxtrain.data.examples import Examples
from jaxtrain.data.packing import Part
from jaxtrain.errors import UsageError
from jaxtrain.interop.layout import Snapshot
from jaxtrain.results.tables import Row
from jaxtrain.training.task import Arrays, HostArrays, Runner

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Report:
    metrics: dict[str, Any]
    """With `count`, the examples that were scored."""
    tables: dict[str, Sequence[Row]] = field(default_factory=dict)
    """The first is also printed, if it is short."""
    figures: dict[str, "Figure"] = field(default_factory=dict)


class Reports(abc.ABC):
    """For `jaxtrain evaluate`, which otherwise gives the metrics of validation alone."""

    @abc.abstractmethod
    def report(self, runner: Runner, examples: Any) -> Report: ...


class Predicts(abc.ABC):
    """For `jaxtrain predict`."""

    reads_images: ClassVar[bool] = True
    """If false, `files` holds the command's INPUT as it was given, and bags are not averaged."""

    @abc.abstractmethod
    def predict(self, runner: Runner, files: Mapping[str, str], output: Path, top_k: int) -> int:
        """Write results for the image paths in `files`, under their keys. Returns how many."""

    def predict_arrays(self, runner: Runner, inputs: Any) -> Any:
        """For `jaxtrain.load(...).predict`. Images come as a sequence that decoders take."""
        raise UsageError(f"{type(self).__name__} predicts only to files: use `jaxtrain predict`.")


class Deploys(abc.ABC):
    """For `jaxtrain export` to ONNX."""

    @abc.abstractmethod
    def deployed(self, model: Any, images: jax.Array) -> Arrays:
        """The outputs by name, for NHWC images from 0 to 1."""

    @abc.abstractmethod
    def input_shape(self) -> tuple[int, int, int]:
        """The height, width and channels of an image."""

    def size_step(self) -> int | None:
        """If the model takes other sizes too, a number that should divide their sides."""
        return None


class NamedExamples(Examples, Protocol):
    """Each has an `image` of bytes, and may have a `label`."""

    def name(self, index: int) -> str: ...


class HasFeatures(abc.ABC):
    """For `jaxtrain features`. The task's `examples` are `NamedExamples`."""

    @abc.abstractmethod
    def features(self, model: Any, batch: Arrays) -> Arrays:
        """Each layer in order, as (batch, positions, channels) or (batch, channels)."""

    @abc.abstractmethod
    def unlabelled(self, paths: Sequence[str]) -> NamedExamples: ...


@dataclass(frozen=True)
class Findings:
    table: Sequence[Row]
    notes: Sequence[str] = ()
    problems: Sequence[str] = ()


class ChecksData(abc.ABC):
    """For `jaxtrain check-data`."""

    @abc.abstractmethod
    def check_data(self) -> Findings: ...

    def splits(self) -> Collection[str]:
        """The source's own. If it has just one, `--data` takes it whole and holds nothing out."""
        return ()


class Packs(abc.ABC):
    """For `jaxtrain pack`. Only built-in tasks can read a pack."""

    @abc.abstractmethod
    def parts_to_pack(self) -> Mapping[str, Part]: ...


class FileConventions:
    """How a built-in task follows its original in the files that they share."""

    def name_losses(self, series: HostArrays) -> HostArrays:
        """What a file of losses holds, from each training metric's values over an epoch."""
        return series

    def statistics(self) -> HostArrays:
        """For each normalised array, a row of means and one of deviations, if they were fitted."""
        return {}

    def name_classes(self, snapshot: Snapshot, source: str, *, has_data: bool) -> None:
        """On import, take the classes from the source if neither config nor data name them."""


@runtime_checkable
class Combines(Protocol):
    """For ensembles, which otherwise average their predictions and leave them unscored."""

    def conclude(self, predictions: HostArrays) -> tuple[HostArrays, dict[str, float]]:
        """Averaged predictions with the decisions that follow from them, and their metrics."""
        ...


@runtime_checkable
class Boosts(Protocol):
    """For boosting. If a batch has a `weight`, the loss is Σ weight × each example's loss."""

    def hardness(self, model: Any, batch: Arrays) -> Arrays:
        """`hardness`: for each example, a number from 0 that is higher for a worse answer."""
        ...


@runtime_checkable
class Normalises(Protocol):
    """For the noise test, where a batch is normalised on the devices."""

    def normalised(self, batch: Arrays) -> Arrays:
        """The batch with its inputs as the model gets them. `evaluate` takes this form too."""
        ...
