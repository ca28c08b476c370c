"""The PyTorch side of a conversion. Only this file and those that it uses import torch."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from jaxtrain.errors import UsageError, headline
from jaxtrain.interop.graphs.graph import Entry, Graph, Shape
from jaxtrain.interop.graphs.interpreter import ConversionError
from jaxtrain.interop.graphs.proof import prove
from jaxtrain.interop.graphs.tracing import as_numpy, trace


class Source:
    """It works on a copy, and leaves the user's module as it was."""

    def __init__(self, module: torch.nn.Module) -> None:
        while isinstance(module, _WRAPPERS) or hasattr(module, "_orig_mod"):  # of torch.compile
            module = next(module.children())
        try:
            self.module = copy.deepcopy(module).float().cpu()
        except (RuntimeError, TypeError, NotImplementedError) as error:
            raise ConversionError(f"it cannot be copied to the CPU ({headline(error)}).") from error
        self.entries, first = list[Entry](), dict[int, str]()
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
                raise ConversionError("this entry has no values yet. Run the module once.", name)
            kind: Any = "trained" if tensor.requires_grad else "fixed"
            kind = kind if isinstance(tensor, torch.nn.Parameter) else "buffer"
            own, dtype = first.setdefault(id(tensor), name), as_numpy(tensor).dtype.name
            self.entries.append(Entry(name, own, tuple(tensor.shape), dtype, kind))

    @classmethod
    def seeded(cls, create: Callable[[], Any], seed: int, name: str) -> "Source":
        """Afterwards, PyTorch's generator is as it was."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            module = create()
        if not isinstance(module, torch.nn.Module):
            raise UsageError(
                f"The model '{name}' gave a {type(module).__name__}. It must give a "
                "torch.nn.Module, or take `rngs` and give an nnx.Module."
            )
        return cls(module)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: as_numpy(tensor) for name, tensor in self.module.state_dict().items()}

    def convert(self, shape: Shape, training: bool) -> tuple[Graph, dict[str, float]]:
        """The graph, and the largest relative errors that its proof found."""
        graph = trace(self.module, shape, training=training)
        return graph, prove(self.module, graph, shape, training=training)

    def evaluates_as(self, graph: Graph, shape: Shape) -> bool:
        try:
            prove(self.module, graph, shape, training=False)
        except ConversionError:
            return False
        return True


_WRAPPERS = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
