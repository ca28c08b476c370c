import re
from functools import partial

import jax
import numpy as np
import pytest

from jaxtrain.backends import compiler
from jaxtrain.backends.cpu.rewriting import rewritten


def test_a_weight_gradient_sums_over_one_axis():
    x, errors = np.random.default_rng(0).standard_normal((2, 3, 5, 4), np.float32)
    gradient = jax.grad(lambda kernel: ((x @ kernel) * errors).sum())
    kernel, ours = np.eye(4, dtype=np.float32), jax.jit(rewritten(gradient))
    np.testing.assert_allclose(ours(kernel), np.einsum("bni,bno->io", x, errors), atol=1e-5)
    for function, axes in ((ours, "[0] x [0]"), (jax.jit(gradient), "[0, 1] x [0, 1]")):
        assert f"contracting_dims = {axes}" in function.lower(kernel).as_text()


@pytest.mark.parametrize("widths", [(24, 8), (8, 24)])
def test_the_narrower_operand_of_a_weight_gradient_comes_first(widths):
    x, errors = (np.random.default_rng(0).standard_normal((64, n), np.float32) for n in widths)
    gradient = jax.grad(lambda kernel, x, errors: ((x @ kernel) * errors).sum())
    arguments = np.zeros(widths, np.float32), x, errors
    compiled = jax.jit(rewritten(gradient)).lower(*arguments).compile(compiler._CPU)
    np.testing.assert_allclose(compiled(*arguments), x.T @ errors, atol=1e-4)
    assert re.findall(r"(f32\[[\d,]+\])\S* dot\(", compiled.as_text()) == ["f32[8,24]"]


def test_an_option_that_xla_does_not_know_is_left_out(monkeypatch):
    mesh = jax.make_mesh((1,), ("alone",))
    options = partial(
        compiler.options, deterministic=False, cpu_tuning=True, tuning=compiler.Tuning()
    )
    known = options(mesh)
    assert known
    monkeypatch.setitem(compiler._CPU, "xla_cpu_from_another_release", True)
    assert options(mesh) == known


def test_tuning_takes_only_the_matrix_products_from_ynnpack():
    def is_ynnpacks(function, *shapes, **choices):
        mesh, tuning = jax.make_mesh((1,), ("alone",)), compiler.Tuning(**choices)
        options = compiler.options(mesh, deterministic=False, cpu_tuning=True, tuning=tuning)
        lowered = jax.jit(function).lower(*(np.ones(shape, np.float32) for shape in shapes))
        return "ynn_fusion" in lowered.compile(options).as_text()

    convolve = partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    assert not is_ynnpacks(jax.numpy.matmul, (256, 256), (256, 256))
    assert is_ynnpacks(jax.numpy.matmul, (256, 256), (256, 256), ynnpack_products=True)
    assert not is_ynnpacks(convolve, (8, 32, 32, 32), (3, 3, 32, 32), ynnpack_products=True)
