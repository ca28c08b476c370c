"""Adam, AdamW and NAdam as in PyTorch."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtrain.interop.optimizer_state import TorchGroup
from jaxtrain.optim.rule import Arrays, Rule, RuleOptions, bias_correction
from jaxtrain.schema import NonNegative


class AdamOptions(RuleOptions):
    amsgrad: bool = False
    """Whether `adam`, `adamw` and `adamw_win` use the AMSGrad variant, which keeps the running
    maximum of the second moment."""


class NAdamOptions(RuleOptions):
    momentum_decay: NonNegative = 4e-3
    """How fast the momentum of `nadam` and `nadamw` rises from half of `beta1` to `beta1`, as in
    PyTorch's NAdam."""


class AMSGradState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: Arrays
    nu: Arrays
    nu_max: Arrays


class NAdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu_product: jax.Array
    mu: Arrays
    nu: Arrays


class _Adaptive(Rule):
    def __call__(self, rate: jax.Array) -> optax.GradientTransformation:
        parts = self.direction(), self.add_decay()
        ordered = parts if self.is_decoupled else parts[::-1]
        return optax.chain(*ordered, optax.scale_by_learning_rate(rate))

    @abc.abstractmethod
    def direction(self) -> optax.GradientTransformation: ...

    @property
    def is_decoupled(self) -> bool:
        return self.settings.name not in ("adam", "nadam")

    @property
    def torch_slots(self) -> dict[str, str]:
        return {"step": "count", "exp_avg": "mu", "exp_avg_sq": "nu"}

    def _torch_options(self) -> dict[str, Any]:
        return {
            "betas": (self.settings.beta1, self.settings.beta2),
            "eps": self.settings.eps,
            "maximize": False,
            "foreach": None,
            "capturable": False,
            "differentiable": False,
            "decoupled_weight_decay": self.is_decoupled,
        }


class Adam(_Adaptive):
    """Kingma and Ba (2015), and with decoupled decay Loshchilov and Hutter (2019)."""

    settings: AdamOptions

    def direction(self) -> optax.GradientTransformation:
        b1, b2, eps = self.settings.beta1, self.settings.beta2, self.settings.eps
        return (_scale_by_amsgrad if self.settings.amsgrad else optax.scale_by_adam)(b1, b2, eps)

    @property
    def torch_slots(self) -> dict[str, str]:
        return super().torch_slots | ({"max_exp_avg_sq": "nu_max"} if self.settings.amsgrad else {})

    def torch_group(self) -> TorchGroup:
        return TorchGroup(self._torch_options() | {"amsgrad": self.settings.amsgrad, "fused": None})


class NAdam(_Adaptive):
    """Dozat (2016), with the rising momentum that `optax.nadam` leaves out."""

    settings: NAdamOptions

    def direction(self) -> optax.GradientTransformation:
        b1, b2, eps = self.settings.beta1, self.settings.beta2, self.settings.eps

        def momentum(count: jax.Array) -> jax.Array:
            return b1 * (1 - 0.5 * 0.96 ** (count * self.settings.momentum_decay))

        def init(params: Any) -> NAdamState:
            mu, nu = (optax.tree.zeros_like(params) for _ in range(2))
            return NAdamState(jnp.int32(0), jnp.float32(1), mu, nu)

        def update(grads: Any, state: Any, params: Any = None) -> tuple[Arrays, NAdamState]:
            count = state.count + 1
            now, ahead = momentum(count), momentum(count + 1)
            product = state.mu_product * now
            mu = optax.tree.update_moment(grads, state.mu, b1, 1)
            nu = optax.tree.update_moment(grads, state.nu, b2, 2)
            of_grad, of_mu = (1 - now) / (1 - product), ahead / (1 - product * ahead)
            c2 = bias_correction(b2, count)
            steps = jax.tree.map(
                lambda g, m, v: (of_grad * g + of_mu * m) / (jnp.sqrt(v / c2) + eps), grads, mu, nu
            )
            return steps, NAdamState(count, product, mu, nu)

        return optax.GradientTransformation(init, update)

    @property
    def torch_slots(self) -> dict[str, str]:
        return super().torch_slots | {"mu_product": "mu_product"}

    def torch_group(self) -> TorchGroup:
        return TorchGroup(self._torch_options() | {"momentum_decay": self.settings.momentum_decay})


def _scale_by_amsgrad(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """PyTorch takes the maximum before the bias correction, and optax after it."""

    def init(params: Any) -> AMSGradState:
        return AMSGradState(jnp.int32(0), *(optax.tree.zeros_like(params) for _ in range(3)))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Arrays, AMSGradState]:
        count = state.count + 1
        mu = optax.tree.update_moment(grads, state.mu, b1, 1)
        nu = optax.tree.update_moment(grads, state.nu, b2, 2)
        nu_max = jax.tree.map(jnp.maximum, state.nu_max, nu)
        c1, c2 = bias_correction(b1, count), bias_correction(b2, count)
        steps = jax.tree.map(lambda m, v: m / c1 / (jnp.sqrt(v / c2) + eps), mu, nu_max)
        return steps, AMSGradState(count, mu, nu, nu_max)

    return optax.GradientTransformation(init, update)
