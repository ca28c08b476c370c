"""Batch normalisation with PyTorch's running statistics."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UsageError
from jaxtrain.layers.broadcasting import like


class BatchNorm(nnx.Module):
    """`torch.nn.BatchNorm{1,2,3}d` for inputs with their channels last.

    Unlike in `nnx.BatchNorm`, `momentum` is the new batch's share (None gives every batch the
    same), and the running variance is unbiased. The statistics are those of the global batch on
    any number of devices. As under autocast, it computes in float32 or better and returns the
    type of its input.
    """

    def __init__(
        self,
        channels: int,
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        initial_weight: float = 1.0,
    ) -> None:
        if affine:
            self.weight = nnx.Param(jnp.full(channels, initial_weight, jnp.float32))
            self.bias = nnx.Param(jnp.zeros(channels))
        if track_running_stats:
            self.running_mean = nnx.BatchStat(jnp.zeros(channels))
            self.running_var = nnx.BatchStat(jnp.ones(channels))
            self.num_batches_tracked = nnx.BatchStat(jnp.zeros((), jnp.int32))
        self.eps, self.momentum = eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.use_running_average = False  # the switch of `train()` and `eval()`

    def __call__(self, x: Float[Array, "*batch channels"]) -> Float[Array, "*batch channels"]:
        y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.use_running_average and self.track_running_stats:
            mean, var = self.running_mean[...], self.running_var[...]
        else:
            mean, var = self._measure(y)
        y = (y - like(y, mean)) * like(y, jax.lax.rsqrt(var + self.eps))
        if self.affine:
            y = y * like(y, self.weight[...]) + like(y, self.bias[...])
        return y.astype(x.dtype)

    def _measure(self, x: Array) -> tuple[Array, Array]:
        """The batch's mean and variance, which also move the running ones."""
        count, axes = x.size // x.shape[-1], tuple(range(x.ndim - 1))
        if count < 2:
            raise UsageError(
                f"Batch norm got only one value for each channel, in an input of shape {x.shape}, "
                "so it cannot compute a variance. Use a larger batch or larger images, or call the "
                "model's eval() first."
            )
        mean, var = x.mean(axes), x.var(axes)
        if self.track_running_stats:
            self.num_batches_tracked[...] += 1
            share = 1 / self.num_batches_tracked[...] if self.momentum is None else self.momentum
            unbiased = var * (count / (count - 1))
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                moved = (1 - share) * running[...] + share * jax.lax.stop_gradient(new)
                running[...] = moved.astype(running.dtype)
        return mean, var
