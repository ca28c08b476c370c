"""cuDNN's fused attention, which serves 16-bit attention that has no extras."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

_WIDTHS = range(8, 129, 8)


def serves(projections: Sequence[Array]) -> bool:
    """JAX refuses it an odd number of tokens, which a class token usually makes."""
    return all(
        x.ndim == 5 and x.dtype.itemsize == 2 and x.shape[1] % 2 == 0 and x.shape[-1] in _WIDTHS
        for x in projections
    )


def attention(
    batch: tuple[tuple[Array, ...], None], *_: None, scale: float, **__: object
) -> dict[str, Array]:
    q, k, v = (part for x in batch[0] for part in jnp.unstack(x, axis=2))
    return {"output": jax.nn.dot_product_attention(q, k, v, scale=scale, implementation="cudnn")}
