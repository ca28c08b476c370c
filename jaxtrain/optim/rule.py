"""What the built-in update rules share."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxtrain.interop.mapping import Tensor
from jaxtrain.interop.optimizer_state import TorchGroup
from jaxtrain.schema import Fraction, NonNegative, Options, Positive, Several

Arrays = dict[str, jax.Array]


class GroupOptions(Options):
    """What the rule and the schedule share."""

    group: ClassVar[str] = "optimizer"
    """The key of these settings, for messages."""

    name: str = "adamw"
    """adamw, adam, nadam, nadamw, sgd, adan, adan_sf, adamw_sf, adamw_win, soap_sf or
    `module:attribute`."""
    lr: NonNegative = 6e-4
    """The peak learning rate. It is not scaled with the batch size."""


class RuleOptions(GroupOptions):
    """Those that any rule accepts, so that a recipe still runs when its rule is changed."""

    beta1: Fraction = 0.9
    """The decay of the first moment."""
    beta2: Fraction = 0.95
    """The decay of the second moment. In Adan, that of the gradient's change."""
    eps: Positive = 1e-8
    """Added to the root of the second moment."""
    momentum: Fraction = 0.9
    """SGD's decay of the sum of past gradients."""
    weight_decay: NonNegative = 0.05
    """AdamW shrinks a weight by the rate times this. SGD, Adam and NAdam take it as L2."""
    no_decay: Several[str] = ("*.bias", "*embed", "*token", "*router.weight")
    """Patterns for the PyTorch names of parameters that do not decay."""
    decay_vectors: bool = False
    """Whether scalars and vectors decay."""
    clip_grad: NonNegative | None = 1.0
    """The largest global norm of the gradient. None or 0 turns clipping off."""


class ClippingOptions(RuleOptions):
    max_grad_norm: NonNegative = 0.0
    """A second such limit, which Adan and `adamw_win` apply themselves. 0 turns it off."""

    def clip(self, grads: Arrays) -> Arrays:
        if not self.max_grad_norm:
            return grads
        factor = self.max_grad_norm / (optax.tree.norm(grads) + self.eps)
        return optax.tree.scale(jnp.minimum(1, factor), grads)


@dataclass(frozen=True)
class Rule(abc.ABC):
    """From a learning rate to a transformation of parameters keyed by their paths."""

    settings: RuleOptions
    """A rule narrows this type to the options that it owns. Any other is refused beside it."""
    decayed: frozenset[str]

    @abc.abstractmethod
    def __call__(self, rate: jax.Array) -> optax.GradientTransformation: ...

    @property
    @abc.abstractmethod
    def torch_slots(self) -> dict[str, str]: ...

    @abc.abstractmethod
    def torch_group(self) -> TorchGroup:
        """What PyTorch's groups have in common."""

    def torch_groups(self, tensors: Sequence[Tensor]) -> list[TorchGroup]:
        """The parameters that decay, then the rest. A group without members is left out."""
        common = self.torch_group()
        options = {"lr": self.settings.lr} | common.options
        return [
            replace(common, options={"weight_decay": decay} | options, tensors=members)
            for decayed, decay in ((True, self.settings.weight_decay), (False, 0.0))
            if (members := [t for t in tensors if (t.path in self.decayed) == decayed])
        ]

    def decay(self, path: str) -> float:
        return self.settings.weight_decay if path in self.decayed else 0.0

    def add_decay(self) -> optax.GradientTransformation:
        return optax.add_decayed_weights(
            self.settings.weight_decay,
            mask=lambda params: {path: path in self.decayed for path in params},
        )


def bias_correction(beta: float, count: jax.Array) -> jax.Array:
    """1 - beta ** count. Written that way, float32 would lose three digits at beta = 0.999."""
    return -jnp.expm1(count * math.log(beta)) if beta else jnp.ones(())


def copy(params: Arrays) -> Arrays:
    """A state that shared a buffer with the parameters could not be donated."""
    return jax.tree.map(jnp.copy, params)
