"""Mixup (Zhang et al., arXiv:1710.09412) and cutmix (Yun et al., arXiv:1905.04899)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def partners(batch: Array) -> Array:
    """Each example's partner is its neighbour, so only one row crosses between two devices."""
    return jnp.roll(batch, 1, axis=0)


def mix_images(
    images: Float[Array, "batch h w c"], key: Array, *, mixup: float, cutmix: float, prob: float
) -> tuple[Float[Array, "batch h w c"], Float[Array, ""]]:
    """The images mixed with their partners by one draw, and the share that each keeps."""
    apply_key, choice_key, mixup_key, cutmix_key = jax.random.split(key, 4)
    size = images.shape[1], images.shape[2]
    masks = []
    if mixup:
        masks.append(jnp.full(size, jax.random.beta(mixup_key, mixup, mixup)))
    if cutmix:
        masks.append(_outside_box(cutmix_key, cutmix, size))
    keep = jax.random.choice(choice_key, jnp.stack(masks))
    keep = jnp.where(jax.random.bernoulli(apply_key, prob), keep, 1.0)[None, ..., None]
    return keep * images + (1 - keep) * partners(images), keep.mean()


def _outside_box(key: Array, alpha: float, size: tuple[int, int]) -> Float[Array, "h w"]:
    """0 in a box with a uniform centre, which the border may cut, and 1 elsewhere."""
    share_key, *centre_keys = jax.random.split(key, 3)
    side = jnp.sqrt(1 - jax.random.beta(share_key, alpha, alpha))
    inside = []
    for length, centre_key in zip(size, centre_keys, strict=True):
        offset = jnp.arange(length) - jax.random.randint(centre_key, (), 0, length)
        half = (length * side).astype(int) // 2
        inside.append((-half <= offset) & (offset < half))
    return 1.0 - jnp.outer(inside[0], inside[1])
