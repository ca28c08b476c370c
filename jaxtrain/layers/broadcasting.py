"""Broadcasting that is said aloud. The tests refuse any other change of rank inside a step."""

import jax
from jax.typing import ArrayLike


def like(x: jax.Array, small: ArrayLike) -> jax.Array:
    """`small` with leading axes of length 1, up to the rank of `x`."""
    return jax.lax.broadcast_to_rank(small, x.ndim)
