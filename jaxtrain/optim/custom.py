"""Users' own optimizers and schedules, named as `module:attribute`."""

import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import pydantic

from jaxtrain.errors import UsageError
from jaxtrain.optim.rule import GroupOptions
from jaxtrain.plugins import import_plugin


class CustomOptions(GroupOptions):
    options: dict[str, Any] = pydantic.Field(default={})
    """The keyword arguments of an optimizer that is named as `module:attribute`. The function is
    called with the learning rate and these arguments, so `beta1`, `weight_decay` and the other
    settings of the built-in optimizers do not reach it."""
    schedule_options: dict[str, Any] = pydantic.Field(default={})
    """The keyword arguments of a schedule that is named as `module:attribute`. The function is
    called with `lr` and these arguments."""

    @pydantic.field_validator("options", "schedule_options")
    @classmethod
    def _as_stored(cls, value: dict[str, Any], info: pydantic.ValidationInfo) -> Any:
        """As JSON gives them back, so that a resumed run passes the same arguments."""
        if not _is_plain(value):
            raise ValueError(
                f"'{cls.group}.{info.field_name}' is stored with the run as JSON, so it can hold "
                "only numbers, strings, lists and dicts with string keys. To pass anything else, "
                "wrap the call in a function of your own."
            )
        return json.loads(json.dumps(value))


def custom_optimizer(
    settings: CustomOptions,
) -> Callable[[jax.Array], optax.GradientTransformation]:
    function = import_plugin(settings.name)
    trial = _try(function, settings.name, settings, "options")
    if not (hasattr(trial, "init") and hasattr(trial, "update")):
        raise UsageError(
            f"'{settings.name}' gave a {type(trial).__name__}. The function in "
            f"'{settings.group}.name' must take the learning rate and return an "
            "optax.GradientTransformation."
        )
    return lambda rate: function(rate, **settings.options)


def custom_schedule(name: str, settings: CustomOptions) -> optax.Schedule:
    schedule = _try(import_plugin(name), name, settings, "schedule_options")
    try:
        shape = jax.eval_shape(lambda step: jnp.float32(schedule(step)), jnp.int32(0)).shape
        cause = f"gives learning rates of shape {shape}" if shape else ""
    except TypeError as error:  # JAX's errors about tracers are of this type too
        cause = f"fails on a traced step ({str(error).splitlines()[0]})"
    if cause:
        raise UsageError(
            f"What '{name}' returns {cause}. The function in '{settings.group}.schedule' must "
            "return a function from the number of updates to one learning rate, written with "
            "jax.numpy."
        )
    return schedule


def _try(function: Any, name: str, settings: CustomOptions, key: str) -> Any:
    options = getattr(settings, key)
    try:
        return function(settings.lr, **options)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot call '{name}' with the learning rate and {dict(options)}: {error}. Give its "
            f"other arguments in '{settings.group}.{key}'."
        ) from error


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)
