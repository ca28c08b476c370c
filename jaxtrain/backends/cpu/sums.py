"""Sums that are worth keeping in memory, such as a residual stream and its gradient.

XLA takes an addition for free, and repeats it inside each operation that reads its result. Every
block of a residual network then adds up all the blocks before it, which is quadratic in the depth.
And batch norm's backward pass would keep its input as well as the centred copy of it.
"""

from collections import Counter
from typing import Any

from jax import lax
from jax.extend import core

_SUMS = {lax.add_p, core.primitives.add_jaxvals_p}
_SMALLEST = 2**14  # elements. Below that, another launch costs more than the additions


def shared(jaxpr: core.Jaxpr) -> set[Any]:
    """Of the large results that several operations read, those that should be computed once."""
    readers: Counter[Any] = Counter()
    for equation in reversed(jaxpr.eqns):
        is_view = equation.primitive is lax.reshape_p
        for operand in {v for v in equation.invars if isinstance(v, core.Var)}:
            readers[operand] += readers[equation.outvars[0]] if is_view else 1
    # What a reduction reads is in memory in any case.
    reduced = [e.invars[0] for e in jaxpr.eqns if e.primitive is lax.reduce_sum_p]
    differences = {e.outvars[0] for e in jaxpr.eqns if e.primitive is lax.sub_p}
    centred = {v for v in reduced if isinstance(v, core.Var) and v in differences}
    streams = {e.outvars[0] for e in jaxpr.eqns if _adds_arrays(e)}
    return {v for v in streams | centred if readers[v] > 1 and _is_large(v.aval)}


def _adds_arrays(equation: core.JaxprEqn) -> bool:
    if equation.primitive not in _SUMS:
        return False
    operands: list[Any] = [variable.aval for variable in equation.invars]
    left, right = operands
    return left.shape == right.shape


def _is_large(array: Any) -> bool:
    return isinstance(array.size, int) and array.size >= _SMALLEST
