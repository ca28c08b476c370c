import jax
import numpy as np
import pytest

from jaxtrain.layers.selection import smallest, smallest_of_each

RNG = np.random.default_rng(0)
VALUES = {
    "distinct": RNG.normal(size=(3, 50)),
    "tied": RNG.integers(-2, 3, size=(3, 50)) / 4,
    "zero": np.zeros((3, 50)) * RNG.choice([-1, 1], size=(3, 50)),
    "extreme": RNG.choice([0, 1e-30, -3e38, np.inf, 1], size=(3, 50)),
}


@pytest.fixture(params=["cpu", "default"])
def _either_form(request, monkeypatch):
    """A CPU runs the form for accelerators too."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, **forms: forms[request.param](x))


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize("count", [0, 1, 37, 49, 50])
def test_equals_a_stable_sort(count):
    choose = jax.jit(lambda values: smallest(values, count))
    for name, values in VALUES.items():
        ranks = np.abs(values).argsort(kind="stable").argsort()
        np.testing.assert_array_equal(choose(values.astype(np.float32)), ranks < count, name)


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_types(dtype):
    values = VALUES["distinct"].astype(jax.numpy.dtype(dtype))
    ranks = np.abs(values.astype(np.float64)).argsort(kind="stable").argsort()
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(lambda v: smallest(v, 20))(values), ranks < 20)


def test_tensors_that_share_their_passes_keep_their_own_thresholds():
    shapes = {"a": (4, 6), "b": (10,), "c": (2, 3, 4)}
    tensors = {
        name: np.float32(RNG.normal(scale=100**i, size=shape))
        for i, (name, shape) in enumerate(shapes.items())
    }
    marks = jax.jit(lambda tensors: smallest_of_each(tensors, lambda size: size // 2))(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(marks[name], abs(tensor) < np.median(abs(tensor)))


def test_sorts_nothing():
    program = str(jax.make_jaxpr(lambda values: smallest(values, 5))(np.zeros(9, np.float32)))
    assert " sort[" not in program
    assert "top_k" not in program
