"""RealPLKSR: neosr's variant of the partial large kernel network (Lee et al., arXiv:2404.11848)."""

from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx

from jaxtrain.layers.pixel_shuffle import PixelShuffle
from jaxtrain.layers.standard import conv, dropout, group_norm, small_normal
from jaxtrain.schema import Fraction, Probability, Size
from jaxtrain.systems.neosr.models.dysample import DySample
from jaxtrain.systems.neosr.models.network import Generator, GeneratorOptions, Maps, check_divides

_small_conv = partial(conv, kernel_init=small_normal)


class RealPLKSROptions(GeneratorOptions):
    """RealPLKSR, neosr's variant of the super-resolution generator PLKSR.

    Each block applies a large convolution kernel to a part of its channels, after Lee et al.
    (arXiv:2404.11848). The network works at any scale.
    """

    in_ch: Size = 3
    """The number of input channels. A run takes it from `data.channels`."""
    out_ch: Size = 3
    """The number of output channels, which must equal `in_ch`. A run takes it from
    `data.channels`."""
    dim: Size = 64
    """The number of channels of the hidden feature maps. It must be a multiple of `norm_groups`."""
    n_blocks: Size = 28
    """The number of blocks."""
    kernel_size: Size = 17
    """The side of the large convolution kernel in each block. It must be odd."""
    split_ratio: Probability = 0.25
    """The fraction of the channels to which the large kernel is applied."""
    use_ea: bool = True
    """Whether each block has element-wise attention, which multiplies the features by a learned
    sigmoid gate."""
    norm_groups: Size = 4
    """The number of groups in each block's group normalisation."""
    dropout: Fraction = 0.0
    """The rate at which whole channels are dropped before the last convolution during training."""
    dysample: bool = False
    """Whether the network upscales with DySample (Liu et al., arXiv:2308.15085) instead of a pixel
    shuffle."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        check_divides(self, self.norm_groups, "dim", "which is the value of norm_groups")
        if self.in_ch != self.out_ch:
            raise ValueError(
                "realplksr adds its input to its output, so their channels must match. Set out_ch "
                "to the value of in_ch."
            )
        if self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size is {self.kernel_size}. Make it odd.")
        if not self.split:
            raise ValueError(
                f"split_ratio leaves none of the {self.dim} channels for the large kernel. Raise "
                "split_ratio."
            )
        return self

    @property
    def split(self) -> int:
        """The channels that the large kernel sees."""
        return int(self.dim * self.split_ratio)


class PartialConv(nnx.Module):
    def __init__(self, channels: int, kernel: int, rngs: nnx.Rngs) -> None:
        self.conv = _small_conv(channels, channels, kernel, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        first, rest = jnp.split(x, [self.conv.in_features], axis=-1)
        return jnp.concatenate([self.conv(first), rest], axis=-1)


class ElementAttention(nnx.Module):
    def __init__(self, dim: int, rngs: nnx.Rngs) -> None:
        self.f = nnx.Sequential(_small_conv(dim, dim, 3, rngs=rngs), jax.nn.sigmoid)

    def __call__(self, x: Maps) -> Maps:
        return x * self.f(x)


class Block(nnx.Module):
    def __init__(self, options: RealPLKSROptions, rngs: nnx.Rngs) -> None:
        dim = options.dim
        self.channel_mixer = nnx.Sequential(
            conv(dim, 2 * dim, 3, rngs=rngs), jax.nn.mish, _small_conv(2 * dim, dim, 3, rngs=rngs)
        )
        self.lk = PartialConv(options.split, options.kernel_size, rngs)
        self.attn = ElementAttention(dim, rngs) if options.use_ea else None
        self.refine = _small_conv(dim, dim, 1, rngs=rngs)
        self.norm = group_norm(options.norm_groups, dim, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        y = self.lk(self.channel_mixer(x))
        return x + self.norm(self.refine(y if self.attn is None else self.attn(y)))


class RealPLKSR(Generator):
    def __init__(self, options: RealPLKSROptions, *, rngs: nnx.Rngs) -> None:
        super().__init__(options.in_ch, options.upscale)
        colours, factor = options.out_ch, options.upscale
        self.feats = nnx.List(
            [
                _small_conv(colours, options.dim, 3, rngs=rngs),
                *(Block(options, rngs) for _ in range(options.n_blocks)),
                dropout(options.dropout, shared=(1, 2), rngs=rngs),
                _small_conv(options.dim, colours * factor**2, 3, rngs=rngs),
            ]
        )
        groups, outputs = colours if factor % 2 else 4, colours if factor > 1 else None
        self.to_img = (
            DySample(colours * factor**2, outputs, factor, groups, rngs=rngs)
            if options.dysample
            else PixelShuffle(factor)
        )

    def forward(self, x: Maps) -> Maps:
        skip = jnp.repeat(x, self.upscale**2, axis=-1)
        return self.run(self.to_img, self.chain(self.feats, x) + skip)
