"""Stochastic depth (Huang, Sun, Liu, Sedra and Weinberger, 2016), as timm applies it."""

import numpy as np
from flax import nnx

from jaxtrain.layers.standard import dropout


def drop_path(rate: float, *, ndim: int, rngs: nnx.Rngs) -> nnx.Dropout:
    """Drops the whole of a residual branch for some examples, and scales it up for the others."""
    return dropout(rate, shared=tuple(range(1, ndim)), rngs=rngs)


def rising_rates(last: float, blocks: int) -> list[float]:
    """The rate of each block, on a line from 0 in the first."""
    return np.linspace(0, last, blocks).tolist()
