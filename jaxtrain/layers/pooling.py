"""Max pooling whose gradient needs no scatter."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

Maps = Float[Array, "batch _height _width _channels"]


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def max_pool(x: Maps, window: int, stride: int, padding: int = 0) -> Maps:
    """`torch.nn.MaxPool2d`. The gradient goes to the first of a window's highest pixels.

    XLA's own gradient scatters through arrays of indices, and sorts them to be deterministic.
    Ours keeps a byte for each output, which says where in the window it came from.
    """
    return nnx.max_pool(x, (window,) * 2, (stride,) * 2, ((padding, padding),) * 2)


@max_pool.defjvp
def _follow_the_winner(
    window: int, stride: int, padding: int, x: tuple[Maps], change: tuple[Maps]
) -> tuple[Maps, Maps]:
    def taps(maps: Maps, border: float) -> list[Maps]:
        """For each place in the window, the pixels that it meets as the window slides."""
        sides = padding, padding
        maps = jnp.pad(maps, ((0, 0), sides, sides, (0, 0)), constant_values=border)
        n, height, width, c = maps.shape
        return [
            jax.lax.slice(
                maps,
                (0, i, j, 0),
                (n, height - window + i + 1, width - window + j + 1, c),
                (1, stride, stride, 1),
            )
            for i, j in itertools.product(range(window), repeat=2)
        ]

    best, *others = taps(*x, -jnp.inf)
    winner = jnp.zeros(best.shape, jnp.int8)
    for index, pixels in enumerate(others, start=1):
        winner, best = jnp.where(pixels > best, index, winner), jnp.maximum(pixels, best)
    # Without the barrier, XLA keeps the input instead, and searches it again for every tap.
    winner = jax.lax.optimization_barrier(winner)
    first, *rest = (jnp.where(winner == i, tap, 0) for i, tap in enumerate(taps(*change, 0)))
    return best, sum(rest, first)
