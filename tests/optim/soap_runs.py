"""What the tests of SOAP share."""

import numpy as np
import scipy.linalg  # noqa: F401  JAX decomposes with its LAPACK, which must be loaded to be limited
import threadpoolctl
import torch


def one_lapack_thread():
    """Its threads spin while they wait. On a busy machine one decomposition then takes seconds."""
    return threadpoolctl.threadpool_limits(1, "blas")


def as_neosr_saves(saved, weights):
    """With each parameter in its key, and the empty entries that its evaluation switch leaves."""
    live = [torch.nn.Parameter(torch.tensor(np.asarray(array))) for array in weights]
    state = {(live[position], piece): entry for (position, piece), entry in saved["state"].items()}
    return saved | {"state": state | {position: {} for position in range(len(live))}}
