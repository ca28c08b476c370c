"""Print the rank of a probe's matrix."""

import numpy as np

from jaxtrain.commands.arguments import add_run
from jaxtrain.runs.opening import open_run

add_arguments = add_run


def run(arguments):
    params, _ = open_run(arguments.workdir, arguments.step).weights()
    print(np.linalg.matrix_rank(params["fc.kernel"]))
