"""The loss that JPEG causes, as neosr and BasicSR simulate it."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from einops import rearrange, reduce, repeat
from jaxtyping import Array, Float
from scipy.fft import dct

from jaxtrain.systems.neosr.degradations.canvas import Canvas

# The quantisation tables of ITU-T T.81, annex K.
_LUMA = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA = np.pad(
    [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]],
    (0, 4),
    constant_values=99,
)
_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)
_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
_DCT = dct(np.eye(8), axis=0, norm="ortho")
_BLOCK_DCT = np.kron(_DCT, _DCT)

_product = partial(jnp.matmul, precision="highest")


def compress(canvas: Canvas, quality: Float[Array, " batch"]) -> Canvas:
    """A round trip at each image's quality. Beyond its border, an image's last blocks are black."""
    channels, rows, columns = canvas.planes.shape[1:]
    x = jnp.where(canvas.inside(), canvas.planes.clip(0, 1), 0) * 255 - 128
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -rows % 16), (0, -columns % 16)], constant_values=-128)
    factor = jnp.where(quality < 50, 50 / quality, 2 - quality / 50)
    factor = jnp.maximum(factor, 1e-6)  # it is 0 at quality 100
    if channels == 1:
        x = _quantised(x, _LUMA, factor)
    else:
        x = _mixed(_TO_YCBCR, x)
        chroma = reduce(x[:, 1:], "b c (h 2) (w 2) -> b c h w", "mean")
        chroma = repeat(_quantised(chroma, _CHROMA, factor), "b c h w -> b c (h 2) (w 2)")
        x = _mixed(_TO_RGB, jnp.concatenate([_quantised(x[:, :1], _LUMA, factor), chroma], axis=1))
    return canvas._replace(planes=((x[..., :rows, :columns] + 128) / 255).clip(0, 1))


def _quantised(planes: Array, table: np.ndarray, factor: Array) -> Array:
    blocks = rearrange(planes, "b c (h i) (w j) -> b c h w (i j)", i=8, j=8)
    # Transposed, as in the originals, though not in JPEG files.
    steps = table.T.reshape(1, 1, 1, 1, -1) * factor[:, None, None, None, None]
    blocks = _product(jnp.round(_product(blocks, _BLOCK_DCT.T) / steps) * steps, _BLOCK_DCT)
    return rearrange(blocks, "b c h w (i j) -> b c (h i) (w j)", i=8)


def _mixed(matrix: np.ndarray, planes: Array) -> Array:
    """Three products, which fuse with their neighbours where a matrix product would not."""
    return sum(
        (matrix[None, :, c, None, None] * planes[:, c, None] for c in range(3)), jnp.float32(0)
    )
