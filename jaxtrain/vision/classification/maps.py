"""The maps inside a model that figures show, cut down while they are on the devices."""

import math
from collections.abc import Iterable

from jaxtyping import Array, Float

from jaxtrain.layers.probe import Probe
from jaxtrain.layers.standard import unit
from jaxtrain.training.task import Arrays

KINDS = {
    "attention_maps": "attention",
    "pool_maps": "pool",
    "expert_maps": "experts",
    "feature_maps": "features",
}
"""What a model records for each figure."""

# A figure has a cell for each pair of positions, so a finer grid would fill the memory.
_MOST_POSITIONS = 24 * 24


def probe_for(figures: Iterable[str]) -> Probe:
    return Probe(*(KINDS[name] for name in figures if name in KINDS))


def shown(probe: Probe) -> dict[str, Arrays]:
    """A matrix for each kind and layer that can be drawn."""
    return {
        kind: {
            layer: _first_example(kind, value)
            for layer, value in found.items()
            if _can_be_drawn(kind, value.shape)
        }
        for kind, found in probe.found.items()
    }


def _can_be_drawn(kind: str, shape: tuple[int, ...]) -> bool:
    """A user's model may record pooled features, or positions that make no square."""
    if kind == "features" and len(shape) != 3:
        return False
    grids = shape[-2:] if kind in ("attention", "pool") else shape[-2:-1]
    is_square = all(math.isqrt(count) ** 2 == count for count in grids)
    return is_square and (kind == "experts" or shape[-2] <= _MOST_POSITIONS)


def _first_example(kind: str, value: Array) -> Float[Array, "positions columns"]:
    """The one matrix of a layer that its figure shows. The rest never leaves the device."""
    if kind == "attention":
        return value[0, 0]
    if kind == "features":
        return unit(value[0]) @ unit(value[0]).T
    return value[0] if value.ndim == 3 else value  # expert maps may have no batch axis
