"""What the name of a model stands for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx

from jaxtrain.interop.layout import CheckpointLayout
from jaxtrain.schema import Options
from jaxtrain.settings import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Diagnostics:
    """What a family of classifiers reports about its own weights. By default, nothing."""

    figure = ""
    """The name in the setting `figures` that asks for `draw`."""

    def remember(self, model: nnx.Module) -> dict[str, jax.Array]:
        """As `Task.remember`."""
        return {}

    def survey(self, model: nnx.Module, now: Any, before: Any) -> dict[str, float]:
        """As `Task.survey`."""
        return {}

    def draw(self, now: Any) -> dict[str, "Figure"]:
        """Figures by name, from the result of `remember`."""
        return {}


@dataclass(frozen=True)
class Architecture:
    """`build(options, rngs=...)`, and the options that the name implies."""

    build: Callable[..., nnx.Module]
    options: type[Options]
    preset: Mapping[str, Any] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """Our name for each option that the original calls otherwise."""
    checkpoint_layout: Callable[[Settings], CheckpointLayout] | None = None
    """How its original saves it as a classifier, if that is not the usual way."""
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    usual_size: int | None = None
    """The side of the images on which it usually trains, if it takes any size."""
    pretrained: str | None = None
    """Its usual weights, as `hf://OWNER/NAME`."""

    def rename(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options under our names. A synonym wins, since a recipe would use ours."""
        in_order = sorted(options, key=lambda key: key in self.synonyms)
        return {self.synonyms.get(key, key): options[key] for key in in_order}

    def parse(self, overrides: Mapping[str, Any], prefix: str = "") -> Options:
        return self.options.parse({**self.preset, **self.rename(overrides)}, prefix)
