"""Sliced Wasserstein distances between the patches of two images.

The multiscale colour distance is from He et al., arXiv:2407.10181.
"""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from jaxtrain.systems.neosr.losses.colour import to_cielab
from jaxtrain.systems.neosr.losses.criteria import Images, Scalar, mean_penalty
from jaxtrain.systems.neosr.losses.filtering import blur, correlate
from jaxtrain.systems.neosr.losses.settings import MsswdSettings

Filters = Float[Array, "side side channels filters"]

_BINOMIAL = np.array([1, 4, 6, 4, 1]) / 16


def sliced_distance(a: Images, b: Images, filters: Filters, stride: int) -> Scalar:
    """The mean difference between each image's sorted responses to each filter."""

    def responses(images: Images) -> Array:
        projected = correlate(images, filters, stride=(stride, stride))
        return jnp.sort(rearrange(projected, "b h w f -> b f (h w)"))

    return mean_penalty("l1", responses(a) - responses(b))


def draw_filters(key: Array, settings: MsswdSettings) -> Float[Array, "levels side side 3 filters"]:
    """Directions in the space of patches, uniform on its sphere."""
    side = settings.patch_size
    filters = jax.random.normal(key, (settings.num_scale, side, side, 3, settings.num_proj))
    return filters / jnp.linalg.vector_norm(filters, axis=(1, 2, 3), keepdims=True)


def msswd_loss(output: Images, target: Images, key: Array, settings: MsswdSettings) -> Scalar:
    reach = (settings.patch_size // 2,) * 2
    pair, distances = [output, target], []
    for level, filters in enumerate(draw_filters(key, settings), start=1):
        if settings.levels == "all" or level == settings.num_scale:
            a, b = (jnp.pad(to_cielab(x), [(0, 0), reach, reach, (0, 0)], "reflect") for x in pair)
            distances.append(sliced_distance(a, b, filters, settings.stride))
        pair = [blur(x, _BINOMIAL, "reflect")[:, ::2, ::2] for x in pair]
    # neosr divides by the number of levels, though it counts only one.
    return 0.1 * jnp.stack(distances).sum() / settings.num_scale
