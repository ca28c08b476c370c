"""Compiling as the trainer does, so that a comparison covers its rewrites and options too."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtrain.backends import compiler


def jit(function: Callable[..., Any]) -> Any:
    alone = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), "alone")
    return compiler.jit(function, alone, deterministic=False, cpu_tuning=True)
