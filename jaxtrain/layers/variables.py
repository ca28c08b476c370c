"""State that a task adds to its root module, and that PyTorch's state dict does not have."""

from flax import nnx


class Internal(nnx.Variable):
    """An `nnx.Variable` for state that a task keeps but that is not a weight of the model.

    Use it for a pool of past examples, for instance. It is saved in checkpoints, so a resumed run
    continues with it. It is not part of the PyTorch state dict, so it is not imported, and it is
    exported only if `Task.exported_internals` names it.
    """


class Constant(nnx.Variable):
    """An `nnx.Variable` for fixed values that checkpoints do not need to store.

    Use it for the weights of a pretrained loss network, for instance. `Task.constants` supplies its
    value each time a run starts or resumes, and it is never written to a checkpoint. The value is
    available only in training, so `Task.evaluate` cannot use it.
    """
