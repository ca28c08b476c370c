"""How our steps are compiled: the options that XLA gets, and the rewrites for CPUs."""

import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxtrain.backends.cpu.rewriting import rewritten

_BUCKET_BYTES = 12 * 2**20  # of gradients. Nothing is left to hide the last bucket behind

_CPU: dict[str, Any] = {
    # Eigen's products and convolutions are faster than YNNPACK's, and its reductions slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,  # where the processor has it
    # It drops barriers before scheduling, and then rematerialisation saves nothing.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
_GPU: dict[str, Any] = {
    # cuBLASLt adds a bias as it writes a product. XLA's Triton products take a second pass for
    # it, which the autotuner does not count.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_cublaslt": True,
    # It would join the activations of products that share a weight, and cut the result up again.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
_SEVERAL_GPUS: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_reduce_combine_threshold_bytes": _BUCKET_BYTES,
    # Send each bucket once it is full. By default they queue up at the end of the backward pass.
    "xla_gpu_experimental_collective_start_as_early_as_possible": True,
    "xla_gpu_experimental_parallel_collective_overlap_limit": 32,
}
_DETERMINISTIC_GPU: dict[str, Any] = {
    "xla_gpu_deterministic_ops": True,
    # Otherwise a scatter, such as a gather's gradient, becomes a loop with a pass for each index.
    "xla_gpu_enable_scatter_determinism_expander": True,
}


def jit(
    function: Callable[..., Any],
    mesh: jax.sharding.Mesh,
    *,
    deterministic: bool,
    cpu_tuning: bool,
    **arguments: Any,
) -> Any:
    """`jax.jit(function, **arguments)`, tuned for the devices of `mesh`."""
    if mesh.devices.flat[0].platform == "cpu":
        if not cpu_tuning:
            return jax.jit(function, **arguments)
        function = rewritten(function)
    return jax.jit(
        function, compiler_options=options(mesh, deterministic=deterministic), **arguments
    )


def options(mesh: jax.sharding.Mesh, *, deterministic: bool) -> dict[str, Any]:
    """Those that this release of XLA knows, and that the user's `XLA_FLAGS` do not set."""
    device = next(d for d in mesh.devices.flat if d.process_index == jax.process_index())
    wanted = {"cpu": _CPU, "gpu": _GPU}.get(device.platform, {})
    if device.platform == "gpu":
        wanted = wanted | (_SEVERAL_GPUS if mesh.size > 1 else {})
        if (shards := mesh.shape.get("fsdp", 1)) > 1:  # this one counts the shard that is kept
            wanted["xla_gpu_reduce_scatter_combine_threshold_bytes"] = _BUCKET_BYTES // shards
        wanted = wanted | (_DETERMINISTIC_GPU if deterministic else {})
    taken = re.findall(r"--(?:no)?(xla_\w+)", os.environ.get("XLA_FLAGS", ""))
    return {k: v for k, v in wanted.items() if k not in taken and _is_known(k, v, device)}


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
