"""The entries of least magnitude, found without sorting.

Magnitudes are ordered as their bit patterns are, so a threshold can be built from its highest bits
down, with one counting pass over the entries for each digit.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt

Keys = UInt[Array, "*rows n"]
Marks = Bool[Array, "*rows n"]


def smallest(values: Float[Array, "*rows n"], count: int) -> Marks:
    """Marks exactly `count` entries of each row. Among equal magnitudes the earlier go first."""
    if not 0 < count < values.shape[-1]:
        return jnp.full(values.shape, count > 0)
    keys = jnp.abs(jax.lax.stop_gradient(values)).view(f"uint{8 * values.dtype.itemsize}")
    return jax.lax.platform_dependent(
        keys,
        cpu=partial(_with_least_work, count=count),
        default=partial(_in_few_passes, count=count),
    )


def smallest_of_each(tensors: Mapping[str, Array], count: Callable[[int], int]) -> dict[str, Array]:
    """Marks `count(size)` entries of each tensor. Those of one size share their passes."""
    by_size = defaultdict(list)
    for name, tensor in tensors.items():
        by_size[tensor.size].append(name)
    marks: dict[str, Array] = {}
    for size, names in by_size.items():
        rows = smallest(jnp.stack([tensors[name].ravel() for name in names]), count(size))
        marks |= zip(names, rows, strict=True)
    return {name: marks[name].reshape(tensor.shape) for name, tensor in tensors.items()}


def _with_least_work(keys: Keys, count: int) -> Marks:
    """A CPU pays for each comparison, and branches for free."""
    last = _threshold(keys, count, digit_bits=1)
    is_clean = jnp.all((keys <= last).sum(axis=-1) == count)
    return jax.lax.cond(is_clean, lambda: keys <= last, lambda: _break_ties(keys, last, count))


def _in_few_passes(keys: Keys, count: int) -> Marks:
    """A GPU pays for each pass over memory, and a branch would make it wait for the host."""
    return _break_ties(keys, _threshold(keys, count, digit_bits=4), count)


def _threshold(keys: Keys, count: int, digit_bits: int) -> UInt[Array, "*rows 1"]:
    """The `count`-th smallest key: the highest number with fewer than `count` keys below it."""

    def add_digit(threshold: Array, unit: Array) -> tuple[Array, None]:
        below = _count(*(keys < threshold + digit * unit for digit in range(1, 2**digit_bits)))
        return threshold + sum(unit * (total < count) for total in below), None

    units = 1 << jnp.arange(0, 8 * keys.dtype.itemsize - 1, digit_bits, dtype=keys.dtype)
    return jax.lax.scan(add_digit, jnp.zeros_like(keys[..., :1]), units, reverse=True)[0]


def _break_ties(keys: Keys, last: UInt[Array, "*rows 1"], count: int) -> Marks:
    below, tied = keys < last, keys == last
    places_left = count - below.sum(axis=-1, keepdims=True)
    return below | (tied & (jnp.cumsum(tied, axis=-1) <= places_left))


def _count(*flags: Array) -> list[Array]:
    """The true entries in each row, from one reduction. XLA would launch each sum by itself."""
    ones = [flag.astype(jnp.int32) for flag in flags]
    zeros = [jnp.int32(0)] * len(ones)
    totals = jax.lax.reduce(ones, zeros, partial(jax.tree.map, jnp.add), [ones[0].ndim - 1])
    return [total[..., None] for total in totals]
