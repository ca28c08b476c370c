"""Recorded cases of neosr's networks: one forward and backward pass."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.interop.mapping import Tensor, tensor_map
from jaxtrain.interop.state_dict import from_torch
from jaxtrain.models.registry import create_model
from jaxtrain.systems.neosr.models.network import Buffer
from jaxtrain.training.state import Skeleton, split_arrays
from jaxtrain.training.task import Arrays
from parity.compiling import jit
from parity.recorded.case import Case
from parity.report import OUTPUT_BOUND, Check, relative_error, worst

# A case of a family's class states every size itself, so any of its names will do.
_NAMES = {"dat": "dat_m"}


def run(case: Case) -> list[Check]:
    family = case.meta["model"]
    create = partial(create_model, _NAMES.get(family, family), **case.meta["options"])
    mapping: list[Tensor] = []

    def build() -> nnx.Module:
        model = create()
        mapping.extend(tensor_map(model))  # in here, since nnx sorts the attributes on the way out
        return model

    outline, tensors = nnx.eval_shape(build), case.tensors("state_dict")
    skeleton, weights = Skeleton(outline), from_torch(mapping, tensors)
    params, buffers = ({path: weights[path] for path in kind} for kind in split_arrays(outline))

    def objective(params: Arrays, buffers: Arrays, images: jax.Array) -> tuple[jax.Array, Arrays]:
        model = skeleton.bind(params, buffers, jax.random.key(0))
        model.train() if case.meta["training"] else model.eval()
        output = model(images)
        loss, moved = jnp.mean(output**2), split_arrays(model)[1]
        after = {f"after/{t.name}": moved[t.path] for t in mapping if not t.is_parameter}
        results = {"output": jnp.moveaxis(output, -1, 1), "loss": loss} | after
        return loss, {name: results[name] for name in results.keys() & case.expected.keys()}

    arguments = params, buffers, np.moveaxis(case.tensors("inputs")["image"], 1, -1)
    if case.meta.get("gradients"):
        grads, outputs = jit(jax.grad(objective, has_aux=True))(*arguments)
        gradients = {t.name: t.to_torch(grads[t.path]) for t in mapping if t.is_parameter}
        checks = [*case.check_outputs(outputs), case.check_gradients(gradients)]
    else:
        checks = case.check_outputs(jit(objective)(*arguments)[1])
    if fixed := list(skeleton.outlines(Buffer)):
        checks.append(_check_fresh(create, {path: buffers[path] for path in fixed}))
    parameters = sum(array.size for array in params.values())
    # The order matters to optimizers, which list a tied tensor once.
    ours = [t.name for t in mapping if t.alias_of is None]
    theirs = [name for name, (kind, *_) in case.meta["state_dict"].items() if kind != "alias"]
    misplaced = sum(a != b for a, b in zip(ours, theirs, strict=True))
    return [
        *checks,
        Check("parameter count", abs(parameters - case.meta["parameters"]), 0),
        Check("tensors out of order", misplaced, 0),
    ]


def _check_fresh(create: Callable[[], nnx.Module], expected: dict[str, np.ndarray]) -> Check:
    """The indices, masks and positions that a model of our own would export."""
    ours = jax.jit(lambda: split_arrays(create())[1])()
    checks = [Check(p, relative_error(ours[p], a), OUTPUT_BOUND) for p, a in expected.items()]
    return worst("fresh buffers", checks)
