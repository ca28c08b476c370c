"""ResNets for small images: a 3 × 3 stem without pooling, and leaky ReLUs throughout."""

from functools import partial
from typing import Literal

import jax
import pydantic
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UsageError
from jaxtrain.layers.batch_norm import BatchNorm
from jaxtrain.layers.probe import NO_PROBE, Probe
from jaxtrain.layers.remat import rematerialized
from jaxtrain.layers.standard import check_images, conv, linear
from jaxtrain.schema import Options, Size

Maps = Float[Array, "batch height width channels"]

_conv = partial(conv, use_bias=False)
# The sides whose last map holds exactly one window of the head's 4 × 4 pool.
_SMALLEST, _LARGEST = 25, 56


class LeakyResNetOptions(Options):
    img_size: int = pydantic.Field(40, ge=_SMALLEST, le=_LARGEST)
    in_chans: Size = 3
    num_classes: Size = 25
    block: Literal["basic", "bottleneck"] = "basic"
    layers: tuple[Size, Size, Size, Size] = (2, 2, 2, 2)
    channels: tuple[Size, Size, Size, Size] = (64, 128, 256, 512)


def _shortcut(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.Sequential | None:
    if inputs == outputs and stride == 1:
        return None
    return nnx.Sequential(_conv(inputs, outputs, 1, stride=stride, rngs=rngs), BatchNorm(outputs))


class BasicBlock(nnx.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = _conv(inputs, width, 3, stride=stride, rngs=rngs), BatchNorm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, rngs=rngs), BatchNorm(width)
        self.shortcut = _shortcut(inputs, width, stride, rngs)

    def __call__(self, x: Maps, *, probe: Probe) -> Maps:
        y = self.bn2(self.conv2(jax.nn.leaky_relu(self.bn1(self.conv1(x)))))
        return jax.nn.leaky_relu(y + (x if self.shortcut is None else self.shortcut(x)))


class Bottleneck(nnx.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int, rngs: nnx.Rngs) -> None:
        outputs = self.expansion * width
        self.conv1, self.bn1 = _conv(inputs, width, 1, rngs=rngs), BatchNorm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride=stride, rngs=rngs), BatchNorm(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1, rngs=rngs), BatchNorm(outputs)
        self.shortcut = _shortcut(inputs, outputs, stride, rngs)

    def __call__(self, x: Maps, *, probe: Probe) -> Maps:
        y = jax.nn.leaky_relu(self.bn1(self.conv1(x)))
        y = self.bn3(self.conv3(jax.nn.leaky_relu(self.bn2(self.conv2(y)))))
        return jax.nn.leaky_relu(y + (x if self.shortcut is None else self.shortcut(x)))


class LeakyResNet(nnx.Module):
    """A `Probe` can ask it for the "features" of its four stages."""

    def __init__(self, options: LeakyResNetOptions, *, rngs: nnx.Rngs) -> None:
        block = BasicBlock if options.block == "basic" else Bottleneck
        inputs = options.channels[0]
        self.conv1, self.bn1 = _conv(options.in_chans, inputs, 3, rngs=rngs), BatchNorm(inputs)
        stages = []
        for stage, (depth, width) in enumerate(zip(options.layers, options.channels, strict=True)):
            blocks = []
            for index in range(depth):
                blocks.append(block(inputs, width, 2 if stage and not index else 1, rngs))
                inputs = block.expansion * width
            stages.append(nnx.List(blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.linear = linear(inputs, options.num_classes, rngs=rngs)
        self.in_chans = options.in_chans
        self.remat = False

    def __call__(self, images: Maps, probe: Probe = NO_PROBE) -> Float[Array, "batch outputs"]:
        check_images(images, self.in_chans, least=_SMALLEST)
        if max(images.shape[1:3]) > _LARGEST:
            raise UsageError(
                f"The images have shape {images.shape}, but sides may be {_LARGEST} at most."
            )
        x = jax.nn.leaky_relu(self.bn1(self.conv1(images)))
        for name in ("layer1", "layer2", "layer3", "layer4"):
            for block in getattr(self, name):
                x = (partial(rematerialized, block) if self.remat else block)(x, probe=probe)
            probe.record("features", partial(rearrange, x, "b h w c -> b (h w) c"), name)
        # No global pool: above 32 pixels the original drops the map's last rows and columns.
        return self.linear(x[:, :4, :4].mean(axis=(1, 2)))
