"""A converted torch module as an `nnx.Module`, whose arrays keep their names and layouts."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxtrain.errors import UsageError
from jaxtrain.interop.graphs.conversion import Conversion, Origin
from jaxtrain.interop.graphs.graph import Graph
from jaxtrain.interop.graphs.interpreter import ConversionError, apply
from jaxtrain.interop.graphs.products import Draw
from jaxtrain.interop.state_dict import state_dict
from jaxtrain.layers.standard import at_least_float32

if TYPE_CHECKING:
    import torch

_STATISTICS = ("running_mean", "running_var")


class Scope(nnx.Module):
    """A submodule, of which only the tensors are left."""


class TorchModule(nnx.Module):
    """It takes images as NHWC, and gives feature maps so. Each new size is converted and proved."""

    def __init__(self, conversion: Conversion, tensors: Mapping[str, Any], rngs: nnx.Rngs) -> None:
        self.conversion, self.dropout_rngs = conversion, rngs["dropout"].fork()
        self.deterministic = False  # the switch of `train()` and `eval()`
        self.dtype: DTypeLike | None = None
        reserved = set(vars(self))
        for entry in conversion.entries:
            *scopes, last = parts = entry.name.split(".")
            if parts[0] in reserved or any(hasattr(TorchModule, part) for part in parts):
                cause = "Flax or jaxtrain uses a part of this name. Rename the attribute."
                raise ConversionError(cause, entry.name)
            owner: Any = reduce(_scope, scopes, self)
            kind: Any = nnx.BatchStat if last in _STATISTICS else nnx.Variable
            kind = kind if entry.kind == "buffer" else nnx.Param
            is_tied = entry.first != entry.name
            own = self._at(entry.first) if is_tied else kind(jnp.asarray(tensors[entry.name]))
            setattr(owner, last, own)
            if kind is nnx.BatchStat:
                owner.use_running_average = False

    def __call__(self, x: jax.Array) -> jax.Array:
        graph = self._graph(x.shape[1:], training=not self.deterministic)
        tensors = {name: self._at(name)[...] for name in graph.tensors.values()}
        key = jax.random.key(0) if self.deterministic else self.dropout_rngs()
        keys = key if graph.takes_any_batch else jax.random.split(key, len(x))
        held = [name for name in graph.mutations if self._is_held(name)]
        x = at_least_float32(jnp.asarray(x))
        output, changed = apply(graph, tensors, x, keys, _drawing, dtype=self.dtype, held=held)
        for name in changed.keys() - held:
            self._at(name)[...] = changed[name].astype(tensors[name].dtype)
        return at_least_float32(output)

    def _graph(self, shape: Sequence[int], training: bool) -> Graph:
        in_torch = (shape[2], *shape[:2]) if len(shape) == 3 else tuple(shape)
        return self.conversion.graph(in_torch, training=training)

    def _at(self, name: str) -> Any:
        return reduce(getattr, filter(None, name.split(".")), self)

    def _is_held(self, buffer: str) -> bool:
        return getattr(self._at(buffer.rpartition(".")[0]), "use_running_average", False)


def expect(model: nnx.Module, shape: Sequence[int], *, training: bool) -> None:
    """If `model` is converted, make its graph for such examples now, so that a run stores it."""
    if isinstance(model, TorchModule):
        model._graph(shape, training)


def to_torch(model: TorchModule) -> "torch.nn.Module":
    """The module that it came from, with the weights that it has now."""
    import torch

    module = copy.deepcopy(model.conversion.create(0).module)
    module.load_state_dict({name: torch.tensor(a) for name, a in state_dict(model).items()})
    return module


def from_torch(module: "torch.nn.Module", example: "torch.Tensor") -> nnx.Module:
    """Convert a PyTorch module to a Flax module that computes the same function.

    The conversion is checked against PyTorch, and is repeated for each new input size.

    Args:
        module: The PyTorch module, which must take one tensor and return one tensor.
        example: An input batch in PyTorch's layout, which is NCHW for images. Only its shape is
            used.

    Returns:
        A Flax module with a copy of the weights, under the same state dict names. It takes images
        as NHWC, and starts in training or evaluation mode as `module` is.

    Raises:
        UsageError: The module cannot be converted, or the conversion differs from PyTorch in an
            output, a buffer or a gradient. The message names the layer or the tensor.
    """
    import torch

    from jaxtrain.interop.graphs.source import Source

    if not (isinstance(module, torch.nn.Module) and len(getattr(example, "shape", ())) > 1):
        raise UsageError(
            "from_torch takes a torch.nn.Module, and a batch of inputs as its example."
        )
    source = Source(module)
    conversion = Conversion(lambda _: source, Origin(type(module).__name__))
    conversion.graph(tuple(example.shape[1:]), training=True)
    model = TorchModule(conversion, source.state_dict(), nnx.Rngs(0))
    model.train() if module.training else model.eval()
    return model


def _scope(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        setattr(owner, name, Scope())
    return getattr(owner, name)


def _drawing(key: jax.Array) -> Draw:
    numbers = itertools.count()

    def draw(kind: str, shape: Sequence[int], *arguments: Any) -> jax.Array:
        own = jax.random.fold_in(key, next(numbers))
        return getattr(jax.random, kind)(own, *arguments, shape=tuple(shape))

    return draw
