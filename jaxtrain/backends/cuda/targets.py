"""GPUs that XLA can compile for although this machine does not have them."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jaxtrain.backends.cuda import driver
from jaxtrain.errors import UsageError, suggest

GPUS_PER_HOST = 8
_MOST_GPUS = 4096


class Gpu(NamedTuple):
    """From NVIDIA's data sheets, for the SXM boards."""

    kind: str
    capability: int
    memory: int
    bandwidth: float
    multiprocessors: int
    cores_each: int
    gigahertz: float
    l2_mib: int
    shared_kib: int


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8, 79 * 2**30, 2.039e12, 108, 64, 1.41, 40, 164),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 79 * 2**30, 3.352e12, 132, 128, 1.98, 50, 228),
    "h200": Gpu("NVIDIA H200", 9, 139 * 2**30, 4.8e12, 132, 128, 1.98, 50, 228),
}


@dataclass(frozen=True)
class Target:
    gpu: Gpu
    count: int

    @classmethod
    def parse(cls, text: str) -> "Target":
        """From `h100` or `h100:16`."""
        name, colon, number = text.strip().lower().partition(":")
        if name not in GPUS:
            raise UsageError(f"--target names no known GPU: '{text}'. {suggest(name, GPUS)}")
        count = int(number) if number.isdecimal() and len(number) < 9 else 0 if colon else 1
        if not 0 < count <= _MOST_GPUS:
            raise UsageError(
                f"--target is '{text}'. After the colon, give a number of GPUs from 1 to "
                f"{_MOST_GPUS:,}, as in {name}:8."
            )
        if count > GPUS_PER_HOST and count % GPUS_PER_HOST:
            raise UsageError(
                f"--target is '{text}', but a host has {GPUS_PER_HOST} GPUs. For more than one "
                f"host, give a multiple of {GPUS_PER_HOST}."
            )
        return cls(GPUS[name], count)

    def hosts(self) -> list[list[jax.Device]]:
        """Each host's devices. Programs compile for them, and cannot run."""
        each = min(self.count, GPUS_PER_HOST)
        devices = _describe(self.gpu, f"{self.count // each}x1x{each}")
        return [devices[first : first + each] for first in range(0, self.count, each)]


@cache
def _describe(gpu: Gpu, shape: str) -> list[jax.Device]:
    jax.devices()  # which loads the plugins
    try:
        return topologies.get_topology_desc(
            gpu.kind, "cuda", target_config=_as_proto(gpu), topology=shape
        ).devices
    except (RuntimeError, NotImplementedError) as error:
        if driver.plugin_release():
            raise UsageError(
                f"JAX's CUDA plugin cannot describe the {gpu.kind} ({error}). Set "
                "JAX_PLATFORMS=cpu before JAX starts, so that the plugin loads without a GPU."
            ) from None
        raise UsageError(
            "--target needs JAX's CUDA plugin, although it does not need a GPU. On Linux, install "
            "jaxtrain's cuda13 extra: pip install '.[cuda13]' in the checkout."
        ) from None


def _as_proto(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    extension = "feature_extension: ACCELERATED_FEATURES" if gpu.capability >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.kind}"
        runtime_version {{ major: {driver.plugin_release() or 13} }}
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {gpu.capability} {extension} }}
          core_count: {gpu.multiprocessors}
          fpus_per_core: {gpu.cores_each}
          clock_rate_ghz: {gpu.gigahertz}
          device_memory_size: {gpu.memory}
          memory_bandwidth: {int(gpu.bandwidth)}
          l2_cache_size: {gpu.l2_mib * 2**20}
          shared_memory_per_core: {gpu.shared_kib * 1024}
          shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
          shared_memory_per_block: 49152
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: 2048
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}"""
