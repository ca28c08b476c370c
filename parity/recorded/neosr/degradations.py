"""The blur kernels, their filter, and the simulated JPEG."""

import jax
import numpy as np

from jaxtrain.systems.neosr.data.degradations import KernelKind
from jaxtrain.systems.neosr.data.kernels import bell_kernel, sinc_kernel
from jaxtrain.systems.neosr.degradations.canvas import Canvas, blur
from jaxtrain.systems.neosr.degradations.jpeg import compress
from parity.recorded.case import Case
from parity.report import Check

_KINDS: tuple[KernelKind, ...] = ("iso", "aniso", "generalized_aniso", "plateau_aniso")


def run(case: Case) -> list[Check]:
    inputs, options = case.tensors("inputs"), case.meta["options"]
    canvas = Canvas.of(jax.numpy.asarray(inputs["image"]))
    if case.meta["model"] == "DiffJPEG":
        return case.check_outputs({"output": jax.jit(compress)(canvas, inputs["quality"]).planes})

    side, sigmas = options["kernel_size"], (options["sig_x"], options["sig_y"])
    ours: dict[str, np.ndarray] = {
        kind: bell_kernel(kind, side, sigmas, options["theta"], options["beta"]) for kind in _KINDS
    }
    ours["sinc"] = sinc_kernel(side, options["cutoff"])
    ours["filtered"] = jax.jit(blur)(canvas, np.stack([ours["aniso"], ours["sinc"]])).planes
    return case.check_outputs(ours)
