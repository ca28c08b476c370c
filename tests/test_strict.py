"""The checks of `strict.py` do catch what they are for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain.layers.pixel_shuffle import pixel_shuffle
from tests import tiny


class Promoting(tiny.Mlp):
    def __call__(self, images):
        return super().__call__(images) + jnp.ones(10)


class FromTheHost(jaxtrain.Callback):
    def edit_batch(self, step, batch):
        return jax.device_get(batch)


def test_a_wrong_shape_is_an_error():
    with pytest.raises(TypeError, match="of pixel_shuffle"):
        pixel_shuffle(np.zeros((4, 4), np.float32), 2)


def test_rank_promotion_in_the_step_is_an_error():
    with pytest.raises(ValueError, match="rank_promotion"):
        jaxtrain.train(tiny.config(model__name=f"{__name__}:Promoting"), "run")


def test_a_transfer_in_the_step_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="host-to-device"):
        jaxtrain.train(tiny.config(), "run", callbacks=[FromTheHost()])
