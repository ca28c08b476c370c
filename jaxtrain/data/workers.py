"""The life and death of the processes that load data."""

import multiprocessing
import os
import signal
import threading
from contextvars import ContextVar

from jaxtrain.backends.cuda.driver import keep_to_cpu

may_start_workers = ContextVar("may_start_workers", default=False)
"""Set by our own commands. A worker runs the main script again, which a user's may not expect."""


def follow_parent(index: int, count: int) -> None:
    """Leave signals to the trainer, which needs its workers until it has saved, and die with it."""
    # Terminals and launchers signal whole process groups.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    # A source that computes with JAX would otherwise reserve most of each GPU's memory.
    keep_to_cpu()

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
