"""The backward pass of a rematerialised function, finished before the next one starts.

XLA's scheduler leaves the weights' gradients to the very end, and so keeps all that was recomputed
for them. A barrier on the results makes the input's gradient wait for them.
"""

from collections.abc import Callable
from typing import Any

from jax.extend.mlir.dialects import stablehlo


def lower(stock: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    results = stock(ctx, *operands, **params)
    if params["differentiated"] and len(results) > 1:
        return stablehlo.OptimizationBarrierOp(list(results)).results
    return results
