"""The patch embedding of vision transformers."""

from typing import ClassVar

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxtrain.layers.broadcasting import like
from jaxtrain.layers.precision import autocast
from jaxtrain.layers.standard import fan_in_uniform


class PatchProjection(nnx.Module):
    """A convolution whose stride equals its kernel, written as the matrix product that it is."""

    torch_layout: ClassVar = {"kernel": ("weight", (3, 2, 0, 1))}

    def __init__(self, patch: int, channels: int, dim: int, *, rngs: nnx.Rngs) -> None:
        init = fan_in_uniform(patch * patch * channels)
        self.kernel = nnx.Param(init(rngs.params(), (patch, patch, channels, dim)))
        self.bias = nnx.Param(init(rngs.params(), (dim,)))
        self.dtype: DTypeLike | None = None

    def __call__(self, images: Float[Array, "batch h w c"]) -> Float[Array, "batch rows cols dim"]:
        return autocast(_project, images, self.kernel[...], self.bias[...], dtype=self.dtype)


def project_patches(x: Array, kernel: Float[Array, "p q channels dim"]) -> Array:
    p, q, _, dim = kernel.shape
    x = x[:, : x.shape[1] // p * p, : x.shape[2] // q * q]  # a convolution drops the remainder too
    x = rearrange(x, "b (h p) (w q) c -> b h w (p q c)", p=p, q=q)
    return jnp.dot(x, kernel.reshape(-1, dim))


def _project(x: Array, kernel: Array, bias: Array) -> Array:
    return project_patches(x, kernel) + like(x, bias)


class PatchEmbed(nnx.Module):
    """Images to tokens in row-major order."""

    def __init__(self, patch: int, channels: int, dim: int, *, rngs: nnx.Rngs) -> None:
        self.proj = PatchProjection(patch, channels, dim, rngs=rngs)

    def __call__(self, images: Float[Array, "batch h w c"]) -> Float[Array, "batch tokens dim"]:
        return rearrange(self.proj(images), "b h w d -> b (h w) d")
