"""The baseline: MobileNetV1 (Howard et al., arXiv:1704.04861) with strides for 32-pixel images."""

import math
from functools import partial

import jax
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.layers.probe import NO_PROBE, Probe
from jaxtrain.layers.remat import rematerialized
from jaxtrain.layers.standard import check_images, conv, linear
from jaxtrain.systems.dnw.models.cost import Adjacencies, Cost, total
from jaxtrain.systems.dnw.models.nodes import Filters, Maps, batch_norm
from jaxtrain.systems.dnw.models.options import MobileNetOptions

# The width and depth of each stage. All but the first start with a stride of 2.
_STAGES = ((64, 1), (128, 2), (256, 2), (512, 6), (1024, 2))


class SeparableBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv1 = Filters(inputs, stride, rngs=rngs)
        self.bn1 = batch_norm(inputs, rngs=rngs)
        self.conv2 = conv(inputs, outputs, 1, use_bias=False, rngs=rngs)
        self.bn2 = batch_norm(outputs, rngs=rngs)

    def __call__(self, x: Maps, *, probe: Probe) -> Maps:
        x = jax.nn.relu(self.bn1(self.conv1(x)))
        return jax.nn.relu(self.bn2(self.conv2(x)))


class MobileNetV1CIFAR(nnx.Module):
    def __init__(self, options: MobileNetOptions, *, rngs: nnx.Rngs) -> None:
        inputs, blocks = int(32 * options.width_mult), []
        self.conv1 = conv(options.in_chans, inputs, 3, use_bias=False, rngs=rngs)
        self.bn1 = batch_norm(inputs, rngs=rngs)
        for stage, (width, depth) in enumerate(_STAGES):
            for index in range(depth):
                outputs, stride = int(width * options.width_mult), 2 if stage and not index else 1
                blocks.append(SeparableBlock(inputs, outputs, stride, rngs))
                inputs = outputs
        self.layers = nnx.List(blocks)
        self.linear = linear(inputs, options.num_classes, rngs=rngs)
        self.options = options
        self.remat = False

    def __call__(self, images: Maps, probe: Probe = NO_PROBE) -> Float[Array, "batch classes"]:
        check_images(images, self.options.in_chans)
        x = jax.nn.relu(self.bn1(self.conv1(images)))
        for block in self.layers:
            x = (partial(rematerialized, block) if self.remat else block)(x, probe=probe)
        probe.record("features", lambda: rearrange(x, "b h w c -> b (h w) c"), "layers")
        return self.linear(x.mean(axis=(1, 2)))

    def live_cost(self, adjacencies: Adjacencies) -> Cost:
        side = self.options.img_size
        layers = [(math.prod(self.conv1.kernel.shape), side**2)]
        for block in self.layers:
            side = math.ceil(side / block.conv1.stride)
            layers += [(math.prod(c.kernel.shape), side**2) for c in (block.conv1, block.conv2)]
        return total(*layers, (math.prod(self.linear.kernel.shape), 1))
