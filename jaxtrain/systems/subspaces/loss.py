"""The nuclear-norm loss, and its known optimum.

With embeddings X and 0/1 labels Y, the loss is ‖[Y X]‖* − α‖X‖* + β‖X‖₂². The first term draws X
into the span of Y's columns, the second keeps it from collapsing, and the third bounds it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxtrain.layers.standard import at_least_float32
from jaxtrain.systems.subspaces.settings import Kernel

# Eigenvalues below this share of the largest are rounding noise, whose root has a huge slope.
_NOISE = 1e-6


def nuclear_loss(
    outputs: Float[Array, "batch outputs"],
    labels: Shaped[Array, "batch labels"],
    *,
    kernel: Kernel,
    alpha: float,
    beta: float,
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """The loss of a whole batch, which is no mean over its rows, and the two nuclear norms."""
    x = at_least_float32(outputs)
    y = labels.astype(x.dtype)
    if kernel == "linear":
        # The singular vectors have no finite gradient where values repeat. The values have one.
        own, joint = (jnp.linalg.svd(m, compute_uv=False) for m in (x, jnp.hstack([y, x])))
    else:
        x, scale = x[:, :-1], x[:, -1]
        gram = jnp.outer(scale, scale) * gaussian(x, x)
        own, joint = _roots(gram), _roots(y @ y.T + gram)
    x_norm, z_norm = own.sum(), joint.sum()
    return z_norm - alpha * x_norm + beta * own[0] ** 2, {"x_norm": x_norm, "z_norm": z_norm}


def gaussian(a: Float[Array, "n dim"], b: Float[Array, "m dim"]) -> Float[Array, "n m"]:
    # A norm has no gradient at zero, and ‖a‖² + ‖b‖² − 2ab cancels for near neighbours.
    return jnp.exp(-jnp.square(a[:, None] - b[None]).sum(axis=-1))


def _roots(gram: Float[Array, "n n"]) -> Float[Array, " n"]:
    """The singular values of the features behind a Gram matrix, in descending order."""
    values = jnp.linalg.eigvalsh(gram)[::-1]
    is_noise = values <= _NOISE * jax.lax.stop_gradient(jnp.abs(values[0]))
    # Masked before the root too, or its infinite slope at zero would make the gradient NaN.
    return jnp.where(is_noise, 0, jnp.sqrt(jnp.where(is_noise, 1, values)))


def linear_optimum(
    labels: Shaped[np.ndarray, "batch labels"], alpha: float, beta: float
) -> tuple[float, Float[np.ndarray, " rank"]]:
    """The least loss under the linear kernel, and the singular values of X that reach it.

    X then has Y's left singular vectors. Its values all equal one t, but for those that stop at
    μα / √(1 − α²), where a value μ of Y gains no more from growing. It needs α < 1 or β > 0.
    """
    from scipy.optimize import brentq  # slow to import

    mu = np.linalg.svd(labels.astype(float), compute_uv=False)
    mu = mu[mu > 1e-9 * mu[0]]
    if not (len(mu) and alpha):
        return float(mu.sum()), np.zeros_like(mu)
    bounds = mu * alpha / np.sqrt(1 - alpha**2) if alpha < 1 else np.full_like(mu, np.inf)

    def slope(t: float) -> float:
        return np.minimum(t / np.hypot(mu, t) - alpha, 0).sum() + 2 * beta * t

    t = brentq(slope, 0, len(mu) / beta) if beta else bounds.max()
    values = np.minimum(t, bounds)
    return float(np.sum(np.hypot(mu, values) - alpha * values) + beta * t**2), values
