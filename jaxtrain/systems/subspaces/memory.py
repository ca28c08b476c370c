"""What a run keeps beside its encoder: the last epoch's embeddings, and the fitted minterms."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxtrain.layers.variables import Internal
from jaxtrain.systems.subspaces.minterms import Minterms

EMPTY = -1
"""The step of a row that holds nothing."""


class Memory(nnx.Module):
    """Each batch takes the place of the one from an epoch before.

    So a fit sees one epoch whenever it is made, and the shapes never change.
    """

    def __init__(self, capacity: int, labels: int, dim: int) -> None:
        self.steps = Internal(jnp.full(capacity, EMPTY, jnp.int32))
        self.labels = Internal(jnp.zeros((capacity, labels), bool))
        self.embeddings = Internal(jnp.zeros((capacity, dim), jnp.float32))
        # The same rows in evaluation mode, at the steps that the training metrics score.
        self.evaluated = Internal(jnp.zeros((capacity, dim), jnp.float32))

    def store(
        self,
        step: Int[Array, ""] | int,
        steps_per_epoch: int,
        labels: Bool[Array, "batch labels"],
        embeddings: Float[Array, "batch dim"],
        evaluated: Float[Array, "batch dim"],
    ) -> None:
        capacity = self.steps.shape[0]
        size = min(len(labels), capacity)
        slots = min(steps_per_epoch, capacity // size)
        for variable, rows in (
            (self.steps, jnp.full(size, step)),
            (self.labels, labels),
            (self.embeddings, embeddings),
            (self.evaluated, evaluated),
        ):
            new = jax.lax.stop_gradient(rows[:size]).astype(variable.dtype)
            start = step % slots * size
            variable[...] = jax.lax.dynamic_update_slice_in_dim(variable[...], new, start, axis=0)
        # A run that resumes with another batch size may leave rows that nothing replaces.
        self.steps[...] = jnp.where(self.steps[...] > step - slots, self.steps[...], EMPTY)

    def sample(self, count: int) -> dict[str, Array]:
        """Random rows. Empty ones come only when the others are too few."""
        is_filled = self.steps[...] != EMPTY
        lots = jax.random.uniform(jax.random.key(0), is_filled.shape) + is_filled
        _, rows = jax.lax.top_k(lots, min(count, len(lots)))
        return {
            "is_filled": is_filled[rows],
            "labels": self.labels[...][rows],
            "embeddings": self.embeddings[...][rows],
        }


class Fitted(nnx.Module):
    """The result of the last fit to the memory."""

    def __init__(self, minterms: Minterms) -> None:
        self.labels, self.is_fitted, self.support, self.weights = (
            Internal(jnp.zeros(array.shape, array.dtype)) for array in minterms
        )
        # The number of training rows that were scored, their accuracy and their AUPRC.
        self.training_scores = Internal(jnp.zeros(3, jnp.float32))

    @property
    def minterms(self) -> Minterms:
        return Minterms(*(getattr(self, name)[...] for name in Minterms._fields))
