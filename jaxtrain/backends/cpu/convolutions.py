"""Convolutions that miss XLA's one fast kernel, for dense ones of NHWC images and HWIO weights.

Those are depthwise convolutions, convolutions of tiny maps or in float64, and gradients inside
`scan`, `while_loop` or `cond`, whose layouts it leaves as they are. For a kernel of one pixel, a
matrix product is faster still.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.backends.cpu import products, winograd

_MOST_TAPS = 49  # each is an operation of its own, which takes time to compile
_POSITIONS_AT_ONCE = 16


def choose(lhs: Any, rhs: Any, out: Any, params: dict[str, Any]) -> Any:
    numbers = params["dimension_numbers"]
    batch, inputs, *sides = (lhs.shape[axis] for axis in numbers.lhs_spec)
    outputs, _, *window = (rhs.shape[axis] for axis in numbers.rhs_spec)
    _, _, *positions = (out.shape[axis] for axis in numbers.out_spec)
    if 1 < params["feature_group_count"] == inputs == outputs and math.prod(window) <= _MOST_TAPS:
        return _depthwise
    if 1 < params["batch_group_count"] == batch == outputs and math.prod(positions) <= _MOST_TAPS:
        return _depthwise_weight_gradient
    is_gradient = params["feature_group_count"] == 1 and math.prod(positions) < math.prod(window)
    is_gradient |= params["batch_group_count"] > 1
    if lhs.dtype == np.float64 or max(positions if is_gradient else window) == 1:
        return _weight_gradient_by_taps if is_gradient else _by_taps
    if form := winograd.choose(lhs, rhs, out, params):
        return form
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


def _by_taps(lhs: Array, rhs: Array, **params: Any) -> Array:
    """A sum of matrix products, one for each tap. The input's gradient has this form too."""
    numbers, fast = params["dimension_numbers"], _fast_numbers(lhs.ndim)
    images = jnp.moveaxis(lhs, numbers.lhs_spec, fast.lhs_spec)
    kernel = jnp.moveaxis(rhs, numbers.rhs_spec, fast.rhs_spec)
    window, spacing, strides = kernel.shape[:-2], params["rhs_dilation"], params["window_strides"]
    groups, padded = params["feature_group_count"], _spread(images, params)

    def product(pixels: Array, matrix: Array) -> Array:
        if groups == 1:  # For the general form, XLA would transpose the pixels.
            return pixels @ matrix
        rows = pixels.reshape(-1, groups, len(matrix))
        out = jnp.einsum("pgi,igo->pgo", rows, matrix.reshape(len(matrix), groups, -1))
        return out.reshape(*pixels.shape[:-1], -1)

    def term(tap: Any) -> Array:
        if max(params["lhs_dilation"]) > 1:  # Most of what is spread out would be zeros.
            spread = _spread(product(images, kernel[tuple(tap)]), params)
            return _shifted(spread, tap, window, spacing, strides)
        return product(_shifted(padded, tap, window, spacing, strides), kernel[tuple(tap)])

    taps = np.array(list(_grid(window)))
    if len(taps) == 1:
        out = term(taps[0])
    else:
        start = jnp.zeros_like(jax.eval_shape(term, taps[0]))
        out, _ = lax.scan(lambda total, tap: (total + term(tap), None), start, taps)
    return jnp.moveaxis(out, fast.out_spec, numbers.out_spec)


def _weight_gradient_by_taps(lhs: Array, rhs: Array, **params: Any) -> Array:
    """JAX writes it as a convolution whose features are the examples, with an output for a tap."""
    numbers, fast = params["dimension_numbers"], _fast_numbers(lhs.ndim)
    images = _spread(jnp.moveaxis(lhs, numbers.lhs_spec, _channels_last(lhs.ndim)), params)
    errors = jnp.moveaxis(rhs, numbers.rhs_spec, _channels_last(lhs.ndim))
    window, meets = _taps_of_gradient(images, errors, params)

    def term(tap: Any) -> Array:
        rows, groups = math.prod(errors.shape[:-1]), params["batch_group_count"]
        pair = (x.reshape(rows, groups, -1) for x in (meets(tap), errors))
        if groups == 1:
            return products.summed_over_rows(*(x[:, 0] for x in pair))
        return jnp.einsum("pgi,pgo->igo", *pair)

    taps = np.array(list(_grid(window)))
    out = term(taps[0]) if len(taps) == 1 else lax.map(term, taps)
    out = jnp.moveaxis(out.reshape(*window, -1, errors.shape[-1]), -2, 0)
    return jnp.moveaxis(out, fast.out_spec, numbers.out_spec)


def _depthwise(lhs: Array, rhs: Array, **params: Any) -> Array:
    """A sum of shifted products, one for each tap. The input's gradient has this form too."""
    numbers, fast = params["dimension_numbers"], _fast_numbers(lhs.ndim)
    images = _padded(jnp.moveaxis(lhs, numbers.lhs_spec, fast.lhs_spec), params)
    kernel = _laid_out(_widened(jnp.moveaxis(rhs, numbers.rhs_spec, fast.rhs_spec)))
    window, spacing, strides = kernel.shape[:-2], params["rhs_dilation"], params["window_strides"]
    out = sum(
        _shifted(images, tap, window, spacing, strides) * kernel[tap][0] for tap in _grid(window)
    )
    return jnp.moveaxis(_finished(out).astype(lhs.dtype), fast.out_spec, numbers.out_spec)


