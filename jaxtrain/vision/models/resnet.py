"""The ResNets of torchvision and timm, after He et al., arXiv:1512.03385."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import jax
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.layers.batch_norm import BatchNorm
from jaxtrain.layers.pooling import max_pool
from jaxtrain.layers.probe import NO_PROBE, Probe
from jaxtrain.layers.remat import rematerialized
from jaxtrain.layers.standard import check_images, conv, dropout, kaiming_normal, linear
from jaxtrain.schema import Count, Fraction, Options, Size

Maps = Float[Array, "batch height width channels"]

_conv = partial(conv, use_bias=False, kernel_init=kaiming_normal)


class ResNetOptions(Options):
    img_size: Size = 224
    in_chans: Size = 3
    num_classes: Count = 1000
    block: Literal["basic", "bottleneck"] = "basic"
    layers: tuple[Size, Size, Size, Size] = (2, 2, 2, 2)
    channels: tuple[Size, Size, Size, Size] = (64, 128, 256, 512)
    global_pool: Literal["avg", ""] = "avg"
    drop_rate: Fraction = 0.0
    zero_init_last: bool = True


def _shortcut(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.Sequential | None:
    if inputs == outputs and stride == 1:
        return None
    return nnx.Sequential(_conv(inputs, outputs, 1, stride=stride, rngs=rngs), BatchNorm(outputs))


class BasicBlock(nnx.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int, gain: float, rngs: nnx.Rngs) -> None:
        self.conv1 = _conv(inputs, width, 3, stride=stride, rngs=rngs)
        self.bn1 = BatchNorm(width)
        self.conv2 = _conv(width, width, 3, rngs=rngs)
        self.bn2 = BatchNorm(width, initial_weight=gain)
        self.downsample = _shortcut(inputs, width, stride, rngs)

    def __call__(self, x: Maps, *, probe: Probe) -> Maps:
        y = jax.nn.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        return jax.nn.relu(y + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(nnx.Module):
    """The stride sits in the 3 × 3 convolution, which is known as version 1.5."""

    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int, gain: float, rngs: nnx.Rngs) -> None:
        outputs = self.expansion * width
        self.conv1 = _conv(inputs, width, 1, rngs=rngs)
        self.bn1 = BatchNorm(width)
        self.conv2 = _conv(width, width, 3, stride=stride, rngs=rngs)
        self.bn2 = BatchNorm(width)
        self.conv3 = _conv(width, outputs, 1, rngs=rngs)
        self.bn3 = BatchNorm(outputs, initial_weight=gain)
        self.downsample = _shortcut(inputs, outputs, stride, rngs)

    def __call__(self, x: Maps, *, probe: Probe) -> Maps:
        y = jax.nn.relu(self.bn1(self.conv1(x)))
        y = jax.nn.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return jax.nn.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet(nnx.Module):
    """It takes images of any size. A `Probe` can ask it for the "features" of its four stages."""

    def __init__(self, options: ResNetOptions, *, rngs: nnx.Rngs) -> None:
        block = BasicBlock if options.block == "basic" else Bottleneck
        gain, inputs = 0.0 if options.zero_init_last else 1.0, 64
        self.conv1 = _conv(options.in_chans, inputs, 7, stride=2, rngs=rngs)
        self.bn1 = BatchNorm(inputs)
        stages = []
        for stage, (depth, width) in enumerate(zip(options.layers, options.channels, strict=True)):
            blocks = []
            for index in range(depth):
                blocks.append(block(inputs, width, 2 if stage and not index else 1, gain, rngs))
                inputs = block.expansion * width
            stages.append(nnx.List(blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.head_drop = dropout(options.drop_rate, rngs=rngs)
        self.fc = linear(inputs, options.num_classes, rngs=rngs) if options.num_classes else None
        self.in_chans = options.in_chans
        self.average = options.global_pool == "avg"
        self.remat = False

    def __call__(
        self, images: Maps, probe: Probe = NO_PROBE
    ) -> Float[Array, "batch *grid classes"]:
        check_images(images, self.in_chans)
        x = jax.nn.relu(self.bn1(self.conv1(images)))
        x = max_pool(x, 3, 2, 1)
        for name in ("layer1", "layer2", "layer3", "layer4"):
            for block in getattr(self, name):
                x = (partial(rematerialized, block) if self.remat else block)(x, probe=probe)
            probe.record("features", partial(rearrange, x, "b h w c -> b (h w) c"), name)
        x = self.head_drop(x.mean(axis=(1, 2)) if self.average else x)
        return x if self.fc is None else self.fc(x)


def named_models() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each name with the options that it stands for."""
    yield "resnet", {}
    yield "resnet18", {"block": "basic", "layers": (2, 2, 2, 2)}
    yield "resnet34", {"block": "basic", "layers": (3, 4, 6, 3)}
    yield "resnet50", {"block": "bottleneck", "layers": (3, 4, 6, 3)}
