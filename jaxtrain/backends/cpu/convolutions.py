"""Convolutions that miss XLA's one fast kernel, for dense ones of NHWC images and HWIO weights.

Those are depthwise convolutions, convolutions of tiny maps, and gradients inside `scan`,
`while_loop` or `cond`, whose layouts it leaves as they are.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MOST_TAPS = 49  # each is an operation of its own, which takes time to compile


def choose(lhs: Any, rhs: Any, out: Any, params: dict[str, Any]) -> Any:
    numbers = params["dimension_numbers"]
    batch, inputs, *sides = (lhs.shape[axis] for axis in numbers.lhs_spec)
    outputs, _, *window = (rhs.shape[axis] for axis in numbers.rhs_spec)
    _, _, *positions = (out.shape[axis] for axis in numbers.out_spec)
    if 1 < params["feature_group_count"] == inputs == outputs and math.prod(window) <= _MOST_TAPS:
        return _depthwise
    if 1 < params["batch_group_count"] == batch == outputs and math.prod(positions) <= _MOST_TAPS:
        return _depthwise_weight_gradient
    if math.prod(sides) < math.prod(window):
        return _padded_first
    return None if numbers == _fast_numbers(lhs.ndim) else _in_fast_layout


def _in_fast_layout(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    fast = _fast_numbers(lhs.ndim)
    lhs = jnp.moveaxis(lhs, dimension_numbers.lhs_spec, fast.lhs_spec)
    rhs = jnp.moveaxis(rhs, dimension_numbers.rhs_spec, fast.rhs_spec)
    out = lax.conv_general_dilated_p.bind(lhs, rhs, dimension_numbers=fast, **params)
    return jnp.moveaxis(out, fast.out_spec, dimension_numbers.out_spec)


def _padded_first(lhs: Array, rhs: Array, **params: Any) -> Array:
    """For a map that is smaller than the kernel. XLA would swap the two, and then loop naively."""
    numbers, fast = params["dimension_numbers"], _fast_numbers(lhs.ndim)
    images = _padded(jnp.moveaxis(lhs, numbers.lhs_spec, fast.lhs_spec), params).astype(lhs.dtype)
    done = {"padding": ((0, 0),) * (lhs.ndim - 2), "lhs_dilation": (1,) * (lhs.ndim - 2)}
    done["dimension_numbers"] = numbers._replace(lhs_spec=fast.lhs_spec)
    return _in_fast_layout(images, rhs, **params | done)


def _depthwise(lhs: Array, rhs: Array, **params: Any) -> Array:
    """A sum of shifted products, one for each tap. The input's gradient has this form too."""
    numbers, fast = params["dimension_numbers"], _fast_numbers(lhs.ndim)
    images = _padded(jnp.moveaxis(lhs, numbers.lhs_spec, fast.lhs_spec), params)
    kernel = _widened(jnp.moveaxis(rhs, numbers.rhs_spec, fast.rhs_spec))
    window, spacing, strides = kernel.shape[:-2], params["rhs_dilation"], params["window_strides"]
    out = sum(
        _shifted(images, tap, window, spacing, strides) * kernel[tap][0] for tap in _grid(window)
    )
    return jnp.moveaxis(jnp.asarray(out, lhs.dtype), fast.out_spec, numbers.out_spec)


def _depthwise_weight_gradient(lhs: Array, rhs: Array, **params: Any) -> Array:
    """JAX writes it as a convolution whose batch is the channels, with an output for each tap."""
    numbers, fast = params["dimension_numbers"], _fast_numbers(lhs.ndim)
    channels_last = (lhs.ndim - 1, 0, *range(1, lhs.ndim - 1))
    images = _padded(jnp.moveaxis(lhs, numbers.lhs_spec, channels_last), params)
    errors = _widened(jnp.moveaxis(rhs, numbers.rhs_spec, channels_last))
    spacing, strides = params["window_strides"], params["rhs_dilation"]
    reach = (np.array(errors.shape[1:-1]) - 1) * strides + 1
    window = ((images.shape[1:-1] - reach) // spacing + 1).tolist()
    inside = tuple(map(slice, errors.shape))
    products = [
        _shifted(images, tap, window, spacing, strides)[inside] * errors for tap in _grid(window)
    ]
    zeros = [jnp.zeros((), errors.dtype)] * len(products)
    taps = lax.reduce(products, zeros, partial(jax.tree.map, lax.add), range(lhs.ndim - 1))
    out = jnp.stack(taps).reshape(1, *window, -1).astype(lhs.dtype)
    return jnp.moveaxis(out, fast.out_spec, numbers.out_spec)


def _shifted(
    images: Array,
    tap: Sequence[int],
    window: Sequence[int],
    spacing: Sequence[int],
    strides: Sequence[int],
) -> Array:
    """The pixels that one tap meets as the window slides."""
    start = np.multiply(tap, spacing)
    stop = images.shape[1:-1] - (np.subtract(window, 1) * spacing - start)
    limits = (len(images), *stop, images.shape[-1])
    return lax.slice(images, (0, *start, 0), limits, (1, *strides, 1))


def _padded(images: Array, params: dict[str, Any]) -> Array:
    sides = zip(params["padding"], params["lhs_dilation"], strict=True)
    widths = [(0, 0, 0), *((low, high, step - 1) for (low, high), step in sides), (0, 0, 0)]
    images = _widened(images)
    # Without the barrier, XLA pads anew for every tap.
    return lax.optimization_barrier(lax.pad(images, jnp.zeros((), images.dtype), widths))


def _widened(x: Array) -> Array:
    """A convolution in half precision still sums in single."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _grid(window: Sequence[int]) -> Any:
    return itertools.product(*map(range, window))


def _fast_numbers(rank: int) -> lax.ConvDimensionNumbers:
    images = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(images, (rank - 1, rank - 2, *range(rank - 2)), images)
