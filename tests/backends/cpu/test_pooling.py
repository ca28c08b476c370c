import jax
import numpy as np
import pytest
import torch
from flax import nnx

from jaxtrain.backends.cpu.rewriting import rewritten


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(3, 2, 1), (2, 2, 0), (3, 1, 1), (2, 3, 0), (4, 2, 1)]
)
def test_the_gradient_of_max_pooling_equals_pytorchs_under_ties(window, stride, padding):
    images = np.random.default_rng(0).integers(-2, 2, (2, 7, 10, 3)).astype(np.float32)

    def loss(x):
        return (nnx.max_pool(x, (window,) * 2, (stride,) * 2, [(padding,) * 2] * 2) ** 2).sum()

    theirs = torch.tensor(images, requires_grad=True)
    pooled = torch.nn.functional.max_pool2d(theirs.permute(0, 3, 1, 2), window, stride, padding)
    pooled.square().sum().backward()
    lowered = jax.jit(rewritten(jax.grad(loss))).lower(images)
    np.testing.assert_array_equal(lowered.compile()(images), theirs.grad)
    assert ("stablehlo.select_and_scatter" in lowered.as_text()) == (window > 3)
