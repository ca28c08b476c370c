"""AdamW with weight-decay-integrated Nesterov acceleration (Zhou, Xie and Yan, 2023)."""

from typing import Any, Literal, NamedTuple

import jax
import optax

from jaxtrain.interop.optimizer_state import TorchGroup
from jaxtrain.optim.adam import Adam, AdamOptions
from jaxtrain.optim.rule import Arrays, ClippingOptions, copy
from jaxtrain.schema import Positive


class WinOptions(AdamOptions, ClippingOptions):
    acceleration: Literal["win2", "win", "none"] = "win2"
    """The kind of acceleration in `adamw_win`. Beside the ordinary AdamW step, `win` takes one
    larger ("reckless") step and `win2` takes two. `none` gives plain AdamW."""
    reckless_steps: tuple[Positive, Positive] = (2.0, 8.0)
    """The learning rates of the two reckless steps of `adamw_win`, as multiples of the scheduled
    learning rate. With `acceleration=win`, only the first value is used."""


class WinState(NamedTuple):
    x: Arrays
    """The cautious sequence."""
    y: Arrays
    """The first reckless one, under `win2`. The parameters are the last."""


class AdamWWin(Adam):
    """Several sequences follow Adam's direction, each drawn to those with smaller steps."""

    settings: WinOptions

    def __call__(self, rate: jax.Array) -> optax.GradientTransformation:
        clip = optax.stateless(lambda grads, _: self.settings.clip(grads))
        if self.settings.acceleration == "none":
            return optax.chain(clip, super().__call__(rate))
        return optax.chain(clip, self.direction(), self._accelerate(rate))

    def _accelerate(self, rate: jax.Array) -> optax.GradientTransformation:
        r1, r2 = self.settings.reckless_steps
        is_double = self.settings.acceleration == "win2"

        def init(params: Any) -> WinState:
            return WinState(copy(params), copy(params) if is_double else {})

        def update(steps: Any, state: Any, params: Any = None) -> tuple[Arrays, WinState]:
            changes, xs, ys = {}, {}, {}
            for path, w in params.items():
                step, decay = rate * steps[path], rate * self.decay(path)
                # Each is a proximal step, written as a change so that small ones survive rounding.
                x = state.x[path]
                xs[path] = x = x - (step + decay * x) / (1 + decay)
                y = state.y[path] if is_double else w
                change = r1 * (x - y - step - decay * y) / (1 + r1 + r1 * decay)
                if is_double:
                    ys[path] = y = y + change
                    pull = x - w + (y - w) / r1
                    change = r2 * (pull - step - decay * w) / (1 + r2 + r2 / r1 + r2 * decay)
                changes[path] = change
            return changes, WinState(xs, ys)

        return optax.GradientTransformation(init, update)

    @property
    def torch_slots(self) -> dict[str, str]:
        sequences = {"win2": ("x", "y"), "win": ("x",), "none": ()}[self.settings.acceleration]
        return super().torch_slots | {name: name for name in sequences}

    def torch_group(self) -> TorchGroup:
        options = {
            "betas": (self.settings.beta1, self.settings.beta2),
            "reckless_steps": self.settings.reckless_steps,
            "eps": self.settings.eps,
            "amsgrad": self.settings.amsgrad,
            "max_grad_norm": self.settings.max_grad_norm,
            "acceleration_mode": self.settings.acceleration,
        }
        return TorchGroup(options, integer_step=True)
