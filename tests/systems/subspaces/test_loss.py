from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.systems.subspaces.loss import linear_optimum, nuclear_loss
from jaxtrain.systems.subspaces.minterms import squared_kernel


def one_hot(sizes):
    return np.eye(len(sizes), dtype=bool).repeat(sizes, axis=0)


@jax.jit
def descend(labels, alpha, beta):
    """Plain SGD on the embeddings themselves."""

    def loss(x):
        return nuclear_loss(x, labels, kernel="linear", alpha=alpha, beta=beta)[0]

    start = 0.01 * jax.random.normal(jax.random.key(0), (len(labels), 10))
    x = jax.lax.fori_loop(0, 1000, lambda i, x: x - 0.5 * 0.995**i * jax.grad(loss)(x), start)
    return x, loss(x)


@pytest.mark.parametrize(
    ("sizes", "t", "least"),
    [((3, 1, 7, 1, 3, 1), 1.334478, 5.658800), ((4,) * 6, 1.583023, 7.655089)],
)
def test_descent_reaches_the_known_optimum(sizes, t, least):
    labels = one_hot(sizes)
    optimum, values = linear_optimum(labels, alpha=0.99, beta=0.7)
    assert optimum == pytest.approx(least, abs=1e-6)
    assert values == pytest.approx([t] * 6, abs=1e-6)

    x, loss = jax.device_get(descend(labels, 0.99, 0.7))
    assert least <= loss < least + 0.02
    assert np.linalg.svd(x, compute_uv=False) == pytest.approx([t] * 6 + [0] * 4, abs=0.01)
    squares, is_same = squared_kernel(x, "linear"), labels @ labels.T
    assert squares[is_same].min() > 0.999
    assert squares[~is_same].max() < 1e-4


def test_the_directions_of_rare_labels_stop_at_their_bound():
    labels = one_hot((12, 1, 1, 2))
    least, values = linear_optimum(labels, alpha=0.6, beta=0.05)
    assert values[1:] == pytest.approx(0.75 * np.sqrt([2, 1, 1]))
    x, loss = jax.device_get(descend(labels, 0.6, 0.05))
    assert loss == pytest.approx(least, abs=0.01)
    assert np.linalg.svd(x, compute_uv=False)[:4] == pytest.approx(values, abs=0.01)


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_gradients_are_finite_and_small_on_degenerate_batches(kernel):
    rows = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
    batches = {
        "zero": 0 * rows,
        "collapsed": rows[[0] * 12],
        "rank one": np.outer(rows[:, 0], rows[0]),
        "repeated spectrum": np.eye(12, 5, dtype=np.float32),
        "duplicated rows": rows[np.arange(12) // 3],
    }
    loss = partial(nuclear_loss, kernel=kernel, alpha=0.99, beta=0.05)
    gradient = jax.jit(jax.grad(loss, has_aux=True))
    for labels in (one_hot((4, 4, 4)), np.zeros((12, 3), bool)):
        for name, x in batches.items():
            assert np.abs(gradient(x, labels)[0]).max() < 10, name


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_a_batch_that_is_not_finite_has_no_finite_loss(kernel):
    x = np.full((12, 5), np.nan, jnp.bfloat16)
    loss = jax.jit(partial(nuclear_loss, kernel=kernel, alpha=0.99, beta=0.05))
    assert np.isnan(loss(x, one_hot((4, 4, 4)))[0])
