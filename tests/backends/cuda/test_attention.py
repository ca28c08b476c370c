"""The attention kernel in Pallas's interpreter, against the plain form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxtrain.backends.cuda.kernels import Kernels
from jaxtrain.layers.attention import attend
from jaxtrain.systems.topomoe.topography import WiringCost
from tests.backends.cuda.interpreting import fused, gap, largest_gap, normal

HEADS = 2


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "parts", "width", "extras"),
    [
        ((2,), 64, 64, (3,), 16, ""),
        ((2,), 5, 5, (3,), 3, "entropy"),
        ((2,), 149, 149, (3,), 24, "cost entropy"),
        ((1,), 81, 200, (1, 2), 8, "cost"),
        ((1,), 130, 20, (1, 1, 1), 80, "cost entropy drop"),
        ((2, 3), 16, 16, (3,), 10, "bias mask"),
        ((3, 2), 70, 100, (1, 2), 30, "bias drop"),
    ],
)
@pytest.mark.slow
def test_outputs_and_gradients(batch, queries, keys, parts, width, extras, monkeypatch):
    monkeypatch.setattr("jaxtrain.backends.cuda.attention._BIAS_PROGRAMS", 32)  # uneven groups
    projections = [
        2 * normal(index, *batch, keys if index else queries, count, HEADS, width)
        for index, count in enumerate(parts)
    ]
    mask = -100.0 * (normal(5, batch[-1], queries, keys) > 0.5)

    def function(projections, bias):
        return attend(
            projections,
            bias=bias,
            mask=mask if "mask" in extras else None,
            drop=nnx.Dropout(0.3, rngs=nnx.Rngs(0)) if "drop" in extras else None,
            cost=normal(6, queries, keys) if "cost" in extras else None,
            entropy="entropy" in extras,
        )

    arguments = projections, normal(4, HEADS, queries, keys) if "bias" in extras else None
    assert largest_gap("attention", function, *arguments) < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("loss", ["cost", "output"])
def test_16_bit_gradients_are_as_exact_as_the_plain_ones_however_local_attention_is(dtype, loss):
    side, width = 14, 64
    cost = WiringCost(side, side, strength=1, sigma=2).weight[...]
    # Keys whose products fall with the distance between positions, from random Fourier features.
    positions = np.indices((side, side)).reshape(2, -1).T
    angles = positions @ np.asarray(normal(0, 2, width // 2)) / 1.5
    keys = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)

    def gradient(kernels, qkv):
        def total(qkv):
            with kernels.use():
                found = attend([qkv], cost=cost)
            return jnp.sum(found.cost if loss == "cost" else found.output * normal(2, width))

        return jax.grad(total)(qkv)[:, :, :2]

    # On a GPU the plain form stores its 16-bit arrays. XLA's CPU code would skip that rounding.
    jit = partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    ours, plain = (jit(partial(gradient, kernels)) for kernels in (fused(), Kernels()))
    for sharpness in (0.1, 4, 12):  # a token gives itself 0.7 %, 77 % and 99.7 % of its attention
        qkv = jnp.stack([sharpness * keys, keys, normal(1, side**2, width)], axis=1)
        qkv = qkv[None, :, :, None].astype(dtype)
        exact = plain(qkv.astype(jnp.float32))
        # Diffuse attention leaves both forms with just the rounding of the result itself.
        rounding = jnp.finfo(dtype).eps / 4
        assert gap(ours(qkv), exact) <= max(gap(plain(qkv), exact), rounding)


def test_weights_come_from_the_plain_form():
    kernels = fused()
    with kernels.use():
        found = attend([normal(0, 1, 4, 3, HEADS, 8)], weights=True)
    np.testing.assert_allclose(found.weights.sum(axis=-1), 1, rtol=1e-6)
    assert not kernels.called
