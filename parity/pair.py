"""What can be compared for any PyTorch module and its nnx port."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn

from jaxtrain.errors import UsageError
from jaxtrain.interop.files import read_file, write_files
from jaxtrain.interop.mapping import tensor_map
from jaxtrain.interop.state_dict import load_state_dict, state_dict
from jaxtrain.layers.precision import set_compute_dtype
from jaxtrain.training.state import Skeleton, split_arrays
from parity.compiling import jit
from parity.float64 import widen
from parity.layers import Trace, error_in_any_layout, tensors_in, to_numpy, trace_nnx, trace_torch
from parity.report import (
    GRADIENT_BOUND,
    OUTPUT_BOUND,
    Check,
    Report,
    above_noise,
    check_tensors,
    relative_error,
    worst,
)

BFLOAT16_BOUND = 2**-5  # eight times the largest error of one rounding

Losses = Callable[..., Mapping[str, Any]]
"""From a module and its inputs to scalars by name. The gradient is that of "loss"."""

# Rounding can push an input across a kink, or a small batch's variance far off. Either changes
# a float32 gradient by much more than a fault does.
_NOISY = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.MaxPool2d, nn.modules.batchnorm._BatchNorm)


def compare(
    reference: nn.Module,
    model: nnx.Module,
    *inputs: Any,
    channels_last: bool = True,
    float64: bool | None = None,
) -> Report:
    """Check that a Flax port computes the same function as its PyTorch original.

    Both models run with the PyTorch module's weights, and neither argument is changed. The checks
    cover the outputs, each layer, the gradients, the port's outputs in bfloat16, and a round trip
    of the weights through a PyTorch file.

    ```python
    report = parity.compare(torch_model, nnx_model, torch.randn(2, 3, 32, 32))
    assert report.passed, str(report)
    ```

    Args:
        reference: The PyTorch module. Its state dict must fit `model`, and the layers of the two
            models are paired by name.
        model: The port, as an `nnx.Module`.
        *inputs: The arguments of `reference`, as tensors or NumPy arrays in PyTorch's layout.
        channels_last: Whether the port uses NHWC where `reference` takes or returns NCHW.
        float64: Whether to compare the gradients in float64. By default, float64 is used if
            `reference` has a ReLU, max-pool or batch-norm layer, because rounding can change the
            float32 gradients of such a model.

    Returns:
        A report, which prints as a table of errors and their bounds. Its `passed` says whether
        every check is within its bound, and its `first_divergence` names the first layer whose
        output is not, or is None. `checks` and `layers` list the comparisons, each with a `name`,
        an `error` and a `bound`, and `to_json()` gives the report as a dict.
    """
    tensors = tuple(torch.as_tensor(x).detach().cpu() for x in inputs)
    tensors = tuple(x.float() if x.is_floating_point() else x for x in tensors)

    def our_layout(x: np.ndarray) -> np.ndarray:
        return np.moveaxis(x, 1, -1) if channels_last and x.ndim == 4 else x

    reference, arrays = copy.deepcopy(reference), [our_layout(to_numpy(x)) for x in tensors]
    pair = Pair.load(reference.cpu().float(), nnx.clone(model), tensors, tuple(arrays))
    report = Report(type(model).__name__)
    with full_precision():
        outputs = check_forward(pair, report)
        if all(np.isfinite(check.error) for check in report.checks if check.name == "outputs"):
            losses = _quadratic_losses([output.shape for output in outputs], our_layout)
            report.checks += check_gradients(pair, *losses, float64=float64)
            report.checks.append(check_bfloat16(pair))
    report.checks.append(check_round_trip(pair))
    return report


@dataclass(frozen=True)
class Pair:
    """Two modules with the same weights, and the same inputs in the layout of each."""

    reference: nn.Module
    model: Any
    torch_inputs: tuple[torch.Tensor, ...]
    inputs: tuple[np.ndarray, ...]

    @classmethod
    def load(cls, reference: nn.Module, model: nnx.Module, *inputs: Any) -> Self:
        """The pair, after the reference's weights have been copied into the model."""
        load_state_dict(model, torch_state(reference))
        model.eval()
        return cls(reference.eval(), model, *inputs)

    @property
    def is_noisy(self) -> bool:
        """Whether its gradients need float64 to be compared."""
        return any(isinstance(layer, _NOISY) for layer in self.reference.modules())

    def torch_copy(self, dtype: torch.dtype) -> tuple[nn.Module, list[torch.Tensor]]:
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in self.torch_inputs]
        return copy.deepcopy(self.reference).to(dtype), inputs


