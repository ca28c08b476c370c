"""A torch module, and the graphs that have been made of it and proved so far."""

import copy
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from jaxtrain.console import log
from jaxtrain.errors import headline
from jaxtrain.interop.graphs.graph import Graph
from jaxtrain.interop.graphs.interpreter import ConversionError
from jaxtrain.interop.graphs.proof import prove
from jaxtrain.interop.graphs.tracing import as_numpy, trace

TorchModel = torch.nn.Module


class Conversion:
    """It works on a copy, and leaves the user's module as it was."""

    def __init__(self, module: torch.nn.Module) -> None:
        try:
            self._module = copy.deepcopy(module).float().cpu()
        except (RuntimeError, TypeError, NotImplementedError) as error:
            raise ConversionError(f"it cannot be copied to the CPU ({headline(error)}).") from error
        self._graphs: dict[tuple[tuple[int, ...], bool], Graph] = {}
        entries, first = self._module.state_dict(keep_vars=True), dict[int, str]()
        for name, entry in entries.items():
            if not isinstance(entry, torch.Tensor) or torch.nn.parameter.is_lazy(entry):
                raise ConversionError("this entry has no values yet. Run the module once.", name)
        self.first_names = {name: first.setdefault(id(t), name) for name, t in entries.items()}
        """For each entry of the state dict in order, the first one that it is tied to."""
        self.parameters = {name for name, _ in self._module.named_parameters()}
        self.fixed = {name for name, p in self._module.named_parameters() if not p.requires_grad}
        """The parameters that PyTorch would not train."""

    def state_dict(self) -> dict[str, np.ndarray]:
        return state_of(self._module)

    def graph(self, shape: tuple[int, ...], *, training: bool) -> Graph:
        """For examples of `shape`. Training brings evaluation, so both are proved at the start."""
        for mode in (True, False)[not training :]:
            if (shape, mode) not in self._graphs:
                # The caller is in the middle of a trace. In a thread of its own, JAX starts afresh.
                with ThreadPoolExecutor(1) as thread:
                    self._graphs[shape, mode] = thread.submit(self._convert, shape, mode).result()
        return self._graphs[shape, training]

    def _convert(self, shape: tuple[int, ...], training: bool) -> Graph:
        graph = trace(self._module, shape, training=training)
        prove(self._module, graph, shape, training=training)
        compared = "outputs, buffers and gradients in training" if training else "evaluation"
        name, size = type(self._module).__name__, " × ".join(map(str, shape))
        log.info(f"Converted {name} for inputs of {size}. It matches PyTorch's {compared}.")
        return graph


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Afterwards, PyTorch's generator is as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def state_of(module: torch.nn.Module) -> dict[str, np.ndarray]:
    tensors = module.state_dict().items()
    return {name: as_numpy(t.float() if t.is_floating_point() else t) for name, t in tensors}
