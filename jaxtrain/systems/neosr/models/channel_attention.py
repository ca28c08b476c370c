"""Attention among channels (Ali et al., arXiv:2106.09681), for DAT and OmniSR.

It does not go through `attend`: here a head's few channels are the tokens and its pixels are their
features, so the weights are a tiny matrix and a fused kernel has nothing to save.
"""

import jax
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.layers.broadcasting import like
from jaxtrain.layers.standard import at_least_float32, unit


def attend_channels(
    qkv: Float[Array, "*batch pixels features"],
    temperature: Float[Array, "heads 1 1"],
    drop: nnx.Dropout | None = None,
) -> Float[Array, "*batch pixels channels"]:
    """Each channel becomes a mean of its head's, weighted by softmax(temperature · cosine)."""
    q, k, v = rearrange(qkv, "... n (qkv h d) -> qkv ... h d n", qkv=3, h=len(temperature))
    cosines = at_least_float32(unit(q).astype(v.dtype) @ unit(k).astype(v.dtype).mT)
    shares = jax.nn.softmax(cosines * like(cosines, temperature))
    shares = shares if drop is None else drop(shares)
    return rearrange(shares.astype(v.dtype) @ v, "... h d n -> ... n (h d)")
