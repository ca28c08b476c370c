"""cuDNN's fused attention, which serves 16-bit attention that has no extras."""

import jax
import jax.numpy as jnp
from jax import Array


def serves(projection: Array) -> bool:
    width = projection.shape[-1]
    return projection.ndim == 5 and projection.dtype.itemsize == 2 and width in range(8, 129, 8)


def attention(
    batch: tuple[tuple[Array, ...], None], *_: None, scale: float, **__: object
) -> dict[str, Array]:
    q, k, v = (part for x in batch[0] for part in jnp.unstack(x, axis=2))
    return {"output": jax.nn.dot_product_attention(q, k, v, scale=scale, implementation="cudnn")}
