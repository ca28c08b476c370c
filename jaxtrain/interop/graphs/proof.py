"""Comparing a graph with the module that it came from, before anything trains on it.

Export loses some things without a trace, such as the backward pass of an `autograd.Function`. Both
sides compute in float64, so that rounding neither hides a fault nor passes for one.
"""

import copy
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from jaxtrain.backends import compiler
from jaxtrain.errors import headline
from jaxtrain.interop.graphs.graph import RANDOM, Graph, Shape
from jaxtrain.interop.graphs.interpreter import ConversionError, apply
from jaxtrain.interop.graphs.products import Draw
from jaxtrain.interop.graphs.tracing import as_numpy

_BATCH = 3  # not the size that was exported
_LARGE = 3 * 224**2  # a larger input is a tile of an upscaler, whose activations fill the memory
_OUTPUT_BOUND, _GRADIENT_BOUND = 1e-5, 1e-4
_GRADIENT_HINT = (
    "The usual cause is an autograd.Function or a hook, whose backward pass cannot be exported. "
    "Write it with ordinary operations and detach()."
)


class Recording(TorchDispatchMode):
    """Keeps PyTorch's random draws, so that the graph can be given the same.

    It also makes sorting stable, as ours is. PyTorch leaves the order of equals open.
    """

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[np.ndarray] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.sort.stable:
            kwargs |= {"stable": True}
        elif function is torch.ops.aten.sort.default:
            return torch.sort(
                *args[:1], **dict(zip(("dim", "descending"), args[1:], strict=False)), stable=True
            )
        result = function(*args, **kwargs or {})
        if function.__name__.startswith(RANDOM):
            self.draws.append(as_numpy(result[1] if isinstance(result, tuple) else result))
        return result


def prove(
    module: torch.nn.Module, graph: Graph, shape: Shape, *, training: bool
) -> dict[str, float]:
    """The largest errors of outputs and buffers, and in training of gradients.

    Raises:
        ConversionError: One of them is beyond its bound.
    """
    rng = np.random.default_rng(0)
    batch = _BATCH if training or math.prod(shape) <= _LARGE else 1
    original = module
    module, x = disturbed(module, rng).train(training), rng.standard_normal((batch, *shape))
    # Tied entries are one tensor, under its first name.
    entries, first = module.state_dict(keep_vars=True), dict[int, str]()
    names = {name: first.setdefault(id(tensor), name) for name, tensor in entries.items()}
    before = {name: as_numpy(entries[name]) for name in first.values()}
    trained = [name for name, tensor in module.named_parameters() if training]
    source = torch.tensor(x, requires_grad=training)
    numbers = _numbers(module)
    output, draws = _forward(module, source)
    if _numbers(module) != numbers:  # which is harmless if it only notes a size
        _refuse_counters(disturbed(original, rng).train(training), source)
    direction = rng.standard_normal(output.shape)
    if output.requires_grad:
        output.backward(torch.from_numpy(direction).to(output.dtype))

    def objective(params: Any, others: Any, x: Any, draws: Any) -> Any:
        tensors = {name: (params | others)[own] for name, own in names.items()}
        y, changed = apply(graph, tensors, _channels_last(x), draws, _replaying)
        if y.shape != (weights := _channels_last(direction)).shape:
            raise ConversionError(
                f"its output has the shape {y.shape} after conversion, but {weights.shape} in "
                "PyTorch."
            )
        return (y * weights).sum(), (y, changed)

    rows = [draw if graph.takes_any_batch else _by_example(draw, batch) for draw in draws]
    params = {name: before[name] for name in trained}
    others = {name: array for name, array in before.items() if name not in params}
    with jax.enable_x64(True):
        results = _jit(jax.grad(objective, (0, 2) if training else (0,), has_aux=True))(
            params, others, x, rows
        )
        gradients, (ours, changed) = jax.device_get(results)

    mode = "training" if training else "evaluation"
    theirs = {"output": _channels_last(as_numpy(output))}
    errors = {f"outputs in {mode}": _compare({"output": ours}, theirs, f"in {mode}, its")}
    after = {name: as_numpy(t) for name, t in module.state_dict().items() if name in before}
    moved = before | {names[name]: array for name, array in changed.items()}
    buffers = _compare(moved, after, f"after a pass in {mode}, its tensor")
    if not training:
        return errors
    found = {name: entries[name].grad for name in reversed(trained)}  # from nearest to the cause
    theirs = {n: 0 * before[n] if g is None else as_numpy(g) for n, g in found.items()}
    # What comes before the module, such as a generator, learns from this one.
    theirs["its input"] = 0 * x if source.grad is None else as_numpy(source.grad)
    ours = gradients[0] | {"its input": gradients[1]}
    worst = _compare(ours, theirs, "the gradient of", _GRADIENT_BOUND, _GRADIENT_HINT)
    return errors | {"buffers": buffers, "gradients": worst}


