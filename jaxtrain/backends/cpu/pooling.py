"""The gradient of max pooling, which XLA turns into a scatter with four indices for each value."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MOST_TAPS = 9  # each is an operation of its own, which takes time to compile


def choose(errors: Any, images: Any, out: Any, params: dict[str, Any]) -> Any:
    is_small = math.prod(params["window_dimensions"]) <= _MOST_TAPS
    return _by_taps if params["select_prim"] is lax.ge_p and is_small else None


def _by_taps(
    errors: Array,
    images: Array,
    *,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    **_: Any,
) -> Array:
    """Each window's error goes to the first of its highest pixels."""
    taps = np.array(list(itertools.product(*map(range, window_dimensions))))
    reach = (np.array(errors.shape) - 1) * window_strides + 1
    # Without the barriers, XLA repeats their work for every tap.
    padded = lax.optimization_barrier(jnp.pad(images, padding, constant_values=-jnp.inf))
    best, *others = (lax.slice(padded, tap, tap + reach, window_strides) for tap in taps)
    winner = jnp.zeros(errors.shape, jnp.int32)
    for index, pixels in enumerate(others, start=1):
        winner, best = jnp.where(pixels > best, index, winner), jnp.maximum(pixels, best)
    winner = lax.optimization_barrier(winner)

    def spread(index: int) -> Array:
        low = taps[index] - np.array(padding)[:, 0]
        widths = np.stack([low, images.shape - low - reach, np.subtract(window_strides, 1)], 1)
        own = jnp.where(winner == index, errors, 0)
        return lax.pad(own, jnp.zeros((), errors.dtype), list(map(tuple, widths.tolist())))

    return sum(map(spread, range(1, len(taps))), spread(0))
