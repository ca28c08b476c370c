"""Tiny super-resolution networks."""

import math

import jax
import numpy as np
from flax import nnx

import jaxtrain
from jaxtrain.training.state import Skeleton, split_arrays

_TRUNK = {"embed_dim": 8, "depths": 2, "num_heads": 2, "window_size": 4}

TINY = {
    "compact": {"num_feat": 4, "num_conv": 1},
    "esrgan": {"num_feat": 4, "num_block": 1},
    "span": {"feature_channels": 4},
    "spanplus": {"feature_channels": 4, "blocks": 0, "drop_rate": 0.5},
    "realplksr": {"dim": 8, "n_blocks": 1, "kernel_size": 5, "dysample": True},
    "swinir_small": _TRUNK,
    "hat_s": _TRUNK | {"compress_ratio": 2, "squeeze_factor": 4},
    "dat_s": {"embed_dim": 32, "depths": 3, "num_heads": 2, "split_size": (2, 4), "img_size": 8},
    "omnisr": {"num_feat": 4, "res_num": 1, "window_size": 4},
    "unet": {"num_feat": 2},
    "patchgan": {"num_feat": 2, "num_layers": 1, "norm_type": "batch"},
    "metagan": {"dims": (8, 8, 8), "blocks": (1, 0, 1), "downs": (2, 2, 2)},
    "dunet": {"dim": 2},
    "ea2fpn": {"pyramid_channels": 4, "dropout": 0.1, "pretrained": None},
}


def randomized(name, **options):
    """In evaluation mode, with weights from NumPy, so that only its buffers need compiling."""
    skeletons, rng = [], np.random.default_rng(0)

    @jax.jit
    def buffers():
        model = jaxtrain.create_model(name, **options)
        skeletons.append(Skeleton(nnx.eval_shape(lambda: model)))
        return split_arrays(model)[1]

    def draw(array):
        fan_in = math.prod(array.shape[:-1]) if array.ndim > 1 else 4
        return jax.device_put(rng.normal(0, fan_in**-0.5, array.shape).astype(np.float32))

    fresh = buffers()
    params = jax.tree.map(draw, skeletons[0].outlines(nnx.Param))
    model = skeletons[0].bind(params, fresh, jax.random.key(0))
    model.eval()
    return model
