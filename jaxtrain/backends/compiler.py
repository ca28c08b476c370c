"""How our steps are compiled: the options that XLA gets, and the rewrites for CPUs."""

import math
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Self

import jax
import numpy as np
from jax.extend import core

from jaxtrain.backends.cpu.rewriting import rewritten
from jaxtrain.backends.cuda.kernels import Tiles
from jaxtrain.schema import Options

_BUCKET_BYTES = 12 * 2**20  # of gradients. Nothing is left to hide the last bucket behind

QUICK: dict[str, Any] = {"xla_backend_optimization_level": 1}
"""For what runs only once or twice, a quick compilation is worth more than quick code."""

_CPU: dict[str, Any] = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,  # where the processor has it
    # The first drops barriers before scheduling, and then rematerialisation saves nothing.
    # The second makes one kernel of a small loop, and crashes on a barrier inside it.
    "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting",
}
# What XLA may take from YNNPACK, and not from Eigen. Its convolutions' gradients are much slower.
_YNNPACK_REDUCTIONS = "LIBRARY_FUSION_TYPE_REDUCE"
_YNNPACK_PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
_GPU: dict[str, Any] = {
    "xla_gpu_enable_cublaslt": True,
    # It would join the activations of products that share a weight, and cut the result up again.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
_SEVERAL_GPUS: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_reduce_combine_threshold_bytes": _BUCKET_BYTES,
}
_OVERLAP: dict[str, Any] = {
    # Send each bucket once it is full. By default they queue up at the end of the backward pass.
    "xla_gpu_experimental_collective_start_as_early_as_possible": True,
    "xla_gpu_experimental_parallel_collective_overlap_limit": 32,
}
_DETERMINISTIC_GPU: dict[str, Any] = {
    "xla_gpu_deterministic_ops": True,
    # Otherwise a scatter, such as a gather's gradient, becomes a loop with a pass for each index.
    "xla_gpu_enable_scatter_determinism_expander": True,
}


class Tuning(Options):
    """Choices that change only speed and rounding. `--tune` times each against its default."""

    fused: bool = True
    """Whether to use the fused kernels that the settings allow."""
    tiles: Tiles = "usual"
    """Those of our attention kernel."""
    triton_products: bool | None = None
    """Whether XLA may write its own matrix products on GPUs. `settled` decides for None."""
    overlap: bool = True
    """Whether many collectives may be under way at once."""
    rewrites: bool = True
    """Whether to use our forms of the operations that are slow on CPUs."""
    ynnpack_products: bool = False
    """Whether XLA takes its matrix products on CPUs from YNNPACK, and not from Eigen."""

    def settled(self, step: core.Jaxpr) -> Self:
        """With `triton_products` chosen for this step, unless it is chosen already.

        cuBLASLt adds a bias as it writes a product, where Triton's products take a second pass
        that the autotuner does not count. But in 16 bits cuBLAS needs sides that are multiples of
        8, and padding other operands and slicing the result costs more than that pass.
        """
        if self.triton_products is not None:
            return self
        products = list(_half_precision_products(step))
        padded = sum(size for size, is_aligned in products if not is_aligned)
        return self.model_copy(update={"triton_products": 2 * padded > sum(s for s, _ in products)})


def jit(
    function: Callable[..., Any],
    mesh: jax.sharding.Mesh,
    *,
    deterministic: bool,
    cpu_tuning: bool,
    tuning: Tuning = Tuning(),  # noqa: B008 (it is immutable)
    **arguments: Any,
) -> Any:
    """`jax.jit(function, **arguments)`, tuned for the devices of `mesh`."""
    if mesh.devices.flat[0].platform == "cpu" and cpu_tuning and tuning.rewrites:
        function = rewritten(function)
    chosen = options(mesh, deterministic=deterministic, cpu_tuning=cpu_tuning, tuning=tuning)
    return jax.jit(function, compiler_options=chosen, **arguments)


def options(
    mesh: jax.sharding.Mesh, *, deterministic: bool, cpu_tuning: bool, tuning: Tuning
) -> dict[str, Any]:
    """Those that this release of XLA knows, and that the user's `XLA_FLAGS` do not set."""
    device = next(d for d in mesh.devices.flat if d.process_index == jax.process_index())
    wanted: dict[str, Any] = {}
    if device.platform == "cpu" and cpu_tuning:
        kinds = [_YNNPACK_REDUCTIONS] + ([_YNNPACK_PRODUCTS] if tuning.ynnpack_products else [])
        wanted = _CPU | {"xla_cpu_experimental_ynn_fusion_type": ",".join(kinds)}
    if device.platform == "gpu":
        wanted = _GPU | {"xla_gpu_enable_triton_gemm": bool(tuning.triton_products)}
        if mesh.size > 1:
            wanted |= _SEVERAL_GPUS | (_OVERLAP if tuning.overlap else {})
        if (shards := mesh.shape.get("fsdp", 1)) > 1:  # this one counts the shard that is kept
            wanted["xla_gpu_reduce_scatter_combine_threshold_bytes"] = _BUCKET_BYTES // shards
        wanted |= _DETERMINISTIC_GPU if deterministic else {}
    taken = re.findall(r"--(?:no)?(xla_\w+)", os.environ.get("XLA_FLAGS", ""))
    return {k: v for k, v in wanted.items() if k not in taken and _is_known(k, v, device)}


def _half_precision_products(jaxpr: core.Jaxpr) -> Iterator[tuple[int, bool]]:
    """The elements that each reads and writes, and whether its sides are all multiples of 8."""
    for equation in jaxpr.eqns:
        if equation.primitive is jax.lax.dot_general_p:
            arrays: list[Any] = [v.aval for v in (*equation.invars, *equation.outvars)]
            (summed, _), (batch, _) = equation.params["dimension_numbers"]
            inner, count = (math.prod(arrays[0].shape[i] for i in axes) for axes in (summed, batch))
            if arrays[0].dtype.itemsize == 2 and inner * count:
                sides = inner, *(operand.size // (inner * count) for operand in arrays[:2])
                yield sum(a.size for a in arrays), all(side % 8 == 0 for side in sides)
        elif equation.primitive.name != "pallas_call":
            devices = equation.params["mesh"].size if equation.primitive.name == "shard_map" else 1
            for nested in core.jaxprs_in_params(equation.params):
                yield from ((devices * s, fits) for s, fits in _half_precision_products(nested))


@cache
def _is_known(name: str, value: Any, device: jax.Device) -> bool:
    alone = jax.sharding.Mesh(np.array([device]), "alone")
    scalar = jax.ShapeDtypeStruct((), np.float32, sharding=jax.NamedSharding(alone, jax.P()))
    barrier = jax.jit(jax.lax.optimization_barrier, compiler_options={name: value})
    try:
        barrier.lower(scalar).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
