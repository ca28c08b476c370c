"""Rewriting primitives as they are lowered, so that derivatives and FLOP counts see the usual."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from jaxtrain.backends.cpu import convolutions, pooling, products, remat


@cache
def install_rewrites() -> bool:
    """Applies to all that this process then compiles for a CPU. False if JAX has no way in."""
    try:
        from jax._src.ad_checkpoint import _remat_lowering, remat_p
        from jax._src.lax.convolution import _conv_general_dilated_lower
        from jax._src.lax.lax import _dot_general_lower
        from jax._src.lax.windowed_reductions import _select_and_scatter_add_impl
    except ImportError:  # they are private, and results are right without them
        return False
    stock: Callable[..., Any] = partial(
        _conv_general_dilated_lower, expand_complex_convolutions=True
    )
    _register(lax.conv_general_dilated_p, stock, convolutions.choose)
    _register(lax.dot_general_p, partial(_dot_general_lower, platform="cpu"), products.choose)
    stock = mlir.lower_fun(partial(_select_and_scatter_add_impl, expand_padding=True), False)
    _register(lax.select_and_scatter_add_p, stock, pooling.choose)
    mlir.register_lowering(remat_p, partial(remat.lower, _remat_lowering), platform="cpu")
    return True


def _register(primitive: Any, stock: Callable[..., Any], choose: Callable[..., Any]) -> None:
    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        arrays = (*ctx.avals_in, *ctx.avals_out)
        if _are_plain(arrays) and (rewrite := choose(*arrays, params)):
            # Under a mesh, gradients carry a sharding that names no axis and has the old rank.
            unsharded = params | {"out_sharding": None}
            return mlir.lower_fun(partial(rewrite, **unsharded), False)(ctx, *operands)
        return stock(ctx, *operands, **params)

    mlir.register_lowering(primitive, lower, platform="cpu")


def _are_plain(arrays: tuple[Any, ...]) -> bool:
    """Floats of one type and of fixed shapes, whose sharding is not part of that type."""
    dtype = arrays[0].dtype
    return jnp.issubdtype(dtype, jnp.floating) and all(
        a.dtype == dtype
        and all(isinstance(size, int) and size for size in a.shape)
        and not any(a.sharding.spec)
        for a in arrays
    )
