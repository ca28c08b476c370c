"""Models that PyTorch builds: `timm/NAME`, or a `torch.nn.Module` named as `module:attribute`."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx

from jaxtrain.errors import UsageError, headline, suggest
from jaxtrain.interop.graphs.module import TorchModule
from jaxtrain.models.architecture import Architecture
from jaxtrain.schema import Count, Options, Size

TIMM = "timm/"
# A stored run may name any options, and these would read files or reach the network.
_NOT_FOR_TIMM = ("pretrained", "checkpoint_path", "cache_dir")

_conversions: dict[tuple[str, str], Any] = {}  # a run builds its model several times


class _TimmOptions(Options):
    model_config = pydantic.ConfigDict(extra="allow")

    img_size: Size = 224
    in_chans: Size = 3
    num_classes: Count = 1000

    @pydantic.model_validator(mode="after")
    def _check(self) -> "_TimmOptions":
        if taken := [key for key in self.model_extra or () if key.startswith(_NOT_FOR_TIMM)]:
            raise ValueError(f"'{taken[0]}' is no option here. Name the weights in 'init_from'.")
        return self


def from_timm(name: str) -> Architecture:
    try:
        timm = importlib.import_module("timm")
    except ImportError:
        raise UsageError(f"'{name}' needs timm. Install jaxtrain's `torch` extra.") from None
    own = name.removeprefix(TIMM)
    if own not in (known := timm.list_models()):
        hint = f"For its weights, set 'init_from' to hf://{name}." if "." in own else ""
        close = suggest(own, known)
        raise UsageError(
            f"timm has no model '{own}'. "
            + (hint or (close if close.startswith("Did") else "See timm.list_models()."))
        )

    def create(img_size: int, **options: Any) -> Any:
        try:
            return timm.create_model(own, img_size=img_size, **options)
        except TypeError as error:
            if "img_size" not in str(error):
                raise
            return timm.create_model(own, **options)  # it takes any size

    published = timm.models.get_pretrained_cfg(own)
    preset = {"img_size": published.input_size[-1]} if published else {}
    return Architecture(partial(build, name, create), _TimmOptions, preset)


def may_give_torch(factory: Any) -> bool:
    """A module's class, or any function of a program that has imported torch."""
    torch = sys.modules.get("torch")
    if not (torch and callable(factory)):
        return False
    return not isinstance(factory, type) or issubclass(factory, torch.nn.Module)


def build(name: str, factory: Callable[..., Any], options: Options, rngs: nnx.Rngs) -> nnx.Module:
    from jaxtrain.interop.graphs.conversion import Conversion, TorchModel, seeded, state_of

    def create(seed: int) -> TorchModel:
        try:
            with seeded(seed):
                module = factory(**dict(options))
        except (TypeError, ValueError, AssertionError, KeyError) as error:
            raise UsageError(
                f"Cannot build '{name}' with the options {dict(options)} ({headline(error)})."
            ) from error
        if not isinstance(module, TorchModel):
            raise UsageError(
                f"The model '{name}' gave a {type(module).__name__}. It must give a "
                "torch.nn.Module, or take `rngs` and give an nnx.Module."
            )
        return module

    if (key := (name, repr(options))) not in _conversions:
        _conversions[key] = Conversion(create(0)), lambda seed: state_of(create(seed))
    conversion, fresh = _conversions[key]
    seed = jax.random.bits(rngs.params())
    if isinstance(seed, jax.core.Tracer):  # the trainer calls `fresh` itself, outside its trace
        tensors = {name: jnp.zeros_like(array) for name, array in conversion.state_dict().items()}
    else:
        tensors = fresh(int(seed))
    return TorchModule(conversion, tensors, rngs, fresh)
