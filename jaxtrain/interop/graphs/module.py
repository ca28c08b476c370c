"""A converted torch module as an `nnx.Module`, whose arrays keep their names and layouts."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxtrain.errors import UsageError
from jaxtrain.interop.graphs.interpreter import ConversionError, apply
from jaxtrain.interop.graphs.products import Draw
from jaxtrain.layers.standard import at_least_float32

if TYPE_CHECKING:
    import torch

    from jaxtrain.interop.graphs.conversion import Conversion

_STATISTICS = ("running_mean", "running_var")


class Scope(nnx.Module):
    """A submodule, of which only the tensors are left."""


class TorchModule(nnx.Module):
    """It takes images as NHWC, and gives feature maps so. Each new size is converted and proved."""

    def __init__(
        self,
        conversion: "Conversion",
        tensors: Mapping[str, Any],
        rngs: nnx.Rngs,
        fresh: Callable[[int], dict[str, np.ndarray]] | None = None,
    ) -> None:
        self.conversion, self.dropout_rngs = conversion, rngs["dropout"].fork()
        self.fresh = fresh
        """From a seed to a new state dict. PyTorch draws it, so `tensors` may be placeholders."""
        self.deterministic = False  # the switch of `train()` and `eval()`
        self.dtype: DTypeLike | None = None
        reserved = set(vars(self))
        for name, first in conversion.first_names.items():
            *scopes, last = name.split(".")
            if name.partition(".")[0] in reserved or any(
                hasattr(Scope, n) for n in name.split(".")
            ):
                raise ConversionError("Flax or jaxtrain uses a part of this name. Rename it.", name)
            owner: Any = reduce(_scope, scopes, self)
            kind: Any = nnx.BatchStat if last in _STATISTICS else nnx.Variable
            kind = nnx.Param if name in conversion.parameters else kind
            setattr(
                owner, last, kind(jnp.asarray(tensors[name])) if first == name else self._at(first)
            )
            if kind is nnx.BatchStat:
                owner.use_running_average = False

    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (x.shape[3], *x.shape[1:3]) if x.ndim == 4 else x.shape[1:]
        graph = self.conversion.graph(shape, training=not self.deterministic)
        tensors = {name: self._at(name)[...] for name in graph.tensors.values()}
        key = jax.random.key(0) if self.deterministic else self.dropout_rngs()
        keys = key if graph.takes_any_batch else jax.random.split(key, len(x))
        held = [name for name in graph.mutations if self._is_held(name)]
        x = at_least_float32(jnp.asarray(x))
        output, changed = apply(graph, tensors, x, keys, _drawing, dtype=self.dtype, held=held)
        for name in changed.keys() - held:
            self._at(name)[...] = changed[name].astype(tensors[name].dtype)
        return output

    def _at(self, name: str) -> Any:
        return reduce(getattr, filter(None, name.split(".")), self)

    def _is_held(self, buffer: str) -> bool:
        return getattr(self._at(buffer.rpartition(".")[0]), "use_running_average", False)


def from_torch(module: "torch.nn.Module", example: "torch.Tensor") -> nnx.Module:
    """A Flax module that computes what a PyTorch module does, with a copy of its weights.

    It takes images as NHWC, starts in the mode that `module` is in, and has the same state dict.

    Args:
        module: It takes one tensor and returns one.
        example: A batch as PyTorch takes it, so NCHW for images. Only its shape is used.

    Raises:
        UsageError: The module cannot be converted, or the conversion differs from it in an
            output, a buffer or a gradient. The message names the layer or the tensor.
    """
    import torch

    from jaxtrain.interop.graphs.conversion import Conversion

    if not (isinstance(module, torch.nn.Module) and len(getattr(example, "shape", ())) > 1):
        raise UsageError("from_torch takes a torch.nn.Module, and a batch as its example.")
    conversion = Conversion(module)
    conversion.graph(tuple(example.shape[1:]), training=True)
    model = TorchModule(conversion, conversion.state_dict(), nnx.Rngs(0))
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
