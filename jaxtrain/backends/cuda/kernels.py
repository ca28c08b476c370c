"""Which fused kernels a step may call, and checking those that it called against the plain form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.errors import headline

Mode = Literal["fused", "plain", "interpreted"]

PALLAS = frozenset({"attention", "mix", "norm"})
CUDNN = frozenset({"cudnn_attention"})
OLDEST = 8.0
"""The compute capability that Triton and cuDNN's attention need: Ampere's."""

_EXAMPLES = 3  # in a check
_active = jax.make_user_context(None)  # not a context variable, which JAX's caches would miss


@dataclass(frozen=True)
class Call:
    """A kernel and its plain form, with the shapes of the arguments to compare them on."""

    name: str
    fused: Callable[..., Any]
    plain: Callable[..., Any]
    shapes: tuple[Any, ...]

    def fault(self, device: jax.Device) -> str | None:
        """Why the kernel cannot be trusted, from random arguments on `device`, or None."""
        try:
            with jax.default_device(device):
                return self._compare()
        except Exception as error:  # whatever this GPU or release objects to, the plain form works
            return f"it failed with {headline(error)}"

    def _compare(self) -> str | None:
        rng = np.random.default_rng(0)

        def draw(like: Any) -> np.ndarray:
            values = rng.standard_normal(like.shape, np.float32)
            return values > -1 if like.dtype == bool else values.astype(like.dtype)

        def wide(x: np.ndarray) -> np.ndarray:
            return x if x.dtype == bool else x.astype(np.float32)

        arguments = jax.tree.map(draw, self.shapes)
        errors = jax.tree.map(draw, jax.eval_shape(self.plain, *arguments))
        found = _with_gradients(self.fused, arguments, errors)
        with jax.default_matmul_precision("highest"):
            exact = _with_gradients(self.plain, jax.tree.map(wide, arguments), errors)
        # Several roundings of bfloat16, or else of TF32, in which float32 products may be taken.
        types = [x.dtype for x in jax.tree.leaves((arguments, errors))]
        bound = 2**-6 if jnp.bfloat16 in types else 2**-7
        for pair in zip(found, exact, strict=True):
            ours, theirs = (np.asarray(x, np.float32) for x in pair)
            gap, size = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
            if not gap <= bound * (size + bound):
                return (
                    "it differs from the plain JAX implementation by a relative error of "
                    f"{gap / (size + bound):.1e}"
                )
        return None


def _with_gradients(function: Callable[..., Any], arguments: Any, errors: Any) -> list[jax.Array]:
    def both(arguments: Any, errors: Any) -> list[jax.Array]:
        results, pull = jax.vjp(function, *arguments)
        grads = pull(jax.tree.map(lambda e, r: e.astype(r.dtype), errors, results))
        return [x for x in jax.tree.leaves((results, grads)) if x.dtype != jax.dtypes.float0]

    return jax.jit(both)(arguments, errors)


@dataclass(eq=False)
class Kernels:
    """The kernels that are allowed. Tracing a step under `use()` fills `calls`."""

    allowed: frozenset[str] = frozenset()
    interpret: bool = False
    calls: dict[str, Call] = field(default_factory=dict)

    @classmethod
    def choose(cls, mode: Mode, device: jax.Device, *, deterministic: bool) -> "Kernels":
        if mode == "interpreted":
            return cls(PALLAS, interpret=True)
        if mode == "plain" or capability(device) < OLDEST:
            return cls()
        # cuDNN adds up the queries' gradient with atomics, in any order.
        return cls(PALLAS if deterministic else PALLAS | CUDNN)

    @property
    def called(self) -> list[str]:
        return sorted({call.name for call in self.calls.values()})

    def without(self, names: Sequence[str]) -> "Kernels":
        return Kernels(self.allowed.difference(names), self.interpret)

    @contextmanager
    def use(self) -> Iterator[None]:
        with _active(self if self.allowed else None):
            yield

    def faults(self, device: jax.Device) -> dict[str, str]:
        """The kernels that fail on `device` at some shape that was called, and how."""
        found: dict[str, str] = {}
        for call in self.calls.values():
            if call.name not in found and (fault := call.fault(device)):
                found[call.name] = fault
        return found


def capability(device: jax.Device) -> float:
    """The compute capability of an NVIDIA GPU, and 0 for any other device."""
    text = str(getattr(device, "compute_capability", ""))  # AMD's is a name, such as gfx942
    return float(text) if text.replace(".", "").isdecimal() else 0.0


def select(
    kernels: Mapping[str, Callable[..., Any]],
    plain: Callable[..., Any],
    arguments: tuple[Any, ...],
    *,
    batched: bool = True,
    optional: str | int | None = None,
    **options: Any,
) -> Callable[..., Any] | None:
    """The first of `kernels` that the step being traced allows, with `options` bound.

    If `batched`, the first argument is a tree of arrays whose first axis is the batch. A loss
    may leave the result `optional` unused, for which the kernel has another backward pass.
    """
    active: Kernels | None = _active.value
    if not active or any(x.dtype == np.float64 for x in jax.tree.leaves(arguments)):
        return None
    for name in (name for name in kernels if name in active.allowed):
        fused = partial(kernels[name], **options, interpret=active.interpret)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        if batched:
            few = jax.tree.map(lambda x: x.update(shape=(_EXAMPLES, *x.shape[1:])), shapes[0])
            shapes = few, *shapes[1:]
        call = Call(name, fused, partial(plain, **options), shapes)
        key = repr((name, shapes, options))
        active.calls.setdefault(key, call)
        if optional is not None:
            ours, theirs = (partial(_without, optional, form) for form in (fused, call.plain))
            active.calls.setdefault(f"{key}, partly used", Call(name, ours, theirs, shapes))
        return fused
    return None


def _without(unused: str | int, function: Callable[..., Any], *arguments: Any) -> dict[Any, Any]:
    results = function(*arguments)
    named = results if isinstance(results, dict) else dict(enumerate(results))
    return {name: result for name, result in named.items() if name != unused}