@contextmanager
def full_precision() -> Iterator[None]:
    """Rule out TF32 and its like, under which a correct port looks wrong."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with jax.default_matmul_precision("highest"):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def torch_state(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: to_numpy(tensor) for name, tensor in module.state_dict().items()}


def train_without_dropout(module: nn.Module) -> nn.Module:
    """Training mode, but for the layers whose random draws no other library can repeat."""
    for layer in module.train().modules():
        if type(layer).__name__.startswith(("Drop", "StochasticDepth")):
            layer.eval()
    return module


def stop_dropout(model: nnx.Module) -> nnx.Module:
    """The same for an nnx module that is in training mode."""
    model.set_attributes(deterministic=True, raise_if_not_found=False)
    return model


def check_forward(
    pair: Pair, report: Report, rename: Callable[[str], str] = str
) -> list[np.ndarray]:
    """Add the outputs and layers to `report`. Returns PyTorch's outputs that the port has too."""
    expected, their_layers = _run_reference(pair, rename)
    outputs, our_layers = trace_nnx(pair.model, pair.inputs)
    try:
        exact, exact_layers = trace_torch(*pair.torch_copy(torch.float64), rename)
    except RuntimeError:  # it insists on float32, so its noise is unknown and widens no bound
        exact, exact_layers = expected, their_layers

    def check(name: str, ours: np.ndarray, theirs: np.ndarray, exact: np.ndarray) -> Check:
        bound = above_noise(OUTPUT_BOUND, relative_error(theirs, exact))
        return Check(name, error_in_any_layout(ours, theirs), bound)

    for (name, call), theirs in their_layers.items():
        ours = our_layers.get((name, call))
        if ours is not None and sorted(ours.shape) != sorted(theirs.shape) and ours.ndim == 4:
            ours = ours.reshape(len(ours), -1, ours.shape[-1])  # a map, where PyTorch has tokens
        if ours is not None and sorted(ours.shape) == sorted(theirs.shape):
            label = f"{name} (call {call + 1})" if call else name
            report.layers.append(check(label, ours, theirs, exact_layers[name, call]))

    triples = zip(outputs, expected, exact, strict=False)  # a reference may add side results
    results = [check(f"output {index}", *arrays) for index, arrays in enumerate(triples)]
    if not results:
        raise UsageError("A model returned no array. Return one, or a tuple or dict of them.")
    summary = worst("outputs", results)
    if np.isinf(summary.error):
        shapes = [[x.shape for x in side[: len(results)]] for side in (outputs, expected)]
        summary = replace(summary, note=f"the shapes are {shapes[0]}, and in PyTorch {shapes[1]}")
    report.checks.append(summary)
    if report.layers:
        report.checks.append(worst("layers", report.layers))
    return expected[: len(results)]


def _run_reference(pair: Pair, rename: Callable[[str], str]) -> tuple[list[np.ndarray], Trace]:
    try:
        return trace_torch(pair.reference, pair.torch_inputs, rename)
    except (RuntimeError, AssertionError, TypeError) as error:
        shapes = ", ".join(str(tuple(x.shape)) for x in pair.torch_inputs)
        raise UsageError(
            f"The PyTorch model fails on an input of shape {shapes}: {error}\n"
            "Check that both models are made for that input."
        ) from error