def _jit(function: Any) -> Any:
    """On the CPU, where float64 is quick and the memory is large, and with the step's rewrites."""
    cpu = jax.local_devices(backend="cpu" if _has_cpu() else None)[0]
    mesh = jax.sharding.Mesh(np.array([cpu]), "alone")
    there = jax.sharding.SingleDeviceSharding(cpu)
    return compiler.jit(function, mesh, deterministic=False, cpu_tuning=True, out_shardings=there)


def _has_cpu() -> bool:
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu")


def disturbed(module: torch.nn.Module, rng: np.random.Generator) -> torch.nn.Module:
    """A copy without constant parameters. A gain that starts at zero would hide its branch."""
    module = copy.deepcopy(module).double().requires_grad_()
    for parameter in module.parameters():
        if parameter.numel() and parameter.min() == parameter.max():
            parameter.data += torch.from_numpy(np.asarray(rng.uniform(0.05, 0.2, parameter.shape)))
    return module


@contextmanager
def in_float64() -> Iterator[None]:
    """Also where a forward pass creates tensors, or asks for float32."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widening():
            yield
    finally:
        torch.set_default_dtype(before)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            is_single = isinstance(value, torch.Tensor) and value.dtype == torch.float32
            return (
                value.double() if is_single else torch.float64 if value is torch.float32 else value
            )

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def _forward(module: torch.nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, list[np.ndarray]]:
    def generators() -> object:
        return random.getstate(), repr(np.random.get_state(legacy=False))

    state, seeds = generators(), torch.random.fork_rng(devices=[])
    try:
        with (
            seeds,
            in_float64(),
            torch.set_grad_enabled(module.training),
            Recording() as recording,
        ):
            torch.manual_seed(0)
            output = module(x.clone())  # it may change its input
    except Exception as error:
        raise ConversionError(
            f"it fails in float64 ({headline(error)}), in which its conversion is checked. Make it "
            "compute in the dtype of its input."
        ) from error
    if generators() != state:
        raise ConversionError(
            "its forward pass draws from Python's or NumPy's random numbers, and the converted "
            "model would reuse the same numbers at every step. Use torch.rand instead."
        )
    if not isinstance(output, torch.Tensor):
        raise ConversionError(f"it gives a {type(output).__name__}. Make it return one tensor.")
    return output, recording.draws


def _numbers(module: torch.nn.Module) -> dict[tuple[str, str], float]:
    attributes = ((n, *item) for n, own in module.named_modules() for item in vars(own).items())
    return {(layer, key): v for layer, key, v in attributes if type(v) in (int, float)}


def _refuse_counters(module: torch.nn.Module, x: torch.Tensor) -> None:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), in_float64():
        module(x.clone())
        before = _numbers(module)
        module(x.clone())
    for (layer, key), value in _numbers(module).items():
        if value != before.get((layer, key)):
            cause = (
                f"each pass changes '{key}', but the converted model would treat it as a constant."
            )
            raise ConversionError(f"{cause} Make it a buffer.", layer)


def _channels_last(x: Any) -> Any:
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 else x


def _by_example(draw: np.ndarray, batch: int) -> np.ndarray:
    if not draw.ndim or len(draw) % batch:
        raise ConversionError(
            "it works only at a fixed batch size, and draws one random number for the whole batch."
        )
    return draw.reshape(batch, -1)


def _replaying(draws: Sequence[Any]) -> Draw:
    remaining = list(draws)

    def draw(kind: str, shape: Sequence[int], *arguments: Any) -> jax.Array:
        return remaining.pop(0).reshape(shape)

    return draw


def _compare(
    ours: dict[str, Any],
    theirs: dict[str, np.ndarray],
    what: str,
    bound: float = _OUTPUT_BOUND,
    hint: str = "It may keep state outside its buffers, or depend on the batch size.",
) -> float:
    """Some gradients are zero but for rounding, so each is measured against the typical one too."""
    norms = {name: float(np.linalg.norm(np.float64(a).ravel())) for name, a in theirs.items()}
    sizes = list(norms.values()) or [0]
    floor = 1e-4 * np.median(sizes) + 1e-9 * max(sizes) + 1e-30
    worst = 0.0
    for name, expected in theirs.items():
        error = np.inf
        if ours[name].shape == expected.shape:
            error = np.linalg.norm((np.float64(ours[name]) - expected).ravel()) / (
                norms[name] + floor
            )
        if not error <= bound:
            raise ConversionError(f"{what} '{name}' differs from PyTorch's by {error:.1e}. {hint}")
        worst = max(worst, float(error))
    return worst
