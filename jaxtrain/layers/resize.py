"""Resizing that equals `torch.nn.functional.interpolate`.

`jax.image.resize` has another cubic kernel and other borders, and cannot align corners.
"""

import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxtrain.layers.broadcasting import like

Mode = Literal["bilinear", "bicubic"]

_REACH = {"bilinear": 1, "bicubic": 2}


def resize(
    images: Float[Array, "*batch height width channels"],
    size: tuple[float, float],
    mode: Mode = "bilinear",
    *,
    antialias: bool = False,
    align_corners: bool = False,
) -> Float[Array, "*batch new_height new_width channels"]:
    """A fractional `size` sets the spacing of the samples, and their number is rounded up."""
    if antialias and align_corners:
        raise ValueError("resize() cannot both antialias and align corners.")
    x = jnp.asarray(images, jnp.promote_types(images.dtype, jnp.float32))
    for length in reversed(size):  # the width, and with the axes swapped the height
        sources, weights = _taps(x.shape[-2], length, mode, antialias, align_corners)
        taps = x[..., sources, :]
        x = jnp.sum(taps * like(taps, weights[..., None].astype(x.dtype)), axis=-2)
        x = x.swapaxes(-2, -3)
    return x.astype(images.dtype) if jnp.issubdtype(images.dtype, jnp.floating) else x


def resize_matrix(
    shape: tuple[int, int],
    old: int | Array,
    new: int | Array,
    mode: Mode | Literal["area"],
    *,
    step: Array | None = None,
    start: int | Array = 0,
) -> Float[Array, "outputs inputs"]:
    """Resizing along one axis, for lengths that are traced. It does not antialias.

    The matrix takes the first `old` inputs to the `new` outputs from `start` on. Its other rows
    mean nothing. `step` is the inverse of PyTorch's `scale_factor`, where that was given.
    """
    outputs, inputs = jnp.arange(shape[0])[:, None] - start, jnp.arange(shape[1])[None]
    if mode == "area":
        first, end = outputs * old // new, -(-(outputs + 1) * old // new)
        return ((inputs >= first) & (inputs < end)) / (end - first)
    centres = (outputs + 0.5) * (jnp.divide(old, new) if step is None else step) - 0.5
    reach, matrix = _REACH[mode], jnp.zeros(shape)
    for offset in range(1 - reach, reach + 1):
        source = jnp.floor(centres) + offset
        distance = jnp.abs(source - centres)
        weight = 1 - distance if mode == "bilinear" else _cubic(distance, a=-0.75)
        matrix += weight * (inputs == jnp.clip(source, 0, old - 1))
    return matrix


def resample_positions(
    table: Float[Array, "*batch positions dim"],
    grid: tuple[int, int],
    *,
    prefix: int = 0,
    antialias: bool = True,
) -> Float[Array, "*batch new_positions dim"]:
    """A table of a square grid's positions, for another grid. The defaults are timm's.

    The first `prefix` rows belong to class and register tokens, and stay as they are.
    """
    *batch, rows, dim = table.shape
    side = math.isqrt(rows - prefix)
    if grid == (side, side):
        return table
    patches = table[..., prefix:, :].reshape(*batch, side, side, dim)
    patches = resize(patches, grid, "bicubic", antialias=antialias).reshape(*batch, -1, dim)
    return jnp.concatenate([table[..., :prefix, :], patches], axis=-2)


def _taps(
    old: int, new: float, mode: Mode, antialias: bool, align_corners: bool
) -> tuple[Int[np.ndarray, "new taps"], Float[np.ndarray, "new taps"]]:
    """Along one axis, the inputs that each output reads, and their weights."""
    if align_corners:
        centres = np.linspace(0, old - 1, math.ceil(new))
    else:
        centres = (np.arange(new) + 0.5) * old / new - 0.5
    stretch = max(old / new, 1) if antialias else 1
    reach = math.ceil(_REACH[mode] * stretch)
    sources = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(sources - centres[:, None]) / stretch
    if mode == "bilinear":
        weights = np.maximum(1 - distances, 0)
    else:
        weights = _cubic(distances, a=-0.5 if antialias else -0.75)
    if antialias:  # as in Pillow, taps beyond the border are dropped; otherwise they repeat it
        weights = weights * ((sources >= 0) & (sources < old))
        weights /= weights.sum(axis=1, keepdims=True)
    return sources.clip(0, old - 1), weights


def _cubic(d: Any, a: float) -> Any:
    """Keys' cubic convolution kernel, for NumPy's arrays and for JAX's."""
    near, far = ((a + 2) * d - (a + 3)) * d**2 + 1, a * (d - 1) * (d - 2) ** 2
    return near * (d <= 1) + far * ((d > 1) & (d < 2))
