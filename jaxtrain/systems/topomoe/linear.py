"""Linear layers with several experts' weights."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxtrain.layers.locality import on_each_device
from jaxtrain.layers.mixing import mix_experts
from jaxtrain.layers.precision import autocast
from jaxtrain.layers.standard import small_normal


class _Experts(nnx.Module):
    """One kernel and bias per expert."""

    torch_layout: ClassVar[dict] = {"kernel": ("weight", (0, 2, 1))}

    def __init__(
        self, in_dim: int, out_dim: int, *, experts: int, use_bias: bool = True, rngs: nnx.Rngs
    ) -> None:
        self.kernel = nnx.Param(small_normal(rngs.params(), (experts, in_dim, out_dim)))
        self.bias = nnx.Param(jnp.zeros((experts, out_dim))) if use_bias else nnx.data(None)
        self.dtype: DTypeLike | None = None


class ExpertLinear(_Experts):
    """Each expert maps its own share of the tokens."""

    def __call__(
        self, x: Float[Array, "batch experts share in_dim"]
    ) -> Float[Array, "batch experts share out_dim"]:
        def product(x: Array, kernel: Array, bias: Array | None) -> Array:
            y = jnp.einsum("besi,eio->beso", x, kernel)
            return y if bias is None else y + bias[:, None]

        bias = None if self.bias is None else self.bias[...]
        return autocast(product, x, self.kernel[...], bias, dtype=self.dtype)


class SquareLinear(ExpertLinear):
    """Each expert maps one square of the token grid. Squares are in row-major order."""

    def __call__(
        self, x: Float[Array, "batch tokens in_dim"]
    ) -> Float[Array, "batch tokens out_dim"]:
        squares = round(self.kernel.shape[0] ** 0.5)
        side = round(x.shape[1] ** 0.5) // squares
        sizes = {"r": squares, "c": squares, "h": side, "w": side}
        y = super().__call__(rearrange(x, "b (r h c w) d -> b (r c) (h w) d", **sizes))
        return rearrange(y, "b (r c) (h w) d -> b (r h c w) d", **sizes)


class MixedLinear(_Experts):
    """Position n uses the kernel Σ_e maps[n, e] · kernel[e], and the bias mixed likewise."""

    torch_layout: ClassVar = {"kernel": ("weight", (2, 1, 0)), "bias": ("bias", (1, 0))}

    def __call__(
        self, x: Float[Array, "batch tokens in_dim"], maps: Float[Array, "tokens experts"]
    ) -> Float[Array, "batch tokens out_dim"]:
        bias = None if self.bias is None else self.bias[...]
        x = x.astype(self.dtype or jnp.result_type(x, self.kernel[...]))
        return on_each_device(_mixed_linear, x, self.kernel[...], bias, maps)


@jax.checkpoint  # what it expands is cheap to make again, and far larger than its input
def _mixed_linear(x: Array, kernel: Array, bias: Array | None, maps: Array) -> Array:
    batch, experts = len(x), len(kernel)
    # Products per position and weight: experts + batch when the kernels are mixed first, and
    # experts · batch when the outputs are. The first also stores a kernel per position.
    if 2 * (experts + batch) < experts * batch:
        # With positions first, neither pass has to transpose those kernels.
        y = (x.swapaxes(0, 1) @ mix_experts(maps, kernel, x.dtype)).swapaxes(0, 1)
    else:
        outputs = jnp.einsum("bni,eio->bneo", x, kernel.astype(x.dtype))
        y = jnp.einsum("bneo,ne->bno", outputs, maps.astype(x.dtype))
    return y if bias is None else y + mix_experts(maps, bias, x.dtype)[None]
