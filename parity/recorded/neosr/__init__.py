"""The cases that neosr recorded."""

import importlib

from parity.recorded.case import Case
from parity.report import Check

# By how the name of what was recorded starts. All else is a loss, or a network.
_MODULES = {
    "training": ("image",),
    "optimizers": ("ada", "soap"),
    "degradations": ("blur kernels", "DiffJPEG"),
    "losses": ("calculate_", "wavelet_"),
}


def run(case: Case) -> list[Check]:
    model = case.meta["model"]
    other = "losses" if model.lower().endswith("loss") else "networks"
    module = next((name for name, starts in _MODULES.items() if model.startswith(starts)), other)
    return importlib.import_module(f"{__name__}.{module}").run(case)
