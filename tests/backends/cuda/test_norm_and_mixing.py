"""The kernels of the residual norm and of mixed experts, against their plain forms."""

import jax.numpy as jnp
import pytest
from flax import nnx

from jaxtrain.layers.mixing import mix_experts
from jaxtrain.layers.norm import LayerNorm
from tests.backends.cuda.interpreting import largest_gap, normal

BOUNDS = {"float32": 1e-5, "bfloat16": 2**-7}


@pytest.mark.parametrize(
    ("shape", "update", "dtype", "mean"),
    [
        ((2, 16, 64), "float32", "float32", 0),
        ((3, 37, 180), None, "float32", 30),
        ((3, 37, 384), "bfloat16", "bfloat16", 0),
        ((5, 3000), "float32", "float32", 0),
    ],
)
def test_norm(shape, update, dtype, mean, monkeypatch):
    monkeypatch.setattr("jaxtrain.backends.cuda.norm._BACKWARD_PROGRAMS", 3)  # several tiles each

    def function(x, update, scale, bias):
        norm = LayerNorm(shape[-1], rngs=nnx.Rngs(0))
        norm.scale.set_value(scale)
        norm.bias.set_value(bias)
        return norm.add(x, update, dtype)

    x, update = normal(0, *shape) + mean, update and normal(1, *shape).astype(update)
    weights = normal(2, shape[-1]), normal(3, shape[-1])
    assert largest_gap("norm", function, x, update, *weights) < BOUNDS[dtype]


def test_a_norm_whose_stream_is_not_used_and_whose_input_is_constant():
    def function(x):
        return LayerNorm(24, eps=1e-2, rngs=nnx.Rngs(0))(x)

    x = jnp.stack([normal(0, 24), jnp.full(24, 3.0)])
    assert largest_gap("norm", function, x) < 1e-5


@pytest.mark.parametrize(
    ("positions", "shape", "dtype"),
    [(64, (16, 16, 32), "float32"), (49, (3, 10, 70), "float32"), (196, (4, 384), "bfloat16")],
)
def test_mixing(positions, shape, dtype):
    arguments = normal(0, positions, shape[0]), normal(1, *shape)
    assert largest_gap("mix", lambda *a: mix_experts(*a, dtype), *arguments) < BOUNDS[dtype]
