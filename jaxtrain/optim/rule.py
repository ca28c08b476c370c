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
    """The optimizer. `adamw`, `adam`, `nadam` and `sgd` are PyTorch's, `nadamw` is NAdam with
    decoupled weight decay, `adan` is Adan, and `adamw_win` is AdamW with Win acceleration.
    `adamw_sf`, `adan_sf` and `soap_sf` are schedule-free AdamW, Adan and SOAP. You can also name a
    function that returns an optax optimizer, as `module:attribute`."""
    lr: NonNegative = 6e-4
    """The peak learning rate. It is not scaled with the batch size."""


class RuleOptions(GroupOptions):
    """Those that any rule accepts, so that a recipe still runs when its rule is changed."""

    beta1: Fraction = 0.9
    """The decay rate of the gradient's first moment. In a schedule-free optimizer, it also sets the
    point at which gradients are taken, and must be above 0. The default does not change with the
    optimizer."""
    beta2: Fraction = 0.95
    """The decay rate of the gradient's second moment. In `adan` and `adan_sf`, it is instead the
    decay rate of the moving average of gradient differences. `sgd` and `soap_sf` do not use it."""
    eps: Positive = 1e-8
    """A small constant that keeps an adaptive optimizer from dividing by zero when it divides by
    the square root of the second moment."""
    momentum: Fraction = 0.9
    """The momentum of `sgd`. Other optimizers do not use it."""
    weight_decay: NonNegative = 0.05
    """The strength of weight decay. `sgd`, `adam` and `nadam` add it to the gradient as an L2
    penalty, and the other built-in optimizers decouple it from the gradient, as AdamW does.
    `soap_sf` decays only the tensors that it does not precondition."""
    no_decay: Several[str] = ("*.bias", "*embed", "*token", "*router.weight")
    """The parameters that are exempt from weight decay, as shell-style patterns that are matched
    against their PyTorch names."""
    decay_vectors: bool = False
    """Whether weight decay also applies to parameters with fewer than two axes, such as the weights
    of normalisation layers. Parameters that match `no_decay` stay exempt."""
    clip_grad: NonNegative | None = 1.0
    """The global norm to which the gradient is clipped, as in PyTorch's `clip_grad_norm_`. None or
    0 turns clipping off."""


class ClippingOptions(RuleOptions):
    max_grad_norm: NonNegative = 0.0
    """The global norm to which `adan`, `adan_sf` and `adamw_win` clip the gradient inside the
    optimizer, after `clip_grad` has been applied. 0 turns this second clipping off."""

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
