"""Settings of glibc's allocator, from which each step takes one large buffer."""

import ctypes
import importlib.util
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GROWTH_BYTES, _WATCH_SECONDS = 64 * 2**20, 0.05


def release_freed_memory() -> None:
    """After compiling, whose scattered leftovers the step's buffer cannot reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc gives a step's buffers back to the kernel, which then clears them for the next step.

    It is for a process that does nothing but train. Enter it before JAX starts its threads, since
    one that has an arena of its own keeps it.
    """
    has_plugins = importlib.util.find_spec("jax_plugins") is not None
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_plugins
    if not (on_cpu and platform.libc_ver()[0] == "glibc"):
        yield
        return
    mallopt, done = ctypes.CDLL(None).mallopt, threading.Event()
    for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        mallopt(option, value)
    # Queued steps would each hold a buffer, and gain nothing: Python needs the same cores.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    threading.Thread(target=_release_on_growth, args=[_resident_bytes(), done], daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _release_on_growth(known: int, done: threading.Event) -> None:
    """A few bytes taken beside the freed buffer leave its place too small for the next one.

    That one then goes elsewhere, and the old place must be released while the new one fills.
    The caller measures `known`, since this thread may first run after the growth.
    """
    while not done.wait(_WATCH_SECONDS):
        if _resident_bytes() > known + _GROWTH_BYTES:
            release_freed_memory()
            known = _resident_bytes()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
