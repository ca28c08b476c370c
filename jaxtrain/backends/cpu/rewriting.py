"""Swapping slow operations for faster forms, in one traced program and nowhere else.

It happens after differentiation, so the forms need no derivatives.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jaxtrain.backends.cpu import convolutions, pooling, products, sums

_CHOOSERS: dict[core.Primitive, Callable[..., Any]] = {
    lax.conv_general_dilated_p: convolutions.choose,
    lax.dot_general_p: products.choose,
    lax.select_and_scatter_add_p: pooling.choose,
}

# It stays one equation until it is lowered, so that a count of FLOPs still finds the `original`.
_rewritten_p = core.Primitive("rewritten_for_cpu")
_rewritten_p.def_abstract_eval(lambda *_, original, form: original.outvars[0].aval)
mlir.register_lowering(
    _rewritten_p, mlir.lower_fun(lambda *operands, original, form: form(*operands), False)
)


def rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function of arrays, to be called inside `jax.jit`."""

    def on_cpu(*arguments: Any) -> Any:
        # The inner `jit` makes it one equation, so that calling it does not trace it all again.
        inner = jax.jit(lambda *arguments: function(*arguments))
        jaxpr, shapes = jax.make_jaxpr(inner, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewrite(jaxpr))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    on_cpu.__name__ = getattr(function, "__name__", "on_cpu")  # for logs and profiles
    return on_cpu


def _rewrite(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    @cache  # a function that is called many times stays one function
    def of_jaxpr(jaxpr: Any) -> Any:
        if not isinstance(jaxpr, core.Jaxpr):  # before JAX 0.11, a closed jaxpr wraps an open one
            inner = of_jaxpr(jaxpr.jaxpr)
            return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
        kept = sums.shared(jaxpr)
        new = [own for equation in jaxpr.eqns for own in _replace(descend(equation), kept)]
        return jaxpr if new == jaxpr.eqns else jaxpr.replace(eqns=new)

    def of_param(value: Any) -> Any:
        if type(value) is tuple:  # the branches of a `cond`
            return tuple(map(of_param, value))
        return of_jaxpr(value) if isinstance(value, core.Jaxpr | core.ClosedJaxpr) else value

    def descend(equation: core.JaxprEqn) -> core.JaxprEqn:
        nested = list(core.jaxprs_in_params(equation.params))
        if equation.primitive.name == "pallas_call" or all(of_jaxpr(j) is j for j in nested):
            return equation
        return equation.replace(params={k: of_param(v) for k, v in equation.params.items()})

    return of_jaxpr(program)


def _replace(equation: core.JaxprEqn, kept: set[Any]) -> list[core.JaxprEqn]:
    # XLA's scheduler leaves the weights' gradients to the very end, and so keeps all that was
    # recomputed for them. After a barrier, the input's gradient waits for them.
    if equation.primitive is core.primitives.remat_p and equation.params["differentiated"]:
        return _with_barrier(equation)
    if kept.intersection(equation.outvars):
        return _with_barrier(equation)
    if choose := _CHOOSERS.get(equation.primitive):
        arrays = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        if _are_plain(arrays) and (form := choose(*arrays, equation.params)):
            # Under a mesh, gradients carry a sharding that names no axis and has the old rank.
            form = partial(form, **equation.params | {"out_sharding": None})
            params = {"original": equation, "form": form}
            return [equation.replace(primitive=_rewritten_p, params=params)]
    return [equation]


def _with_barrier(equation: core.JaxprEqn) -> list[core.JaxprEqn]:
    """All its results are in memory before anything reads one of them."""
    results: list[Any] = [core.Var(variable.aval) for variable in equation.outvars]
    barrier = equation.replace(
        primitive=lax.optimization_barrier_p, invars=results, params={}, effects=core.no_effects
    )
    return [equation.replace(outvars=results), barrier]


def _are_plain(arrays: list[Any]) -> bool:
    """Floats of one type and of fixed shapes, whose sharding is not part of that type."""
    dtype = arrays[0].dtype
    return jnp.issubdtype(dtype, jnp.floating) and all(
        a.dtype == dtype
        and all(isinstance(size, int) and size for size in a.shape)
        and not any(a.sharding.spec)
        for a in arrays
    )
