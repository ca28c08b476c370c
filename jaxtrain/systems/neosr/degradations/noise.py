"""Gaussian and Poisson noise, with a strength and a choice of grey for each image."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt8

from jaxtrain.systems.neosr.data.degradations import DegradationSettings
from jaxtrain.systems.neosr.degradations.canvas import Canvas

_SMALL_RATE = 8
_TERMS = 26  # at that rate, a larger count has a chance of 1e-7


def add_noise(canvas: Canvas, key: Array, settings: DegradationSettings) -> Canvas:
    kind_key, strength_key, grey_key, field_key = jax.random.split(key, 4)
    planes = canvas.planes
    each = (len(planes), 1, 1, 1)
    grey = jax.random.bernoulli(grey_key, settings.gray_noise_prob, each)
    normal = jax.random.normal(field_key, planes.shape)
    normal = jnp.where(grey, normal[:, :1], normal)

    def strength(least: float, most: float) -> Array:
        return jax.random.uniform(strength_key, each, minval=least, maxval=most)

    noise = jax.lax.cond(
        jax.random.bernoulli(kind_key, settings.gaussian_noise_prob),
        lambda: strength(*settings.noise_range) / 255 * normal,
        lambda: strength(*settings.poisson_scale_range) * _shot_noise(canvas, normal, grey),
    )
    return canvas._replace(planes=(planes + noise).clip(0, 1))


def poisson(rate: Float[Array, "*shape"], normal: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Poisson counts at the quantiles of standard normal draws.

    `jax.random.poisson` redraws the whole array until its unluckiest element is accepted. This
    takes one pass: small rates sum the distribution, and larger ones use the expansion of Giles
    (2016, Algorithm 955), whose probabilities are within 0.001 of the exact ones.
    """
    quantile, term = jax.scipy.special.ndtr(normal), jnp.exp(-rate)
    below, small = term, jnp.zeros_like(rate)
    for count in range(1, _TERMS + 1):
        small += below < quantile
        term *= rate / count
        below += term
    root = jnp.sqrt(jnp.maximum(rate, _SMALL_RATE))
    large = rate + root * normal + (2 + normal**2) / 6 - normal * (2 + normal**2) / (72 * root)
    return jnp.where(rate < _SMALL_RATE, small, jnp.floor(large).clip(0))


def count_levels(levels: UInt8[Array, "batch c h w"], inside: Bool[Array, "h w"]) -> Array:
    """How many of the values 0 to 255 each image has. Bit sets need no scatter and no sort."""
    bits = jnp.where(inside[None, None], jnp.uint32(1) << (levels % 32).astype(jnp.uint32), 0)
    words = jax.lax.reduce(
        [jnp.where(levels // 32 == word, bits, 0) for word in range(8)],
        [jnp.uint32(0)] * 8,
        lambda first, second: [a | b for a, b in zip(first, second, strict=True)],
        (1, 2, 3),
    )
    return jax.lax.population_count(jnp.stack(words)).sum(axis=0)


def _shot_noise(canvas: Canvas, normal: Array, grey: Array) -> Array:
    """White stands for as many photons as the image has levels, rounded up to a power of two."""
    planes = canvas.planes
    if planes.shape[1] == 3:
        luma = 0.2989 * planes[:, :1] + 0.587 * planes[:, 1:2] + 0.114 * planes[:, 2:]
        planes = jnp.where(grey, luma, planes)
    levels = jnp.round(planes * 255).clip(0, 255)
    count = count_levels(levels.astype(jnp.uint8), canvas.inside())
    photons = (1 << (32 - jax.lax.clz(count - 1)))[:, None, None, None]
    return poisson(levels / 255 * photons, normal) / photons - levels / 255
