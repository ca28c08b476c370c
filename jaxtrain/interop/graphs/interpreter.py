"""Running a graph on JAX's arrays."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxtrain.errors import UsageError, headline
from jaxtrain.interop.graphs import products
from jaxtrain.interop.graphs.fusing import fuse
from jaxtrain.interop.graphs.graph import Graph, Node, Ref
from jaxtrain.interop.graphs.permuted import Permuted, channels_last, laid_out, permute, plain
from jaxtrain.interop.graphs.pointwise import POINTWISE
from jaxtrain.interop.graphs.products import Context, Draw
from jaxtrain.interop.graphs.spatial import SPATIAL
from jaxtrain.interop.graphs.structural import STRUCTURAL
from jaxtrain.layers.locality import on_each_device

Arrays = dict[str, jax.Array]


class ConversionError(UsageError):
    def __init__(self, cause: str, layer: str = "") -> None:
        super().__init__(cause, layer)

    def __str__(self) -> str:
        cause, layer = self.args
        return f"Cannot convert the PyTorch module{f' at {layer!r}' * bool(layer)}: {cause}"


def apply(
    graph: Graph,
    tensors: Mapping[str, jax.Array],
    x: jax.Array,
    randomness: Any,
    draws_from: Callable[[Any], Draw],
    *,
    dtype: DTypeLike | None = None,
    held: Collection[str] = (),
) -> tuple[jax.Array, Arrays]:
    """The output, and the buffers that changed. Images and maps have their channels last.

    Args:
        randomness: Arrays for `draws_from`. If the graph takes one example, they have a row each.
        held: Running statistics that normalise as in evaluation, whatever the graph's mode.
    """

    def run(tensors: Any, x: jax.Array, randomness: Any, examples: Any = ()) -> Any:
        context = Context(dtype, draws_from(randomness), examples)
        with jax.numpy_rank_promotion("allow"):
            return _run(graph, tensors, x, context, held)

    def by_example(batch: Any, tensors: Any) -> Any:
        examples = "examples", *jax.sharding.get_abstract_mesh().manual_axes
        return jax.vmap(partial(run, tensors, examples=examples), axis_name="examples")(*batch)

    if graph.takes_any_batch:
        return run(tensors, x, randomness)
    output, changed = on_each_device(by_example, (x[:, None], randomness), dict(tensors))
    return output[:, 0], {name: rows[0] for name, rows in changed.items()}


def find_operator(name: str) -> Callable[..., Any] | None:
    """A function of the context and the node's arguments. An overload's own entry comes first."""
    for key in (name, name.rpartition(".")[0]):
        if key in _ON_PERMUTED:
            return _ON_PERMUTED[key]
        for table, call in _TABLES:
            if key in table:
                return partial(call, table[key])
    return None


def _run(
    graph: Graph, tensors: Mapping[str, Any], x: Any, context: Context, held: Collection[str]
) -> tuple[jax.Array, Arrays]:
    values: dict[str, Any] = {name: jnp.asarray(array) for name, array in graph.constants.items()}
    values |= {name: tensors[entry] for name, entry in graph.tensors.items()}
    values[graph.input] = Permuted(x, channels_last(4)) if x.ndim == 4 else x

    def resolve(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(resolve, argument))
        return values[argument.name] if isinstance(argument, Ref) else argument

    for node in fuse(graph):
        node = _as_in_evaluation(node, graph, held)
        operator = find_operator(node.operator)
        assert operator is not None
        keywords = {key: resolve(value) for key, value in node.keywords.items()}
        try:
            values[node.name] = operator(context, *resolve(node.arguments), **keywords)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            cause = (
                f"jaxtrain does not support '{node.operator}' with these arguments "
                f"({headline(error)})."
            )
            raise ConversionError(cause, node.layer) from error
    output = values[graph.output]
    output = laid_out(output, channels_last(4)) if len(output.shape) == 4 else plain(output)
    changed = {entry: plain(values[name]) for entry, name in graph.mutations.items()}
    return output, jax.lax.stop_gradient(changed)


def _as_in_evaluation(node: Node, graph: Graph, held: Collection[str]) -> Node:
    is_norm = node.operator.startswith("_native_batch_norm_legit_functional")
    if is_norm and graph.tensors.get(node.arguments[3].name) in held:
        return replace(node, arguments=[*node.arguments[:5], False, *node.arguments[6:]])
    return node


def _pointwise(function: Callable[..., Any], _: Context, *arguments: Any, **keywords: Any) -> Any:
    rank = max(len(getattr(argument, "shape", ())) for argument in arguments)
    keywords = {key: plain(value) for key, value in keywords.items()}
    axes = next((a.axes for a in arguments if isinstance(a, Permuted) and len(a.axes) == rank), ())
    if not axes:
        return function(*map(plain, arguments), **keywords)
    return Permuted(function(*(laid_out(a, axes) for a in arguments), **keywords), axes)


def _spatial(function: Callable[..., Any], _: Context, x: Any, *rest: Any) -> Any:
    axes = channels_last(len(x.shape))
    result = function(laid_out(x, axes), *map(plain, rest))
    if isinstance(result, tuple):
        return Permuted(result[0], axes), *result[1:]
    return Permuted(result, axes)


def _structural(function: Callable[..., Any], _: Context, *arguments: Any, **keywords: Any) -> Any:
    return function(*map(plain, arguments), **{k: plain(v) for k, v in keywords.items()})


def _with_context(function: Callable[..., Any], context: Context, *rest: Any, **named: Any) -> Any:
    return _structural(partial(function, context), context, *rest, **named)


def _concatenate(_: Context, arrays: list[Any], dim: int = 0) -> Any:
    first = arrays[0]
    if not (isinstance(first, Permuted) and all(len(a.shape) == len(first.axes) for a in arrays)):
        return STRUCTURAL["cat"](plain(arrays), dim)
    joined = jnp.concatenate([laid_out(a, first.axes) for a in arrays], first.axes[dim])
    return Permuted(joined, first.axes)


_ON_PERMUTED: dict[str, Callable[..., Any]] = {
    "_native_batch_norm_legit_functional": products.batch_norm,
    "cat": _concatenate,
    "convolution": products.convolution,
    "permute": lambda _, x, dims: permute(x, dims),
    "python.getitem": lambda _, results, index: results[index],
    "sym_size": lambda _, x, dim: x.shape[dim],
}
_TABLES: list[tuple[Mapping[str, Callable[..., Any]], Callable[..., Any]]] = [
    (POINTWISE, _pointwise),
    (SPATIAL, _spatial),
    (STRUCTURAL, _structural),
    (products.WITH_CONTEXT, _with_context),
]
