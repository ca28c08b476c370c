import jax
import numpy as np

from jaxtrain.backends import compiler
from jaxtrain.backends.cpu.lowering import install_rewrites


def test_a_weight_gradient_sums_over_one_axis_and_only_on_cpus():
    assert install_rewrites()
    x, errors = np.random.default_rng(0).standard_normal((2, 3, 5, 4), np.float32)
    gradient = jax.jit(jax.grad(lambda kernel: ((x @ kernel) * errors).sum()))
    kernel = np.eye(4, dtype=np.float32)
    np.testing.assert_allclose(gradient(kernel), np.einsum("bni,bno->io", x, errors), atol=1e-5)
    for platform, axes in (("cpu", "[0] x [0]"), ("cuda", "[0, 1] x [0, 1]")):
        lowered = gradient.trace(kernel).lower(lowering_platforms=(platform,))
        assert f"contracting_dims = {axes}" in lowered.as_text()


def test_an_option_that_xla_does_not_know_is_left_out(monkeypatch):
    mesh = jax.make_mesh((1,), ("alone",))
    known = compiler.options(mesh, deterministic=False)
    assert known
    monkeypatch.setitem(compiler._CPU, "xla_cpu_from_another_release", True)
    assert compiler.options(mesh, deterministic=False) == known
