"""Schedule-free learning (Defazio et al., 2024), in neosr's two forms.

A base sequence z takes the steps, and x is its weighted average. The parameters hold
y = (1 - beta1) z + beta1 x, where gradients are taken. x is what to evaluate.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
import pydantic

from jaxtrain.interop.optimizer_state import TorchGroup
from jaxtrain.optim.adan import Adan, AdanMomentOptions, AdanState
from jaxtrain.optim.rule import Arrays, Rule, RuleOptions, bias_correction, copy
from jaxtrain.schema import Count, NonNegative


class ScheduleFreeOptions(RuleOptions):
    sf_warmup_steps: Count = 0
    """The length, in updates, of the linear warm-up that is built into the schedule-free
    optimizers. It applies on top of the schedule's warm-up. In `adan_sf` it changes only the
    weighting of the schedule-free average, and not the step size."""
    sf_step_power: NonNegative = 0.0
    """The schedule-free average weights each update by its step number raised to this power. neosr
    calls this option `r`."""
    sf_lr_power: NonNegative = 2.0
    """The schedule-free average weights each update by the highest learning rate so far, raised to
    this power. `soap_sf` uses the update's own learning rate instead. neosr calls this option
    `weight_lr_power`."""

    @pydantic.model_validator(mode="after")
    def _check_beta1(self) -> Self:
        if self.name in ("adan_sf", "adamw_sf", "soap_sf") and not self.beta1:
            raise ValueError(f"{self.name} divides by '{self.group}.beta1'. Set it above 0.")
        return self


class ScheduleFreeAdanOptions(ScheduleFreeOptions, AdanMomentOptions):
    schedule_free: bool = True
    """Whether `adan_sf` keeps a schedule-free average. If false, it updates the weights as `adan`
    does, but its saved state keeps the format of `adan_sf`."""


class AverageState(NamedTuple):
    lr_max: jax.Array
    weight_sum: jax.Array
    z: Arrays


class RMSState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    nu: Arrays


class ScheduleFree(Rule):
    """The state is a pair: the base rule's, and an `AverageState`."""

    settings: ScheduleFreeOptions

    def evaluation_params(self, state: tuple[Any, AverageState], params: Arrays) -> Arrays:
        return average_of(params, state[1].z, self.settings.beta1)

    def _weigh(
        self, state: AverageState, rate: jax.Array, count: jax.Array, beta: float
    ) -> tuple[jax.Array, jax.Array, AverageState]:
        """The ramped, bias-corrected rate, this update's share of the average, and the new sums."""
        ramp = jnp.minimum(1, count / max(self.settings.sf_warmup_steps, 1))
        rate = rate * ramp * jnp.sqrt(bias_correction(beta, count))
        lr_max = jnp.maximum(state.lr_max, rate)
        weight = count**self.settings.sf_step_power * lr_max**self.settings.sf_lr_power
        total = state.weight_sum + weight
        return rate, jnp.where(total > 0, weight / total, 0), AverageState(lr_max, total, state.z)

    def _torch_group(self, count: str, options: dict[str, Any], **extras: Any) -> TorchGroup:
        options = options | {
            "eps": self.settings.eps,
            "r": self.settings.sf_step_power,
            "warmup_steps": self.settings.sf_warmup_steps,
            "weight_lr_power": self.settings.sf_lr_power,
            "train_mode": True,
        }
        return TorchGroup(
            options,
            extras=extras | {count: 0, "lr_max": -1.0, "weight_sum": 0.0},
            state={count: "count", "lr_max": "lr_max", "weight_sum": "weight_sum"},
        )


