"""From a `torch.nn.Module` to a `Graph`, through `torch.export`."""

import copy
import inspect
import logging
import operator
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from jaxtrain.errors import headline
from jaxtrain.interop.graphs.graph import Graph, Node, Ref
from jaxtrain.interop.graphs.interpreter import ConversionError, find_operator

# Decomposed, these would be slower or would depend on memory layout. `detach` would vanish.
_KEPT_WHOLE = (
    "adaptive_avg_pool2d detach elu im2col linalg_vector_norm linear matmul mish reflection_pad2d "
    "replication_pad2d roll scaled_dot_product_attention silu softplus unfold upsample_bicubic2d "
    "upsample_bilinear2d upsample_nearest2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa"
)
_DEPEND_ON_VALUES = ("nonzero", "_local_scalar_dense", "masked_select", "unique")


def trace(module: torch.nn.Module, shape: tuple[int, ...], *, training: bool) -> Graph:
    """`shape` is that of one example, in PyTorch's order."""
    program, takes_any_batch = _export(module, shape, training, batch=2), True
    (source,) = (n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs)
    if is_concrete_int(source.meta["val"].shape[0]):  # which export does not mention
        program, takes_any_batch = _export(module, shape, training, batch=1), False

    signature, entries = program.graph_signature, module.state_dict().keys()
    tensors, constants = {}, {}
    for spec in (spec for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT):
        if spec.target in entries:
            tensors[spec.arg.name] = spec.target
        else:
            constants[spec.arg.name] = as_numpy(program.constants[spec.target])
    changes = (s for s in signature.output_specs if s.kind != OutputKind.USER_OUTPUT)
    mutations = {s.target: s.arg.name for s in changes if s.kind != OutputKind.USER_INPUT_MUTATION}
    if lost := mutations.keys() - (
        dict(module.named_buffers(remove_duplicate=False)).keys() & entries
    ):
        raise ConversionError(
            f"its forward pass changes '{min(lost)}', which is not a buffer in its state dict. "
            "Register it as a persistent buffer, or leave it unchanged."
        )
    outputs = signature.user_outputs
    if len(outputs) != 1 or not isinstance(outputs[0], str):
        raise ConversionError(f"it gives {len(outputs)} outputs. Make it return one tensor.")
    (name,) = signature.user_inputs
    nodes = list(_nodes(program.graph))
    return Graph(str(name), tensors, constants, nodes, outputs[0], mutations, takes_any_batch)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy."""
    return np.array(tensor.numpy(force=True))


def _export(module: torch.nn.Module, shape: tuple[int, ...], training: bool, batch: int) -> Any:
    # A forward pass may leave fake tensors behind in its module.
    module, example = copy.deepcopy(module).train(training), torch.zeros(batch, *shape)
    table = torch.export.default_decompositions()
    for overload in list(table.keys()):
        if overload.namespace == "aten" and overload.overloadpacket.__name__ in _KEPT_WHOLE.split():
            del table[overload]
    try:
        with _quiet(), torch.enable_grad(), _norms_of_a_batch() if batch == 1 else nullcontext():
            sizes = ({0: torch.export.Dim.AUTO} if batch > 1 else None,)
            program = torch.export.export(module, (example,), dynamic_shapes=sizes)
            _mark_regions_without_gradients(program)
            return program.run_decompositions(table)
    except Exception as error:  # it raises whatever the module does, and many kinds of its own
        raise ConversionError(
            f"torch.export fails on an input of shape {tuple(example.shape)} in "
            f"{'training' if training else 'evaluation'} mode ({headline(error)}). Check that it "
            "takes such inputs, and that no tensor's values decide its control flow or a shape."
        ) from error


def _norms_of_a_batch() -> Any:
    """A graph of one example is mapped over a batch, and its batch norms then see all of that.

    PyTorch's own operator would refuse a pooled map of one example, so a twin stands in.
    """
    usual, twin = torch.nn.functional.batch_norm, _twin_norm()

    def batch_norm(*arguments: Any, **keywords: Any) -> torch.Tensor:
        bound = inspect.signature(usual).bind(*arguments, **keywords)
        bound.apply_defaults()
        x, mean, var, weight, bias, training, momentum, eps = bound.args
        if not training or mean is None:
            return usual(*bound.args)
        y, _, _, new_mean, new_var = twin(x, weight, bias, mean, var, True, momentum, eps)
        mean.copy_(new_mean.detach())
        var.copy_(new_var.detach())
        return y

    return mock.patch.object(torch.nn.functional, "batch_norm", batch_norm)


@cache
def _twin_norm() -> Any:
    def shapes(x: Any, weight: Any, bias: Any, mean: Any, *_: Any) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, (x, mean, mean, mean, mean)))

    schema = (
        "(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor var, bool training, "
        "float momentum, float eps) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    name = "jaxtrain::_native_batch_norm_legit_functional"
    twin = torch.library.custom_op(name, shapes, mutates_args=(), schema=schema)
    twin.register_fake(shapes)
    return twin


def _mark_regions_without_gradients(program: Any) -> None:
    """Decomposing would erase them, and gradients would then flow through."""
    graph, region = program.graph, torch.ops.higher_order.wrap_with_set_grad_enabled
    for node in list(graph.nodes):
        source = node.args[0] if node.target is operator.getitem else None
        if source is not None and source.target is region and not source.args[0]:
            readers = [user for user in node.users if user.op != "output"]
            if isinstance(node.meta.get("val"), torch.Tensor):
                with graph.inserting_after(node):
                    detached = graph.call_function(torch.ops.aten.detach.default, (node,))
                detached.meta = dict(node.meta)
                for reader in readers:
                    reader.replace_input_with(node, detached)
    program.graph_module.recompile()


def _nodes(graph: torch.fx.Graph) -> Iterator[Node]:
    for node in (node for node in graph.nodes if node.op == "call_function"):
        is_aten = getattr(node.target, "namespace", None) in ("aten", "jaxtrain")
        name = node.target.__name__ if is_aten else f"python.{node.target.__name__}"
        if name.startswith(("_assert", "sym_constrain")):
            continue
        layer = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
        if name.startswith(_DEPEND_ON_VALUES) or _selects_by_mask(node, name):
            cause = f"a tensor's values decide a shape or a number in '{name}'. Use torch.where."
            raise ConversionError(cause, layer)
        if not find_operator(name):
            raise ConversionError(f"jaxtrain lacks the operator '{node.target}'.", layer)
        keywords = {key: _as_data(value) for key, value in node.kwargs.items()}
        yield Node(node.name, name, _as_data(node.args), keywords, layer)


def _selects_by_mask(node: Any, name: str) -> bool:
    indices = node.args[1] if name.startswith("index.") else ()
    return any(index is not None and index.meta["val"].dtype == torch.bool for index in indices)


def _as_data(value: Any) -> Any:
    if isinstance(value, torch.fx.Node):
        return Ref(value.name)
    if isinstance(value, list | tuple):
        return list(map(_as_data, value))
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return None if isinstance(value, torch.device | torch.layout | torch.memory_format) else value


@contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch would warn of its own internals, and log a traceback before each failure."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = was_disabled