def check_gradients(
    pair: Pair, their_losses: Losses, our_losses: Losses, *, float64: bool | None = None
) -> list[Check]:
    """One pass in training mode: its losses, gradients and running statistics."""
    float64 = pair.is_noisy if float64 is None else float64
    reference, inputs = pair.torch_copy(torch.float64 if float64 else torch.float32)
    expected = their_losses(train_without_dropout(reference), *inputs)
    trained = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    if trained:
        expected["loss"].backward()

    skeleton = Skeleton(pair.model)

    def objective(params: Any, buffers: Any, inputs: Any) -> Any:
        model = skeleton.bind(params, buffers, jax.random.key(0))
        model.train()
        losses = our_losses(stop_dropout(model), *inputs)
        return losses["loss"], (losses, split_arrays(model)[1])

    arguments = (*split_arrays(pair.model), pair.inputs)
    with jax.enable_x64(float64):
        backward = jit(jax.grad(objective, has_aux=True))
        grads, (losses, buffers) = backward(*(widen(arguments) if float64 else arguments))
        arrays, losses = jax.device_get((grads | buffers, losses))
    ours = {t.name: t.to_torch(arrays[t.path]) for t in tensor_map(pair.model) if t.path in arrays}

    scalars = [
        Check(name, relative_error(losses[name], to_numpy(value)), OUTPUT_BOUND)
        for name, value in expected.items()
        if name in losses
    ]
    checks = [worst("losses", scalars)]
    if trained:
        gradients = {
            name: to_numpy(torch.zeros_like(p) if p.grad is None else p.grad)
            for name, p in trained.items()
        }
        checks.append(check_tensors("gradients", ours, gradients, GRADIENT_BOUND))
    statistics = [
        Check(name, relative_error(ours[name], to_numpy(value)), OUTPUT_BOUND)
        for name, value in reference.named_buffers()
        if name in ours
    ]
    if statistics:
        checks.append(worst("buffers", statistics))
    return [replace(c, name=f"{c.name} (float64)") for c in checks] if float64 else checks


def _quadratic_losses(
    shapes: list[tuple[int, ...]], our_layout: Callable[[np.ndarray], np.ndarray]
) -> tuple[Losses, Losses]:
    """For modules that have no loss: the squared distance of the outputs from random targets."""
    rng = np.random.default_rng(0)
    targets = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def losses(convert: Callable[[np.ndarray], Any]) -> Losses:
        def compute(module: Any, *inputs: Any) -> dict[str, Any]:
            pairs = zip(tensors_in(module(*inputs)), map(convert, targets), strict=False)
            return {"loss": sum(((output - target) ** 2).mean() for output, target in pairs)}

        return compute

    return losses(torch.from_numpy), losses(our_layout)


def check_bfloat16(pair: Pair) -> Check:
    """The port under mixed precision against PyTorch in float32, with autocast as the yardstick."""
    with torch.no_grad():
        expected = to_numpy(tensors_in(pair.reference(*pair.torch_inputs))[0])
        with torch.autocast("cpu", torch.bfloat16):
            autocast = to_numpy(tensors_in(pair.reference(*pair.torch_inputs))[0])
    model = nnx.clone(pair.model)
    set_compute_dtype(model, jnp.bfloat16)
    ours = nnx.jit(lambda model, inputs: tensors_in(model(*inputs))[0])(model, pair.inputs)
    error, noise = (
        error_in_any_layout(np.asarray(ours), expected),
        relative_error(autocast, expected),
    )
    note = f"PyTorch's autocast: {noise:.1e}"
    return Check("outputs (bfloat16)", error, max(BFLOAT16_BOUND, 3 * noise), note)


def check_round_trip(pair: Pair) -> Check:
    """From `torch.save` into the port, out to a file, and into PyTorch. Counts changed tensors."""
    before, model = torch_state(pair.reference), nnx.clone(pair.model)
    with tempfile.TemporaryDirectory() as folder:
        saved, exported = Path(folder, "saved.pt"), Path(folder, "exported.pt")
        torch.save(pair.reference.state_dict(), saved)
        load_state_dict(model, read_file(saved))
        write_files({exported: state_dict(model)})
        returned = torch.load(exported, weights_only=True)
    copy.deepcopy(pair.reference).load_state_dict(returned)  # strictly
    changed = [
        name
        for name, array in before.items()
        if (after := returned[name].numpy()).dtype != array.dtype
        or after.tobytes() != array.tobytes()
    ]
    note = f"changed: {changed[0]}" if changed else f"{len(before)} tensors, bit for bit"
    return Check("round trip", len(changed), 0, note)
