"""Sums that are worth keeping in memory, such as a residual stream and its gradient.

XLA takes an addition for free, and repeats it inside each operation that reads its result. Every
block of a residual network then adds up all the blocks before it, which is quadratic in the depth.
"""

from collections import Counter
from typing import Any

from jax import lax
from jax.extend import core

_SUMS = {lax.add_p, core.primitives.add_jaxvals_p}
_SMALLEST = 2**14  # elements. Below that, another launch costs more than the additions


def shared(jaxpr: core.Jaxpr) -> set[Any]:
    """The results that add two whole arrays, and that several operations read."""
    readers: Counter[Any] = Counter()
    for equation in reversed(jaxpr.eqns):
        is_view = equation.primitive is lax.reshape_p
        for operand in {v for v in equation.invars if isinstance(v, core.Var)}:
            readers[operand] += readers[equation.outvars[0]] if is_view else 1
    return {e.outvars[0] for e in jaxpr.eqns if _adds_arrays(e) and readers[e.outvars[0]] > 1}


def _adds_arrays(equation: core.JaxprEqn) -> bool:
    if equation.primitive not in _SUMS:
        return False
    operands: list[Any] = [variable.aval for variable in equation.invars]
    left, right = operands
    return isinstance(left.size, int) and left.size >= _SMALLEST and left.shape == right.shape
