"""Multi-head attention for every model: a fused kernel where the step has one, else products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxtrain.backends.cuda import cudnn, kernels
from jaxtrain.backends.cuda.attention_trials import attention_trials
from jaxtrain.layers.broadcasting import like
from jaxtrain.layers.locality import on_each_device
from jaxtrain.layers.standard import at_least_float32

Projection = Float[Array, "*batch tokens parts heads width"]
Rows = Float[Array, "*batch heads queries"]

_WIDEST_HEAD = 256
_UNASKED: Any = None


class Attended(NamedTuple):
    """All but the output are None unless they were asked for."""

    output: Float[Array, "*batch queries dim"]
    cost: Rows = _UNASKED
    entropy: Rows = _UNASKED
    weights: Float[Array, "*batch heads queries keys"] = _UNASKED


def split_heads(x: Float[Array, "*batch tokens features"], parts: int, heads: int) -> Projection:
    return x.reshape(*x.shape[:-1], parts, heads, -1)


def attend(
    projections: Sequence[Projection],
    *,
    scale: float | None = None,
    bias: Float[Array, "heads queries keys"] | None = None,
    mask: Float[Array, "windows queries keys"] | None = None,
    drop: nnx.Dropout | None = None,
    cost: Float[Array, "queries keys"] | None = None,
    entropy: bool = False,
    weights: bool = False,
) -> Attended:
    """softmax(scale · q kᵀ + bias + mask) v. The softmax and what reads it are in float32.

    Args:
        projections: Arrays whose parts, in order, are q, k and v. One linear layer may give two
            or three of them, and a kernel reads them where they lie.
        scale: 1 / √width by default.
        mask: A constant for each window, which is the last axis of the batch.
        drop: Dropout on the weights.
        cost: A constant for each connection. Each row's weighted sum of it is returned.
        entropy: Return the entropy of each row of weights.
        weights: Return the weights. They take much memory, and only the plain form has them.
    """
    *batch, queries, _, heads, width = projections[0].shape
    keys, scale = projections[-1].shape[-4], scale or width**-0.5
    kept, keep = None, 1.0
    if drop is not None and drop.rate and not drop.deterministic:
        kept, keep = drop(jnp.ones((*batch, heads, queries, keys))) > 0, 1 - drop.rate

    arguments = (tuple(projections), kept), bias, mask, cost
    options: dict[str, Any] = {"scale": scale, "keep": keep, "entropy": entropy}
    names = []
    if not weights and width <= _WIDEST_HEAD:
        has_extras = entropy or any(x is not None for x in (kept, bias, mask, cost))
        if not has_extras and cudnn.serves(projections):
            names.append("cudnn_attention")
        names.append("attention")
    is_exact = cost is not None or projections[0].dtype.itemsize > 2
    check: dict[str, Any] = {
        "optional": "entropy" if entropy else None,
        "trials": attention_trials(keys, scale, keeps_small_gradients=is_exact),
    }
    if fused := kernels.select(names, plain_attention, arguments, **check, **options):
        found = on_each_device(fused, *arguments)
    else:
        found = plain_attention(*arguments, **options, weights=weights)
    return Attended(**found | {"output": found["output"].reshape(*batch, queries, heads * width)})


def plain_attention(
    batch: tuple[tuple[Projection, ...], Bool[Array, "*batch heads queries keys"] | None],
    bias: Array | None,
    mask: Array | None,
    cost: Array | None,
    *,
    scale: float,
    keep: float,
    entropy: bool,
    weights: bool = False,
) -> dict[str, Array]:
    """By matrix products. On a CPU they are faster than `jax.nn.dot_product_attention`."""
    projections, kept = batch
    q, k, v = (part.swapaxes(-2, -3) for x in projections for part in jnp.unstack(x, axis=-3))
    logits = at_least_float32(q * scale @ k.mT)
    if mask is not None:
        mask = jax.lax.stop_gradient(mask)[:, None]
        bias = mask if bias is None else like(mask, bias) + mask
    shares = _softmax(logits if bias is None else logits + like(logits, bias))
    if kept is not None:
        shares = jnp.where(kept, shares / keep, 0)
    found = {"output": (shares.astype(v.dtype) @ v).swapaxes(-2, -3)}
    if cost is not None:
        found["cost"] = jnp.sum(like(shares, jax.lax.stop_gradient(cost)) * shares, axis=-1)
    if entropy:
        found["entropy"] = -jnp.sum(shares * jnp.log(shares + 1e-8), axis=-1)
    return found | {"weights": shares} if weights else found


@jax.custom_jvp
def _softmax(logits: Array) -> Array:
    """Its derivative reads only the result. JAX's keeps the exponentials as well."""
    return jax.nn.softmax(logits)


_softmax.defjvps(lambda dx, y, _: y * (dx - jnp.sum(y * dx, axis=-1, keepdims=True)))
