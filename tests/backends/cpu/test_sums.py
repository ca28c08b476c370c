"""A residual stream stays in memory, so that no block adds up those before it."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.backends import compiler
from jaxtrain.backends.cpu import sums
from jaxtrain.backends.cpu.rewriting import rewritten
from jaxtrain.layers.norms import batch_norm


def network(x, weights):
    for weight in weights:
        x = x + jnp.tanh(x) @ weight
    return x


def test_the_additions_grow_with_the_depth_and_not_with_its_square():
    rng, depth = np.random.default_rng(0), 12
    x, weights = rng.standard_normal((512, 32), "f4"), list(rng.random((depth, 32, 32), "f4") / 32)
    compiled = jax.jit(rewritten(network)).lower(x, weights).compile()
    assert len(re.findall(r"f32\[512,32\]\S* add\(", compiled.as_text())) == depth
    np.testing.assert_allclose(compiled(x, weights), network(x, weights), atol=1e-4)


def test_only_large_sums_of_whole_arrays_with_several_readers_are_kept():
    def kept(function, rows=512):
        return len(sums.shared(jax.make_jaxpr(function)(jnp.ones((rows, 32))).jaxpr))

    def twice(y):
        return jnp.sin(y) * jnp.cos(y)

    assert kept(lambda x: twice(x + x * x)) == 1
    assert kept(lambda x: twice((x + x * x).reshape(-1))) == 1
    assert kept(lambda x: twice(x + x * x), rows=8) == 0
    assert kept(lambda x: twice(x + x[0])) == 0  # a bias
    assert kept(lambda x: jnp.sin(x + x * x)) == 0


def test_batch_norm_keeps_its_centred_input_and_not_the_input_too():
    depth, x = 12, jnp.ones((4, 16, 16, 32))

    def loss(weights):
        y = x
        for weight in weights:
            y = jax.nn.relu(batch_norm.normalize(y @ weight, None, None, 1e-5).output)
        return y.sum()

    mesh = jax.make_mesh((1,), ("data",))
    step = compiler.jit(jax.grad(loss), mesh, deterministic=False, cpu_tuning=True)
    needs = step.lower([jnp.ones((32, 32))] * depth).compile().memory_analysis()
    assert needs.temp_size_in_bytes < 2.5 * depth * x.nbytes  # the other one is the product's input
