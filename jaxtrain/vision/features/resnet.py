"""A bottleneck ResNet's first stages under torchvision's names: He et al., arXiv:1512.03385."""

from collections.abc import Sequence
from functools import partial

from flax import nnx
from jax.nn import relu
from jaxtyping import Array, Float

from jaxtrain.layers.pooling import max_pool
from jaxtrain.layers.standard import conv
from jaxtrain.vision.features.frozen import FrozenNorm

RESNET101 = (3, 4, 23)
"""The blocks of the first three stages."""

Maps = Float[Array, "batch _height _width _channels"]

_conv = partial(conv, use_bias=False)


class Bottleneck(nnx.Module):
    def __init__(self, inputs: int, width: int, stride: int, *, rngs: nnx.Rngs) -> None:
        outputs = 4 * width
        self.conv1, self.bn1 = _conv(inputs, width, 1, rngs=rngs), FrozenNorm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride=stride, rngs=rngs), FrozenNorm(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1, rngs=rngs), FrozenNorm(outputs)
        self.downsample = (
            nnx.Sequential(_conv(inputs, outputs, 1, stride=stride, rngs=rngs), FrozenNorm(outputs))
            if inputs != outputs
            else None
        )

    def __call__(self, x: Maps) -> Maps:
        y = relu(self.bn1(self.conv1(x)))
        y = relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNetFeatures(nnx.Module):
    """Its maps are the stem's, before the pooling, and each stage's."""

    def __init__(self, depths: Sequence[int], *, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = _conv(3, 64, 7, stride=2, rngs=rngs), FrozenNorm(64)
        channels = [64]
        for stage, depth in enumerate(depths):
            width = 64 * 2**stage
            first = Bottleneck(channels[-1], width, 2 if stage else 1, rngs=rngs)
            rest = (Bottleneck(4 * width, width, 1, rngs=rngs) for _ in range(depth - 1))
            setattr(self, f"layer{stage + 1}", nnx.Sequential(first, *rest))
            channels.append(4 * width)
        self.channels = tuple(channels)

    def least_side(self, cells: int) -> int:
        """The pixels that give every map this many cells a side."""
        return (cells - 1) * 2 ** len(self.channels) + 1

    def feature_maps(self, images: Maps) -> list[Maps]:
        maps = [relu(self.bn1(self.conv1(images)))]
        x = max_pool(maps[0], 3, 2, 1)
        for stage in range(1, len(self.channels)):
            maps.append(x := getattr(self, f"layer{stage}")(x))
        return [x.astype(images.dtype) for x in maps]
