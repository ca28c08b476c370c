"""What our Pallas kernels share: their launch, and reading and writing tiles.

Triton's tiles have sides that are powers of two, and arrays do not. Masks cover the difference,
so no array is padded in memory.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

T = TypeVar("T")

SMALLEST = 16
"""The shortest side that Triton's matrix product takes."""


class Span(NamedTuple):
    """`size` positions from `start`, along an axis of `length`."""

    start: int | Array
    size: int
    length: int

    @classmethod
    def whole(cls, length: int) -> "Span":
        return cls(0, covering(length), length)

    @property
    def overhangs(self) -> bool:
        if isinstance(self.start, int):
            return self.start + self.size > self.length
        return self.length % self.size != 0

    def inside(self) -> Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32) < self.length


@dataclass(frozen=True)
class Part:
    """`ref.at[index]`, for integers and whole slices. Triton cannot index such a view again."""

    ref: Any
    index: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        sides = zip(self.index, self.ref.shape, strict=True)
        return tuple(side for i, side in sides if isinstance(i, slice))


def covering(length: int) -> int:
    """The side of the smallest tile that holds `length` positions."""
    return max(pl.next_power_of_2(length), SMALLEST)


def load(ref: Any, *index: Span | int | Array) -> Array:
    """A tile, with zeros beyond the array."""
    view, mask = _view(ref, index)
    return triton.load(view, mask=mask, other=None if mask is None else 0)


def store(ref: Any, *index: Span | int | Array, value: Array) -> None:
    view, mask = _view(ref, index)
    triton.store(view, value.astype(ref.dtype), mask=mask)


def sweep(length: int, size: int, body: Callable[[Span, T], T], carry: T) -> T:
    """Fold `body` over an axis: whole tiles, which need no mask, then a small one for the rest."""
    whole, rest = divmod(length, size)

    def step(index: Array, carry: T) -> T:
        return body(Span(index * size, size, whole * size), carry)

    if whole:
        carry = jax.lax.fori_loop(0, whole, step, carry)
    return body(Span(whole * size, covering(rest), length), carry) if rest else carry


def dot(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    """The product of two tiles over those axes, summed in float32."""
    numbers = ((a_axis,), (b_axis,)), ((), ())
    return jax.lax.dot_general(a, b, numbers, preferred_element_type=jnp.float32)


def launch(
    name: str, kernel: Any, shapes: Any, *, flops: int = 0, warps: int = 4, **options: Any
) -> Callable[..., Any]:
    """`pallas_call` for Triton. `flops` leaves out padding, and what is computed twice."""
    return pl.pallas_call(
        kernel,
        shapes,
        name=name,
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=2),
        cost_estimate=pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=0),
        **options,
    )


def _view(ref: Any, index: tuple[Span | int | Array, ...]) -> tuple[Any, Array | None]:
    if isinstance(ref, Part):
        inner = iter(index)
        ref, index = ref.ref, tuple(next(inner) if isinstance(i, slice) else i for i in ref.index)
    spans = [i for i in index if isinstance(i, Span)]
    shape = tuple(span.size for span in spans)
    masks = [
        jax.lax.broadcast_in_dim(span.inside(), shape, (axis,))
        for axis, span in enumerate(spans)
        if span.overhangs
    ]
    # Pallas refuses a static slice that overhangs, masked or not. Triton folds these constants.
    where = [
        pl.ds(jnp.int32(i.start), i.size) if isinstance(i, Span) else jnp.int32(i) for i in index
    ]
    return ref.at[tuple(where)], functools.reduce(operator.and_, masks) if masks else None
