"""The losses of super-resolution, as neosr defines them. Images are NHWC, from 0 to 1."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.systems.neosr.losses.colour import as_rgb
from jaxtrain.systems.neosr.losses.criteria import Images, Scalar
from jaxtrain.systems.neosr.losses.dists import Dists
from jaxtrain.systems.neosr.losses.frequency import FrequencyDistribution, ff_loss
from jaxtrain.systems.neosr.losses.perceptual import Perceptual
from jaxtrain.systems.neosr.losses.pointwise import consistency_loss, gan_loss, kl_loss, pixel_loss
from jaxtrain.systems.neosr.losses.settings import LossSettings
from jaxtrain.systems.neosr.losses.sliced import msswd_loss
from jaxtrain.systems.neosr.losses.structure import ldl_loss, mssim_loss, ncc_loss
from jaxtrain.training.task import HostArrays

__all__ = ["ContentLosses", "LossSettings", "gan_loss", "load_constants", "whole_batch"]


class ContentLosses(nnx.Module):
    """Every loss that is on and needs no discriminator.

    Its only variables are constants, whose values come from `load_constants`.
    """

    def __init__(self, settings: LossSettings) -> None:
        self.settings = settings
        if settings.fdl.weight:
            self.fdl = FrequencyDistribution(settings.fdl)
        if settings.perceptual.weight:
            self.perceptual = Perceptual(settings.perceptual)
        if settings.dists.weight:
            self.dists = Dists(settings.dists.pretrained, settings.dists.alpha_beta)

    def __call__(
        self, output: Images, target: Images, *, colour_target: Images, key: Array
    ) -> dict[str, Scalar]:
        """The weighted loss of each slot. `consistency` and `msswd` aim at `colour_target`."""
        settings, dtype = self.settings, jnp.promote_types(output.dtype, jnp.float32)
        output = output.astype(dtype)
        target, colours = (jax.lax.stop_gradient(x.astype(dtype)) for x in (target, colour_target))
        rgb, rgb_target, colours = map(as_rgb, (output, target, colours))
        losses = {
            "pixel": lambda: pixel_loss(output, target, settings.pixel),
            "mssim": lambda: mssim_loss(output, target, settings.mssim),
            "ncc": lambda: ncc_loss(output, target),
            "kl": lambda: kl_loss(output, target),
            "fdl": lambda: self.fdl(rgb, rgb_target),
            "consistency": lambda: consistency_loss(rgb, colours, settings.consistency),
            "msswd": lambda: msswd_loss(rgb, colours, key, settings.msswd),
            "perceptual": lambda: self.perceptual(rgb, rgb_target),
            "dists": lambda: self.dists(rgb, rgb_target),
            "ldl": lambda: ldl_loss(output, target, settings.ldl),
            "ff": lambda: ff_loss(output, target, settings.ff),
        }
        return {slot: term.weight * losses[slot]() for slot, term in settings.content.items()}


def load_constants(settings: LossSettings) -> HostArrays:
    """The value of each constant of `ContentLosses`, by its dotted path."""
    losses = nnx.eval_shape(lambda: ContentLosses(settings))
    return {
        f"{slot}.{path}": array
        for slot in settings.content
        if hasattr(losses, slot)
        for path, array in getattr(losses, slot).load().items()
    }


def whole_batch(settings: LossSettings) -> list[str]:
    """The slots that are on and are no mean over examples, so that accumulation changes them."""
    couples = {
        "pixel": settings.pixel.type == "chc" and settings.pixel.loss_lambda > 0,
        "mssim": True,
        "ncc": True,
        "consistency": settings.consistency.cosim,
        "ff": settings.ff.ave_spectrum or settings.ff.batch_matrix,
    }
    return [slot for slot in settings.content if couples.get(slot)]
