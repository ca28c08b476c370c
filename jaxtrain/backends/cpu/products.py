"""The weight gradient of a linear layer, which sums over the batch and the tokens.

XLA's kernels sum over one axis. It gets there by transposing an operand, where a reshape would do.
Over many rows, they take a tenth to a half less time if the narrower operand comes first.
"""

import math
from typing import Any

from jax import Array, lax


def choose(lhs: Any, rhs: Any, out: Any, params: dict[str, Any]) -> Any:
    (left, right), (batch, _) = params["dimension_numbers"]
    leading = tuple(left) == tuple(right) == tuple(range(len(left)))
    return _over_one_axis if leading and left and not batch else None


def _over_one_axis(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    count = len(dimension_numbers[0][0])
    lhs, rhs = (x.reshape(math.prod(x.shape[:count]), *x.shape[count:]) for x in (lhs, rhs))
    return summed_over_rows(lhs, rhs, **params)


def summed_over_rows(lhs: Array, rhs: Array, **params: Any) -> Array:
    """`lhs.T @ rhs`."""
    tall = lhs.ndim == rhs.ndim == 2 and 2 * max(lhs.shape[1], rhs.shape[1]) < len(lhs)
    if tall and lhs.shape[1] > rhs.shape[1]:
        return summed_over_rows(rhs, lhs, **params).T
    product = lax.dot_general(lhs, rhs, (((0,), (0,)), ((), ())), **params)
    # Without the barrier, XLA would swap the operands to save a transpose.
    return lax.optimization_barrier(product) if tall else product
