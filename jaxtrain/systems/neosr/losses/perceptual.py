"""The error of VGG19's features, after Johnson et al., arXiv:1603.08155."""

from functools import partial

import jax.numpy as jnp
from flax import nnx

from jaxtrain.systems.neosr.losses.criteria import Images, Scalar, mean_penalty
from jaxtrain.systems.neosr.losses.pretrained import Pretrained, check_side
from jaxtrain.systems.neosr.losses.settings import PerceptualSettings
from jaxtrain.training.task import HostArrays
from jaxtrain.vision.features import vgg


class Perceptual(nnx.Module):
    def __init__(self, settings: PerceptualSettings) -> None:
        self.settings = settings
        self.network = self._pretrained().placeholder()

    def load(self) -> HostArrays:
        return self._pretrained().load("network")

    def __call__(self, output: Images, target: Images) -> Scalar:
        check_side(output, self.network.least_side(1), "The perceptual loss")
        # neosr's normalisation, not ImageNet's.
        maps = (self.network.feature_maps((x - 0.5) / 0.25) for x in (output, target))
        terms = [
            weight * mean_penalty(self.settings.criterion, 0.1 * (a - b))
            for weight, a, b in zip(self.settings.layers.values(), *maps, strict=True)
        ]
        return jnp.stack(terms).sum()

    def _pretrained(self) -> Pretrained:
        build = partial(vgg.VGGFeatures, vgg.VGG19, tuple(self.settings.layers))
        return Pretrained(build, self.settings.pretrained, "VGG19", "the perceptual loss")
