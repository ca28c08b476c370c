"""Comparing a graph with the module that it came from, before anything trains on it.

Export loses some things without a trace, such as the backward pass of an `autograd.Function`. Both
sides compute in float64, so that rounding neither hides a fault nor passes for one.
"""

import copy
import random
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxtrain.errors import headline
from jaxtrain.interop.graphs.graph import Graph
from jaxtrain.interop.graphs.interpreter import ConversionError, apply
from jaxtrain.interop.graphs.products import Draw
from jaxtrain.interop.graphs.tracing import as_numpy

_BATCH = 3  # not the size that was exported
_OUTPUT_BOUND, _GRADIENT_BOUND = 1e-5, 1e-4
_GRADIENT_HINT = (
    "The usual cause is an autograd.Function or a hook, whose backward pass cannot be exported. "
    "Write it with ordinary operations and detach()."
)


class _Recording(TorchDispatchMode):
    """Keeps PyTorch's random draws, so that the graph can be given the same."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[np.ndarray] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function.__name__.startswith(("bernoulli", "rand", "native_dropout")):
            self.draws.append(as_numpy(result[1] if isinstance(result, tuple) else result))
        return result


def prove(module: torch.nn.Module, graph: Graph, shape: tuple[int, ...], *, training: bool) -> None:
    """Compare outputs and buffers, and in training gradients. Raises `ConversionError`."""
    rng = np.random.default_rng(0)
    module, x = _disturbed(module, rng).train(training), rng.standard_normal((_BATCH, *shape))
    # Tied entries are one tensor, under its first name.
    entries, first = module.state_dict(keep_vars=True), dict[int, str]()
    names = {name: first.setdefault(id(tensor), name) for name, tensor in entries.items()}
    before = {name: as_numpy(entries[name]) for name in first.values()}
    trained = [name for name, tensor in module.named_parameters() if training]
    output, draws = _forward(module, x)
    direction = rng.standard_normal(output.shape)
    if trained and output.requires_grad:
        output.backward(torch.from_numpy(direction).to(output.dtype))

    def objective(params: Any, others: Any, x: Any, draws: Any) -> Any:
        tensors = {name: (params | others)[own] for name, own in names.items()}
        y, changed = apply(graph, tensors, _channels_last(x), draws, _replaying)
        if y.shape != (weights := _channels_last(direction)).shape:
            raise ConversionError(f"its output has the shape {y.shape} here, not {weights.shape}.")
        return (y * weights).sum(), (y, changed)

    rows = [draw if graph.takes_any_batch else _by_example(draw) for draw in draws]
    params = {name: before[name] for name in trained}
    others = {name: array for name, array in before.items() if name not in params}
    with jax.enable_x64(True):
        results = jax.jit(jax.grad(objective, has_aux=True))(params, others, x, rows)
        gradients, (ours, changed) = jax.device_get(results)

    mode = "training" if training else "evaluation"
    _compare({"output": ours}, {"output": _channels_last(as_numpy(output))}, f"in {mode}, its")
    after = {name: as_numpy(tensor) for name, tensor in module.state_dict().items()}
    moved = before | {names[name]: array for name, array in changed.items()}
    _compare(moved, {name: after[name] for name in before}, f"after a pass in {mode}, its tensor")
    theirs = {n: entries[n].grad for n in reversed(trained)}  # the last is nearest to the cause
    expected = {n: 0 * before[n] if g is None else as_numpy(g) for n, g in theirs.items()}
    _compare(gradients, expected, "the gradient of", _GRADIENT_BOUND, _GRADIENT_HINT)


def _disturbed(module: torch.nn.Module, rng: np.random.Generator) -> torch.nn.Module:
    """A copy without constant parameters. A gain that starts at zero would hide its branch."""
    module = copy.deepcopy(module).double().requires_grad_()
    for parameter in module.parameters():
        if parameter.numel() and parameter.min() == parameter.max():
            parameter.data += torch.from_numpy(np.asarray(rng.uniform(0.05, 0.2, parameter.shape)))
    return module


def _forward(module: torch.nn.Module, x: np.ndarray) -> tuple[torch.Tensor, list[np.ndarray]]:
    def generators() -> object:
        return random.getstate(), repr(np.random.get_state(legacy=False))

    state, default = generators(), torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), _Recording() as recording:
            torch.manual_seed(0)
            output = module(torch.tensor(x))
    except Exception as error:
        raise ConversionError(
            f"it fails in float64 ({headline(error)}), in which its conversion is checked. Let it "
            "follow the type of its input."
        ) from error
    finally:
        torch.set_default_dtype(default)
    if generators() != state:
        raise ConversionError(
            "its forward pass draws from Python's or NumPy's random numbers, of which a graph "
            "would keep one draw for ever. Draw with torch.rand."
        )
    if not isinstance(output, torch.Tensor):
        raise ConversionError(f"it gives a {type(output).__name__}. Make it return one tensor.")
    return output, recording.draws


def _channels_last(x: Any) -> Any:
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 else x


def _by_example(draw: np.ndarray) -> np.ndarray:
    if not draw.ndim or len(draw) % _BATCH:
        raise ConversionError("it fixes its batch size, and draws one number for the whole batch.")
    return draw.reshape(_BATCH, -1)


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
) -> None:
    """Some gradients are zero but for rounding, so each is measured against the typical one too."""
    norms = {name: np.linalg.norm(np.float64(array).ravel()) for name, array in theirs.items()}
    floor = 1e-4 * np.median(list(norms.values()) or 0) + 1e-30
    for name, expected in theirs.items():
        error = np.inf
        if ours[name].shape == expected.shape:
            error = np.linalg.norm((np.float64(ours[name]) - expected).ravel()) / (
                norms[name] + floor
            )
        if not error <= bound:
            raise ConversionError(f"{what} '{name}' differs from PyTorch's by {error:.1e}. {hint}")
