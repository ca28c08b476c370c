"""The ResNets of torchvision and timm, after He et al., arXiv:1512.03385."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.layers.batch_norm import BatchNorm
from jaxtrain.layers.pooling import max_pool
from jaxtrain.layers.probe import NO_PROBE, Probe
from jaxtrain.layers.standard import check_images, conv, dropout, kaiming_normal, linear
from jaxtrain.schema import Count, Fraction, Options, Size
from jaxtrain.vision.models.residual import BlockStyle, Maps, Stages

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
    drop_path_rate: Fraction = 0.0
    zero_init_last: bool = True


class ResNet(Stages):
    """It takes images of any size. A `Probe` can ask it for the "features" of its four stages."""

    def __init__(self, options: ResNetOptions, *, rngs: nnx.Rngs) -> None:
        gain = 0.0 if options.zero_init_last else 1.0
        style = BlockStyle(options.block == "bottleneck", _conv, jax.nn.relu, "downsample", gain)
        self.conv1 = _conv(options.in_chans, 64, 7, stride=2, rngs=rngs)
        self.bn1 = BatchNorm(64)
        inputs = self.add_stages(
            style, 64, options.layers, options.channels, rngs, options.drop_path_rate
        )
        self.head_drop = dropout(options.drop_rate, rngs=rngs)
        self.fc = linear(inputs, options.num_classes, rngs=rngs) if options.num_classes else None
        self.in_chans = options.in_chans
        self.average = options.global_pool == "avg"

    def __call__(
        self, images: Maps, probe: Probe = NO_PROBE
    ) -> Float[Array, "batch *grid classes"]:
        check_images(images, self.in_chans)
        x = jax.nn.relu(self.bn1(self.conv1(images)))
        x = max_pool(x, 3, 2, 1)
        x = self.run_stages(x, probe)
        x = self.head_drop(x.mean(axis=(1, 2)) if self.average else x)
        return x if self.fc is None else self.fc(x)


def named_models() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each name with the options that it stands for."""
    yield "resnet", {}
    yield "resnet18", {"block": "basic", "layers": (2, 2, 2, 2)}
    yield "resnet34", {"block": "basic", "layers": (3, 4, 6, 3)}
    yield "resnet50", {"block": "bottleneck", "layers": (3, 4, 6, 3)}
