import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxtrain.backends import compiler


def rematerialised(weights):
    block = jax.checkpoint(lambda x, _: (jnp.sin(x * weights) * x, None))
    return lax.scan(block, jnp.ones(2), length=3)[0].sum()


def depthwise(weights):
    def convolve(images):
        kernel = weights.reshape(2, 1, 1, 1)
        return lax.conv_general_dilated(images, kernel, (1, 1), "SAME", feature_group_count=2)

    return lax.map(convolve, jnp.arange(8.0).reshape(2, 1, 2, 2, 1)).sum()


def linear(weights):
    return lax.map(lambda x: jnp.sin(x @ weights[:, None]), jnp.ones((2, 6, 2))).sum()


@pytest.mark.parametrize("loss", [rematerialised, depthwise, linear])
def test_a_tiny_loop_may_hold_a_barrier(loss):
    mesh, weights = jax.make_mesh((1,), ("alone",)), np.array([0.5, 2], np.float32)
    step = compiler.jit(jax.grad(loss), mesh, deterministic=False, cpu_tuning=True)
    assert "opt-barrier" in step.lower(weights).compile().as_text()
    np.testing.assert_allclose(step(weights), jax.grad(loss)(weights), rtol=1e-5)