def _depthwise_weight_gradient(lhs: Array, rhs: Array, **params: Any) -> Array:
    """JAX writes it as a convolution whose batch is the channels, with an output for each tap."""
    numbers, fast = params["dimension_numbers"], _fast_numbers(lhs.ndim)
    images = _padded(jnp.moveaxis(lhs, numbers.lhs_spec, _channels_last(lhs.ndim)), params)
    errors = _widened(jnp.moveaxis(rhs, numbers.rhs_spec, _channels_last(lhs.ndim)))
    window, _ = _taps_of_gradient(images, errors, params)
    spacing, strides = params["window_strides"], params["rhs_dilation"]
    batch, *sides, channels = errors.shape
    reach = ((np.array(window) - 1) * spacing + 1).tolist()

    def cut(array: Array, corner: Array, size: Sequence[int]) -> Array:
        start = jnp.int32(0), *corner, jnp.int32(0)
        return lax.dynamic_slice(
            array, start, (batch, *size, channels), allow_negative_indices=False
        )

    # XLA vectorises a sum of whole arrays, but not a reduction over the pixels.
    def add(total: Array, position: Any) -> tuple[Array, None]:
        met = cut(images, position * np.array(strides, np.int32), reach)
        met = lax.slice(met, (0,) * met.ndim, met.shape, (1, *spacing, 1))
        return total + met * cut(errors, position, [1] * len(sides)), None

    positions = np.indices(sides, np.int32).reshape(len(sides), -1).T
    zeros = jnp.zeros((batch, *window, channels), errors.dtype)
    total, _ = lax.scan(add, zeros, positions, unroll=_POSITIONS_AT_ONCE)
    # As a reduction, the sum over the batch takes twenty times as long for many channels.
    out = jnp.tensordot(jnp.ones((1, batch), total.dtype), _finished(total), 1).astype(lhs.dtype)
    return jnp.moveaxis(out, fast.out_spec, numbers.out_spec)


def _taps_of_gradient(
    images: Array, errors: Array, params: dict[str, Any]
) -> tuple[list[int], Callable[[Any], Array]]:
    """The kernel's sides, and a function from a tap to the pixels that met each error there."""
    spacing, strides = params["window_strides"], params["rhs_dilation"]
    reach = (np.array(errors.shape[1:-1]) - 1) * strides + 1
    window = ((images.shape[1:-1] - reach) // spacing + 1).tolist()
    inside = tuple(map(slice, errors.shape[:-1]))
    return window, lambda tap: _shifted(images, tap, window, spacing, strides)[inside]


def _shifted(
    images: Array,
    tap: Sequence[int],
    window: Sequence[int],
    spacing: Sequence[int],
    strides: Sequence[int],
) -> Array:
    """The pixels that one tap meets as the window slides."""
    start = [index * step for index, step in zip(tap, spacing, strict=True)]
    sides = (images.shape[1:-1] - np.subtract(window, 1) * spacing).tolist()
    for axis, (at, side) in enumerate(zip(start, sides, strict=True), start=1):
        if isinstance(at, jax.Array):
            images = lax.dynamic_slice_in_dim(images, at, side, axis)
        else:
            images = lax.slice_in_dim(images, at, at + side, axis=axis)
    return lax.slice(images, (0,) * images.ndim, images.shape, (1, *strides, 1))


def _padded(images: Array, params: dict[str, Any]) -> Array:
    # Without the barrier, XLA pads anew for every tap.
    return lax.optimization_barrier(_spread(_widened(images), params))


def _laid_out(kernel: Array) -> Array:
    # XLA would gather the weights from PyTorch's layout for every pixel. A barrier lets a layout
    # pass through, unless the array is flat.
    return lax.optimization_barrier(kernel.ravel()).reshape(kernel.shape)


def _finished(total: Any) -> Array:
    # A reduction would take in the last terms of the sum, and have a copy made of each.
    return lax.optimization_barrier(total)


def _spread(images: Array, params: dict[str, Any]) -> Array:
    """With the zeros that the convolution puts around and between the pixels."""
    sides = zip(params["padding"], params["lhs_dilation"], strict=True)
    widths = [(0, 0, 0), *((low, high, step - 1) for (low, high), step in sides), (0, 0, 0)]
    return lax.pad(images, jnp.zeros((), images.dtype), widths)


def _widened(x: Array) -> Array:
    """A convolution in half precision still sums in single."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _grid(window: Sequence[int]) -> Any:
    return itertools.product(*map(range, window))


def _channels_last(rank: int) -> tuple[int, ...]:
    """Where the axes of a weight gradient's operands go, whose batch is the channels."""
    return rank - 1, 0, *range(1, rank - 1)


def _fast_numbers(rank: int) -> lax.ConvDimensionNumbers:
    images = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(images, (rank - 1, rank - 2, *range(rank - 2)), images)