class ScheduleFreeAdamW(ScheduleFree):
    """The bias correction is part of the rate, so it also scales the decay, unlike optax's."""

    def __call__(self, rate: jax.Array) -> optax.GradientTransformation:
        b1, b2, eps = self.settings.beta1, self.settings.beta2, self.settings.eps

        def init(params: Any) -> tuple[RMSState, AverageState]:
            rms = RMSState(jnp.int32(0), optax.tree.zeros_like(params))
            return rms, _start_average(params)

        def update(grads: Any, state: Any, params: Any = None) -> tuple[Arrays, Any]:
            rms, average = state
            rms = RMSState(rms.count + 1, optax.tree.update_moment(grads, rms.nu, b2, 2))
            ramped, share, average = self._weigh(average, rate, rms.count, b2)
            changes, z = {}, {}
            for path, y in params.items():
                step = grads[path] / (jnp.sqrt(rms.nu[path]) + eps) + self.decay(path) * y
                pull = share * (average.z[path] - y)
                changes[path] = pull + ramped * (b1 * (1 - share) - 1) * step
                z[path] = average.z[path] - ramped * step
            return changes, (rms, average._replace(z=z))

        return optax.GradientTransformation(init, update)

    @property
    def torch_slots(self) -> dict[str, str]:
        return {"step": "count", "z": "z", "exp_avg_sq": "nu"}

    def torch_group(self) -> TorchGroup:
        betas = self.settings.beta1, self.settings.beta2
        return self._torch_group("k", {"betas": betas}, foreach=True)


class ScheduleFreeAdan(ScheduleFree, Adan):
    """It departs from both papers in three ways, for which neosr's learning rates are tuned.

    The first moment is multiplied by its bias correction, z follows the raw gradient, and the
    ramp weights the average without scaling the step.
    """

    settings: ScheduleFreeAdanOptions  # type: ignore[assignment]  # it takes no proximal step

    def __call__(self, rate: jax.Array) -> optax.GradientTransformation:
        def init(params: Any) -> tuple[AdanState, AverageState]:
            return self.start(params), _start_average(params)

        def update(grads: Any, state: Any, params: Any = None) -> tuple[Arrays, Any]:
            grads = self.settings.clip(grads)
            adan = self.observe(grads, state[0])
            _, share, average = self._weigh(state[1], rate, adan.count, self.settings.beta3)
            steps = self.direction(adan, bias_correction(self.settings.beta1, adan.count))
            changes = {
                path: share * (average.z[path] - y)
                - rate * (1 - share) * (steps[path] + self.decay(path) * y)
                for path, y in params.items()
            }
            z = optax.tree.add_scale(average.z, -rate, grads)
            return changes, (adan, average._replace(z=z))

        return optax.GradientTransformation(init, update)

    @property
    def torch_slots(self) -> dict[str, str]:
        return super().torch_slots | {"z": "z"}

    def torch_group(self) -> TorchGroup:
        options = {
            "betas": (self.settings.beta1, self.settings.beta2, self.settings.beta3),
            "max_grad_norm": self.settings.max_grad_norm,
            "schedule_free": self.settings.schedule_free,
        }
        return self._torch_group("step", options)


class AdanWithIdleAverage(Adan):
    """`adan_sf` with `schedule_free` off. The original still stores z, and never moves it."""

    def __call__(self, rate: jax.Array) -> optax.GradientTransformation:
        idle = optax.GradientTransformation(_start_average, optax.identity().update)
        return optax.chain(super().__call__(rate), idle)

    @property
    def torch_slots(self) -> dict[str, str]:
        return ScheduleFreeAdan(self.settings, self.decayed).torch_slots

    def torch_group(self) -> TorchGroup:
        return ScheduleFreeAdan(self.settings, self.decayed).torch_group()


def _start_average(params: Any) -> AverageState:
    return AverageState(jnp.float32(-1), jnp.float32(0), copy(params))


@jax.jit
def average_of(y: Arrays, z: Arrays, beta1: float) -> Arrays:
    """x, from the point that is trained and the base sequence."""
    return jax.tree.map(lambda y, z: y + (1 - beta1) / beta1 * (y - z), y, z)
