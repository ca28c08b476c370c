"""A task's model on the devices: its shapes, where each array goes, and its first values."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxtrain.interop.graphs.module import TorchModule
from jaxtrain.interop.mapping import Tensor, named_modules, tensor_map
from jaxtrain.settings import Settings
from jaxtrain.training.sharding import Partitioner, place
from jaxtrain.training.state import Skeleton, split_arrays
from jaxtrain.training.task import Arrays, Task

T = TypeVar("T")


class ShardedModel:
    """It holds no arrays, and knows nothing of optimizers or of the run's length."""

    def __init__(self, task: Task, partitioner: Partitioner) -> None:
        self.task, self.partitioner = task, partitioner
        self.settings: Settings = task.settings
        self.outline, self.tensors = outline(task)
        self.skeleton = Skeleton(self.outline)
        self.params, self.buffers = partitioner.abstract(split_arrays(self.outline))
        """The shape, type and sharding of each array, by path."""

    def bind(self, params: Arrays, buffers: Arrays) -> Any:
        """Inside a compiled function, the module in evaluation mode."""
        module = self.skeleton.bind(*self.partitioner.gather((params, buffers)), jax.random.key(0))
        module.eval()
        return module

    def init(self, weights: dict[str, Any]) -> tuple[Arrays, Arrays]:
        """Fresh parameters and buffers. `weights` replace some of them, by path."""
        abstract = self.params, self.buffers
        return self.create(weights, lambda params, buffers, _: (params, buffers), abstract)

    def create(
        self, weights: dict[str, Any], finish: Callable[[Arrays, Arrays, jax.Array], T], abstract: T
    ) -> T:
        """`finish(params, buffers, seed)`, computed straight into the shards of `abstract`."""

        def create(seed: jax.Array, weights: Arrays) -> T:
            key, _ = jax.random.split(jax.random.key(seed))
            params, buffers = (
                {path: weights.get(path, a).astype(a.dtype) for path, a in arrays.items()}
                for arrays in split_arrays(self.task.build(nnx.Rngs(key)))
            )
            return finish(params, buffers, seed)

        own = self.params | self.buffers
        if own.keys() - weights.keys():
            weights = self._drawn_by_torch() | weights
        placed = {path: place(array, own[path].sharding) for path, array in weights.items()}
        shardings = jax.tree.map(lambda array: array.sharding, abstract)
        # It runs once, so a quick compilation is worth more than quick code.
        quick = {"xla_backend_optimization_level": 1}
        compiled = jax.jit(create, out_shardings=shardings, compiler_options=quick)
        return compiled(np.uint32(self.settings.seed), placed)

    def fixed_paths(self) -> frozenset[str]:
        """The parameters of converted modules that do not require gradients."""
        paths, modules = {t.name: t.path for t in self.tensors}, self._converted()
        return frozenset(paths[prefix + n] for prefix, m in modules for n in m.conversion.fixed)

    def _converted(self) -> list[tuple[str, TorchModule]]:
        modules = named_modules(self.outline)
        return [(name and f"{name}.", m) for name, m in modules if isinstance(m, TorchModule)]

    def _drawn_by_torch(self) -> dict[str, np.ndarray]:
        """The first values of any converted modules, by path."""
        paths, drawn = {t.name: t.path for t in self.tensors}, dict[str, np.ndarray]()
        for prefix, module in self._converted():
            fresh = module.fresh
            tensors = fresh(self.settings.seed) if fresh else module.conversion.state_dict()
            drawn |= {paths[prefix + own]: array for own, array in tensors.items()}
        return drawn


def outline(task: Task) -> tuple[nnx.Module, list[Tensor]]:
    """The root module with shapes for values, and its state dict's entries in PyTorch's order."""
    tensors: list[Tensor] = []

    def build() -> nnx.Module:
        model = task.build(nnx.Rngs(0))
        tensors.extend(tensor_map(model))  # in here, since nnx sorts the attributes on the way out
        return model

    return nnx.eval_shape(build), tensors
