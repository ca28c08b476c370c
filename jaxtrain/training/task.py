"""What the trainer needs to know about an objective. A new system implements `Task`."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import jax
import numpy as np
import optax
from flax import nnx

from jaxtrain import settings as schemas
from jaxtrain.data.examples import Examples
from jaxtrain.interop.layout import CheckpointLayout

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Arrays = dict[str, jax.Array]
HostArrays = dict[str, np.ndarray]
Forward = Callable[[Any, Arrays], Arrays]
"""From (root module, batch) to arrays with a row for each example."""


@dataclass(frozen=True)
class RunLength:
    """The length of a run in updates, from which schedules take their sizes."""

    steps: int
    steps_per_epoch: int

    @classmethod
    def of(cls, settings: schemas.Settings, steps_per_epoch: int | None) -> "RunLength":
        """A run that was imported without its data counts an epoch as one step, until it trains."""
        per_epoch = steps_per_epoch or 1
        steps = settings.steps or (settings.epochs or 0) * per_epoch
        return cls(1 if settings.debug else steps, per_epoch)


@dataclass(frozen=True)
class ParamGroup:
    """Parameters that share an optimizer and are clipped together."""

    name: str
    optimizer: Callable[[jax.Array], optax.GradientTransformation]
    """From a learning rate to a transformation, such as `optax.adam`.

    Its state is imported and exported if it is also `interop.optimizer_state.Portable`. If it has
    `evaluation_params(state, params)`, as schedule-free ones do, those are evaluated.
    """
    schedule: optax.Schedule
    """The rate, from the number of steps before this one. A skipped step counts too."""
    select: Callable[[str], bool] = lambda path: True
    """Whether the parameter at a dotted path, such as `critic.fc1.kernel`, is in the group."""
    clip_norm: float | None = None
    perturbation: optax.GradientTransformation | None = None
    """From the gradient to a shift of the parameters, where the gradient is then taken again."""
    perturb_start: int = 0
    """The number of steps before the first perturbation."""
    clip_end: int | None = None
    """The number of steps after which `clip_norm` no longer applies."""


@dataclass(frozen=True)
class Update:
    """One gradient, and the optimizer steps that follow from it."""

    name: str
    loss: Callable[[Any, Arrays, jax.Array], tuple[jax.Array, Arrays]]
    """From (root module, batch, random key) to a scalar loss and scalar metrics.

    It sees the global batch, whatever the devices, or under accumulation one part of it. What
    it writes to variables other than `nnx.Param`, such as running statistics, is kept.
    """
    groups: Sequence[ParamGroup]
    when: Callable[[jax.Array], jax.Array] | None = None
    """Whether it applies, from the number of steps before this one. Always, by default."""
    whole_batch: bool = False
    """The loss is no mean over examples, so accumulation would change it and is refused."""


class Runner(Protocol):
    """A model with fixed weights, which runs functions over examples in evaluation mode."""

    @property
    def step(self) -> int:
        """The updates that the weights have had."""

    @property
    def output(self) -> Path | None:
        """A folder for files. None where this process is to write nothing."""

    def stream(
        self, forward: Forward, examples: Examples
    ) -> Iterator[tuple[np.ndarray, HostArrays]]:
        """For each batch, the indices of its examples and their rows. Broken ones are left out."""

    def collect(self, forward: Forward, examples: Examples) -> HostArrays:
        """All those rows at once."""

    def score(self, examples: Examples) -> dict[str, float]:
        """`Task.summarize` of all rows of `Task.evaluate`, with their `count`."""


class Task(abc.ABC):
    """An objective: its networks, data, losses, metrics and figures."""

    Settings: ClassVar[type[schemas.Settings]] = schemas.Settings
    checkpoint_layout: CheckpointLayout = CheckpointLayout()
    """How the PyTorch original lays out its checkpoints."""
    exported_internals: ClassVar[tuple[str, ...]] = ()
    """How the paths start of the `Internal` variables that an exported model needs."""

    def __init__(self, settings: Any, description: Mapping[str, Any] | None = None) -> None:
        """`description` is what `describe` returned, when the task comes from a checkpoint."""
        self.settings = settings
        self.description = description

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        """The root module. Every network and memory of the task hangs from it."""

    @abc.abstractmethod
    def updates(self, model: Any, length: RunLength) -> Sequence[Update]:
        """What one step does, in order. `model` has shapes but no values."""

    @abc.abstractmethod
    def examples(self, split: str, *, training: bool) -> Examples:
        """One split of the data, with the transforms of training or of evaluation."""

    @abc.abstractmethod
    def evaluate(self, model: Any, batch: Arrays) -> Arrays:
        """Outputs with one row per example.

        Rows where `batch["mask"]` is false are padding, which the trainer drops.
        """

    def constants(self) -> HostArrays:
        """The value of each `Constant` variable of the root module, by its dotted path."""
        return {}

    def prepare(self, model: Any, batch: Arrays, key: jax.Array, step: jax.Array) -> Arrays:
        """The batch that a step's updates see, made on the devices from the whole loaded batch.

        Each array keeps a row for each example. What it writes to variables other than `nnx.Param`
        is kept. `step` is the number of steps before this one.
        """
        return batch

    def settle(self, internals: HostArrays) -> HostArrays:
        """New values for `Internal` variables, by path, whenever a validation is due.

        It runs on every host, before the validation and the checkpoint of that step.
        """
        return {}

    def score(self, runner: Runner, examples: Any) -> dict[str, float]:
        """The metrics of a split. Override it where one pass of `evaluate` cannot give them."""
        return runner.score(examples)

    def summarize(self, outputs: HostArrays) -> dict[str, float]:
        """The metrics of a split, from all its rows of `evaluate`. By default, their means."""
        return {name: float(np.mean(rows, dtype=np.float64)) for name, rows in outputs.items()}

    def predictions(self, runner: Runner, examples: Any) -> HostArrays:
        """What a file of predictions holds, in the data's units. By default, `evaluate`'s rows.

        `index` has the position of each sample. An array of another length is one of batches.
        """
        return indexed(runner, self.evaluate, examples)

    def metric_names(self) -> list[str]:
        """The names that your own `summarize` gives, to check `best_metric` before training."""
        return []

    def remember(self, model: Any) -> Arrays:
        """Arrays about the model itself, which are kept from one validation to the next."""
        return {}

    def survey(self, model: Any, now: HostArrays, before: HostArrays) -> dict[str, float]:
        """Further validation metrics, from two results of `remember`. `model` has no values.

        `before` is from the last validation or the start of the run, and is empty outside a run.
        """
        return {}

    def inspect(self, model: Any, batch: Arrays) -> Any:
        """The arrays that `draw` needs, from a few examples spread over the validation split.

        A run without one gives training examples, as `examples(split, training=True)` loads them.
        """
        return None

    def draw(self, inspected: Any) -> dict[str, "Figure"]:
        """Figures by name, from the result of `inspect` as NumPy arrays."""
        return {}

    def describe(self) -> dict[str, Any]:
        """What a checkpoint must hold, as JSON, for the task to work without its training data."""
        return {}


def indexed(runner: Runner, forward: Forward, examples: Examples) -> HostArrays:
    """All rows of `forward`, with the `index` of each."""
    batches = runner.stream(forward, examples)
    return concatenate(rows | {"index": indices} for indices, rows in batches)


def concatenate(batches: Iterable[HostArrays]) -> HostArrays:
    chunks = list(batches)
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
