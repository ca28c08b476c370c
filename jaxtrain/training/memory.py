"""Memory that runs out, and what to change then."""

import math
import os
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxtrain.cluster import job
from jaxtrain.errors import UsageError, headline, is_out_of_memory
from jaxtrain.settings import Settings

_SHARED = Path("/dev/shm")
_BATCHES_A_WORKER = 4  # in the making, and in the queues on both sides


def usable_share() -> float:
    """The part of a GPU's memory that JAX takes for itself."""
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return float(next(filter(None, map(os.environ.get, names)), 0.75))


def remedies(settings: Settings, devices: int) -> str:
    """Sentences on what these settings could still do to need less."""
    changes = ["raise 'accum_steps'"]
    changes += [] if settings.remat else ["set 'remat'"]
    changes += ["set 'precision' to bfloat16"] if settings.precision == "float32" else []
    changes += ["set 'sharding' to fsdp"] if devices > 1 and settings.sharding == "data" else []
    return f"To need less, {', '.join(changes)}, or lower 'batch_size'."


@contextmanager
def explained(settings: Settings, devices: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise UsageError(
                f"The run is out of memory ({headline(error)}). {remedies(settings, devices)} If "
                "validation ran out, lower 'eval_batch_size'. On a GPU, check that no other "
                f"program uses it; JAX takes {usable_share():.0%} of it, and "
                "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 gives it more."
            ) from error
        if "NCCL" in str(error) and not isinstance(error, UsageError) and _free_shared() < 2**28:
            raise UsageError(
                f"The GPUs cannot communicate ({headline(error)}), probably because {_SHARED} has "
                f"only {_free_shared() / 2**20:,.0f} MiB free. {_enlarge(2**30)}."
            ) from error
        raise


def check_shared(batch: Mapping[str, Any], settings: Settings) -> None:
    """Workers hand their batches over in /dev/shm. One that finds it full dies of SIGBUS."""
    data, hosts = settings.data, job.hostnames()
    share = hosts.count(socket.gethostname()) / len(hosts)
    size = share * sum(math.prod(a.shape) * a.dtype.itemsize for a in batch.values())
    needed = size * (_BATCHES_A_WORKER * data.workers + data.prefetch + 3)
    if data.workers and needed > _free_shared():
        raise UsageError(
            f"The data workers need {needed / 2**20:,.0f} MiB in {_SHARED}, which has "
            f"{_free_shared() / 2**20:,.0f} MiB free. {_enlarge(needed)}, or load in threads: set "
            "'data.workers' to 0 and raise 'data.threads'."
        )


def _enlarge(needed: float) -> str:
    return f"Enlarge it, in Docker with --shm-size={math.ceil(needed / 2**30) + 1}g or --ipc=host"


def _free_shared() -> float:
    return shutil.disk_usage(_SHARED).free if _SHARED.exists() else math.inf
