"""What this machine has of NVIDIA's GPUs, found out before JAX takes any of them."""

import ctypes
import importlib.metadata
import os
import sys
import uuid
from pathlib import Path

from jaxtrain.console import log
from jaxtrain.errors import UsageError

_NVIDIA, _DISPLAY = "0x10de", "0x03"  # a PCI vendor, and a class of devices


def usable_gpus() -> list[str]:
    """The UUIDs of the GPUs that CUDA gives this process, in its order.

    Their numbers would not do: under Slurm each task may know another GPU as number 0.
    """
    if _asked_for_cpu():
        return []
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, found = ctypes.c_int(), []
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(16)
        if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid_v2(name, device):
            raise UsageError(f"NVIDIA's driver cannot identify GPU {index}. Check nvidia-smi.")
        found.append(f"GPU-{uuid.UUID(bytes=name.raw)}")
    return found


def has_gpu() -> bool:
    """Whether one is installed, even without a driver or beyond a container's reach."""
    return (
        any(Path("/dev").glob("nvidia[0-9]*"))
        or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()
        or any(
            vendor.read_text().strip() == _NVIDIA
            and vendor.with_name("class").read_text().startswith(_DISPLAY)
            for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
        )
    )


def plugin_release() -> int | None:
    """The CUDA release of JAX's plugin, if one is installed."""
    return next((number for number in (13, 12) if f"xla_cuda{number}" in _plugins()), None)


def skip_idle_plugin() -> None:
    """Without a GPU, JAX's CUDA plugin prints a traceback, and then cannot compile for one."""
    only_cuda = plugin_release() and all(name.startswith("xla_cuda") for name in _plugins())
    if only_cuda and not _platforms() and (_asked_for_cpu() or not has_gpu()):
        keep_to_cpu()


def keep_to_cpu() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", "cpu")


def check_cpu_is_meant() -> None:
    """Before a run on the CPU. With the plugin installed, the user has asked for the GPU."""
    if _asked_for_cpu() or not has_gpu():
        return
    finding = "This machine has an NVIDIA GPU, but JAX"
    if release := plugin_release():
        raise UsageError(
            f"{finding} cannot use it. Check that nvidia-smi lists it, that the driver supports "
            f"CUDA {release}, and that the job or container was given a GPU (--gpus). To train on "
            "the CPU, set JAX_PLATFORMS=cpu."
        )
    log.warning(
        f"{finding} lacks its CUDA plugin, so this run trains on the CPU. Install jaxtrain's "
        "cuda13 extra to use the GPU, or set JAX_PLATFORMS=cpu to choose the CPU."
    )


def _asked_for_cpu() -> bool:
    return _platforms().startswith("cpu") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _platforms() -> str:
    jax = sys.modules.get("jax")
    return (jax and jax.config.jax_platforms) or os.environ.get("JAX_PLATFORMS", "")


def _plugins() -> set[str]:
    return {point.name for point in importlib.metadata.entry_points(group="jax_plugins")}
