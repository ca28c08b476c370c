"""The graphs of one module. Those that exist already need neither torch nor the module."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from jaxtrain.console import log
from jaxtrain.errors import UsageError
from jaxtrain.interop.graphs.graph import ConversionError, Entry, Graph, Signature
from jaxtrain.interop.graphs.grouping import Grouping

if TYPE_CHECKING:
    from jaxtrain.interop.graphs.source import Source

T = TypeVar("T")
Sample = Callable[[], Any]
"""A function that gives real positional and keyword arguments to guide a proof, or else `()`."""
# These never end. Without a GPU, torch 2.11 keeps using an object of the first thread that
# exports, and crashes once that thread is gone.
_THREADS = ThreadPoolExecutor()


@dataclass(frozen=True)
class Origin:
    """How a config asks for the module, as JSON."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    """The options that the module was built with."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Every option that the module has, with its default if that is a whole number or a flag."""
    preset: dict[str, Any] = field(default_factory=dict)
    """The options that its name implies."""
    role: str = "model"
    """One of `model`, `criterion` and `metric`."""


class Conversion:
    def __init__(
        self,
        create: Callable[[int], "Source"],
        origin: Origin,
        entries: Sequence[Entry] | None = None,
        graphs: Sequence[Graph] = (),
        grouping: Grouping | None = None,
    ) -> None:
        """`create` builds the module from a seed."""
        self.create, self.origin, self.graphs = create, origin, list(graphs)
        self.entries = self.source.entries if entries is None else list(entries)
        is_model = origin.role == "model"
        self.grouping = grouping or (Grouping.of(self.source.module) if is_model else Grouping())
        self.outputs_read: Sequence[int] | None = None
        """The positions of the outputs that the loss reads, if it leaves any out."""
        self._stored = list(graphs)
        self._checked: set[tuple[int, int]] = set()

    @cached_property
    def source(self) -> "Source":
        return self.create(0)

    def graph(
        self, signature: Signature, batch: int, training: bool, sample: Sample = tuple
    ) -> Graph:
        """Find or make a graph. A model that trains gets that for evaluation too, before step 1."""
        graph = next((g for g in self._graphs_for(signature, training) if g.takes(batch)), None)
        if graph is None:
            graph = _apart(self._convert, signature, batch, training, sample)
            self.graphs.append(graph)
        if training and self.origin.role == "model":
            self.graph(signature, batch, False, sample)
        is_new = not any(graph is stored for stored in self._stored)
        is_mapped = graph.batch == "each" and batch > 1
        if is_new and is_mapped and (id(graph), batch) not in self._checked:
            _apart(self.source.check_batch, graph, batch)
            self._checked.add((id(graph), batch))
        return graph

    def unreached(self) -> set[str]:
        """The parameters that PyTorch's optimizers would leave alone, for lack of a gradient."""
        outputs = self.outputs_read
        unreached = [
            set(names)
            for graph in self.graphs
            for index, names in enumerate(graph.unreached)
            if outputs is None or index in outputs
        ]
        idle = set.intersection(*unreached) if unreached else set()
        return idle & {entry.name for entry in self.entries}

    def _graphs_for(self, signature: Signature, training: bool) -> list[Graph]:
        return [g for g in self.graphs if (g.signature, g.training) == (signature, training)]

    @cached_property
    def _is_unchanged(self) -> bool:
        """Whether the module at hand is the one that any stored graphs came from."""
        graph = next((graph for graph in self._stored if not graph.training), None)
        if self.origin.role != "model":  # Its scores would differ, and that is looked for.
            return True
        is_alike = set(self.source.entries) == set(self.entries)
        return is_alike and (not graph or self.source.computes(graph))

    def _convert(self, signature: Signature, batch: int, training: bool, sample: Sample) -> Graph:
        name, mode = self.origin.name, "training" if training else "evaluation"
        mode = mode if self.origin.role == "model" else f"use as a {self.origin.role}"
        wanted = _inputs(signature, batch if self._graphs_for(signature, training) else None)
        try:
            source = self.source
        except UsageError as error:
            own = (_inputs(g.signature, g.batch) for g in self.graphs if g.training == training)
            raise UsageError(
                f"The run has converted '{name}' for {mode} on inputs of "
                f"{', and of '.join(own) or 'no size'}. Inputs of {wanted} need PyTorch and the "
                f"module's code, to convert it again. {error}"
            ) from None
        if not self._is_unchanged:
            raise UsageError(
                f"Inputs of {wanted} need a new conversion of '{name}', but its code no longer "
                "computes what the run does. Restore the code that the run was made with."
            )
        log.info(f"Converting '{name}' for {mode} on inputs of {wanted}.")
        if arguments := sample():
            source.show(arguments)
        try:
            graph = source.convert(signature, batch, training)
        except ConversionError as error:
            if self.origin.role != "model":
                error.subject = f"{self.origin.role} '{name}'"
            raise
        compared = "outputs, buffers and gradients" if training else "outputs"
        worst = max(source.errors.values())
        log.info(f"In float64, its {compared} match PyTorch's to {worst:.0e}.")
        return graph


def _apart(function: Callable[..., T], *arguments: Any) -> T:
    """The caller may be in the middle of a trace. In another thread, JAX starts afresh."""
    task = _THREADS.submit(function, *arguments)
    try:
        return task.result()
    finally:  # after Ctrl-C too, since the thread has the user's module on loan
        wait([task])


def _inputs(signature: Signature, batch: object) -> str:
    return f"{signature} in batches of {batch}" if isinstance(batch, int) else str(signature)
