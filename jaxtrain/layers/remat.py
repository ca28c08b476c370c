"""Rematerialisation: recompute a block in the backward pass instead of storing its activations."""

from typing import Any

from flax import nnx
from jax import Array

from jaxtrain.layers.probe import Probe


def rematerialized(block: nnx.Module, *args: Any, probe: Probe) -> Any:
    """`block(*args, probe=probe)`, keeping only the arguments for the backward pass."""

    @nnx.remat
    def call(block: Any, *args: Any) -> tuple[Any, dict[str, dict[str, Array]]]:
        # Records must leave a transformation as results, not as side effects.
        inner = Probe(*probe.found)
        return block(*args, probe=inner), inner.found

    output, found = call(block, *args)
    probe.absorb(found)
    return output
