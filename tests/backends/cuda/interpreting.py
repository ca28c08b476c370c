"""Running a function through the kernels in Pallas's interpreter, and through the plain forms."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.backends.cuda.kernels import PALLAS, Kernels


def fused():
    return Kernels(PALLAS, interpret=True)


def gap(ours, theirs):
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), jnp.float32)


def largest_gap(kernel, function, *arguments):
    """Between the two forms, over the results and the gradients of all arguments."""

    def both(kernels):
        with kernels.use():
            results, pull = jax.vjp(function, *arguments)
        errors = jax.tree.map(lambda x: normal(9, *x.shape).astype(x.dtype), results)
        return jax.tree.leaves((results, pull(errors)))

    kernels = fused()
    ours, theirs = jax.jit(lambda: (both(kernels), both(Kernels())))()
    assert kernels.called == [kernel]
    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    return max(gap(*pair) for pair in zip(ours, theirs, strict=True))
