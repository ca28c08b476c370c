"""Layer-wise rate decay (Clark et al., 2020; Bao et al., 2022), in timm's parameter groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import jax
import optax
import pydantic

from jaxtrain.errors import UsageError, abridge
from jaxtrain.interop.mapping import Tensor
from jaxtrain.interop.optimizer_state import TorchGroup
from jaxtrain.optim.depths import UnplacedError, layer_numbers
from jaxtrain.optim.rule import GroupOptions, Rule
from jaxtrain.schema import Probability

# Their updates are proportional to the rate, and their state is free of it.
_PROPORTIONAL = "adamw", "adam", "nadam", "nadamw", "sgd"


class LayerDecayOptions(GroupOptions):
    layer_decay: Annotated[float, pydantic.Field(gt=0, le=1)] | None = None
    """The factor of layer-wise learning rate decay, as in timm. The head trains at `lr`, and each
    earlier layer trains at this factor times the learning rate of the next layer. It works with
    `adamw`, `adam`, `nadam`, `nadamw` and `sgd`. None turns it off."""
    layer_decay_min_scale: Probability = 0.0
    """The lowest learning rate that `layer_decay` gives any layer, as a fraction of the head's
    learning rate."""

    @pydantic.model_validator(mode="after")
    def _check_layer_decay(self) -> Self:
        if self.layer_decay and self.name not in _PROPORTIONAL:
            raise ValueError(
                f"'{self.group}.layer_decay' does not work with {self.name}. Set "
                f"'{self.group}.name' to one of {', '.join(_PROPORTIONAL)}, or leave it out."
            )
        return self


@dataclass(frozen=True)
class LayerDecay:
    """`rule`, with the rate of each parameter scaled for its layer."""

    rule: Rule
    layers: Mapping[str, int]
    """By path."""
    scales: Sequence[float]
    """By layer."""

    @classmethod
    def create(
        cls, rule: Rule, settings: LayerDecayOptions, tensors: Sequence[Tensor], prefix: str = ""
    ) -> Self:
        """For the parameters among `tensors` whose paths start with `prefix`."""
        paths = {
            t.name.removeprefix(prefix): t.path
            for t in tensors
            if t.is_parameter and t.alias_of is None and t.path.startswith(prefix)
        }
        try:
            layers = {paths[name]: number for name, number in layer_numbers(paths).items()}
        except UnplacedError as error:
            raise UsageError(
                f"'{settings.group}.layer_decay' cannot tell the layers of this model from the "
                f"names {abridge(error.args[0], 3)}. It needs a stem, numbered blocks and a head "
                "that are named as in timm's ViT, ResNet, ConvNeXt, Swin or EfficientNet. Leave it "
                "out, or freeze the first layers with 'finetune.freeze' instead."
            ) from None
        decay, least = settings.layer_decay or 1.0, settings.layer_decay_min_scale
        distances = range(max(layers.values()), -1, -1)
        return cls(rule, layers, [max(decay**distance, least) for distance in distances])

    def __call__(self, rate: jax.Array) -> optax.GradientTransformation:
        def scale(changes: optax.Updates, _: optax.Params | None) -> optax.Updates:
            assert isinstance(changes, dict)
            return {path: self.scales[self.layers[path]] * a for path, a in changes.items()}

        return optax.chain(self.rule(rate), optax.stateless(scale))

    @property
    def torch_slots(self) -> Mapping[str, str]:
        return self.rule.torch_slots

    def torch_groups(self, tensors: Sequence[Tensor]) -> list[TorchGroup]:
        """Each layer's share of the rule's groups, in the order of their first parameters."""
        members: dict[tuple[int, bool], list[Tensor]] = {}
        for t in tensors:
            members.setdefault((self.layers[t.path], t.path in self.rule.decayed), []).append(t)
        return [
            replace(group, options=group.options | {"lr_scale": self.scales[layer]})
            for (layer, _), alike in members.items()
            for group in self.rule.torch_groups(alike)
        ]
