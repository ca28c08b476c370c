"""What gives tokens a place on a grid: pools, expert maps and wiring costs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from einops import reduce, repeat
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.layers.broadcasting import like
from jaxtrain.layers.probe import Probe
from jaxtrain.layers.standard import small_normal, unit

Grid = Float[Array, "_positions dim"]


class SoftPool(nnx.Module):
    """How much each position of a grid takes from each input. Rows sum to one."""

    def __init__(self) -> None:
        self.scale = nnx.Param(jnp.ones(()))

    def __call__(
        self, grid: Grid, keys: Float[Array, "*batch inputs dim"]
    ) -> Float[Array, "*batch positions inputs"]:
        cosines = jnp.einsum("pd,...nd->...pn", unit(grid), unit(keys))
        return jax.nn.softmax(self.scale[...] * cosines)


def quad_pool(
    x: Float[Array, "*batch tokens dim"], squares: int
) -> Float[Array, "*batch tokens dim"]:
    """Halve each of `squares`² squares of the grid, and repeat it in its own four quadrants."""
    half = round(x.shape[-2] ** 0.5) // squares // 2
    sizes = {"r": squares, "c": squares, "h": half, "w": half, "i": 2, "j": 2}
    x = reduce(x, "... (r h i c w j) d -> ... r h c w d", "mean", **sizes)
    return repeat(x, "... r h c w d -> ... (r i h c j w) d", **sizes)


class ExpertMaps(nnx.Module):
    """Each position's share in each expert. It does not depend on the input."""

    def __init__(self, experts: int, dim: int, *, rngs: nnx.Rngs) -> None:
        self.expert_embed = nnx.Param(small_normal(rngs.params(), (experts, dim)))
        self.scale = nnx.Param(jnp.ones(()))

    def __call__(self, grid: Grid) -> Float[Array, "positions experts"]:
        return jax.nn.softmax(self.scale[...] * (unit(grid) @ unit(self.expert_embed[...]).T))


class WiringCost(nnx.Module):
    """Charges a connection by its length: −log of a Gaussian over the keys around each query."""

    def __init__(self, side: int, key_side: int, *, strength: float, sigma: float) -> None:
        # The gap between two stages adds a constant to every d², which the softmax removes.
        offsets = _positions(side)[:, None] - _positions(key_side)
        logits = -np.sum(offsets**2, axis=-1) / (2 * sigma**2)
        cost = np.logaddexp.reduce(logits, axis=-1, keepdims=True) - logits
        self.weight = nnx.Variable(jnp.asarray(cost, jnp.float32))
        self.strength = strength

    def of_rows(self, weights: Float[Array, "... queries keys"]) -> Float[Array, "... queries"]:
        return jnp.sum(like(weights, self.weight[...]) * weights, axis=-1)

    def charge(self, rows: Callable[[], Float[Array, "batch ... queries"]], probe: Probe) -> None:
        """Record the loss of each example, from the costs of its rows of weights."""
        probe.record(
            "losses", lambda: self.strength * reduce(rows(), "b ... -> b", "mean"), "wiring_cost"
        )


def _positions(side: int) -> Float[np.ndarray, "positions 2"]:
    ticks = np.linspace(-side / 2, side / 2, side)
    return np.stack(np.meshgrid(ticks, ticks, indexing="ij"), axis=-1).reshape(-1, 2)
