"""Stochastic gradient descent as in PyTorch."""

from typing import Self

import jax
import optax
import pydantic

from jaxtrain.interop.optimizer_state import TorchGroup
from jaxtrain.optim.rule import Rule, RuleOptions


class SGDOptions(RuleOptions):
    nesterov: bool = False
    """Whether `sgd` uses Nesterov momentum. It requires a `momentum` above 0."""

    @pydantic.model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and not (self.name == "sgd" and self.momentum):
            raise ValueError(
                f"'{self.group}.nesterov' works only for SGD with momentum. Set "
                f"'{self.group}.name' to sgd and '{self.group}.momentum' above 0, or turn "
                f"'{self.group}.nesterov' off."
            )
        return self


class SGD(Rule):
    """Weight decay joins the gradient, and so the momentum. The rate applies last."""

    settings: SGDOptions

    def __call__(self, rate: jax.Array) -> optax.GradientTransformation:
        step = optax.sgd(rate, self.settings.momentum or None, self.settings.nesterov)
        return optax.chain(self.add_decay(), step)

    @property
    def torch_slots(self) -> dict[str, str]:
        return {"momentum_buffer": "trace"} if self.settings.momentum else {}

    def torch_group(self) -> TorchGroup:
        options = {"momentum": self.settings.momentum, "nesterov": self.settings.nesterov}
        # A scheduler needs `initial_lr` to resume.
        return TorchGroup({"initial_lr": self.settings.lr, "dampening": 0} | options)
