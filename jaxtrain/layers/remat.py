"""Rematerialisation: recompute a block in the backward pass instead of storing its activations."""

from typing import Any

from flax import nnx
from jax import Array

from jaxtrain.layers.norm import added
from jaxtrain.layers.probe import Probe


def rematerialized(
    block: nnx.Module, x: Array, update: Array | None, *args: Any, probe: Probe
) -> tuple[Array, None]:
    """`block(x, update, *args, probe=probe)`, keeping only the arguments for the backward pass.

    The block's own update is added here, so that one array is kept of the two.
    """

    @nnx.remat
    def call(block: Any, *args: Any) -> tuple[Array, dict[str, dict[str, Array]]]:
        # Records must leave a transformation as results, not as side effects.
        inner = Probe(*probe.found)
        return added(*block(*args, probe=inner)), inner.found

    output, found = call(block, x, update, *args)
    probe.absorb(found)
    return output, None
