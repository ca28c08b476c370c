"""Keeping a computation on the device that holds its examples."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def on_each_device(function: Callable[..., Any], batch: Any, *weights: Any) -> Any:
    """`function(batch, *weights)`, for a function that treats each example by itself.

    `batch` and the result are arrays, or trees of them, whose first axis is the examples.

    XLA cannot divide a kernel of ours among the devices. And it sums a gradient over them as soon
    as the batch is summed out of it: in 16 bits, or before a layer has folded up its expanded
    weights. Here the gradients of `weights` themselves are what is sent.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or mesh.manual_axes or len(jax.tree.leaves(batch)[0]) % mesh.size:
        return function(batch, *weights)
    rows = PartitionSpec(mesh.axis_names)
    specs = (rows, *[PartitionSpec()] * len(weights))
    return jax.shard_map(function, in_specs=specs, out_specs=rows, check_vma=False)(batch, *weights)
