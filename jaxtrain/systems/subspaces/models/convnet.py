"""Two convolutions and two linear layers, for small images."""

import jax
import pydantic
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UsageError
from jaxtrain.layers.pooling import max_pool
from jaxtrain.layers.probe import NO_PROBE, Probe
from jaxtrain.layers.standard import check_images, conv, dropout, linear
from jaxtrain.schema import Options, Size


class ConvNetOptions(Options):
    """The small encoder that
    [visualsemantic-subspaces](https://github.com/sipg-isr/visualsemantic-subspaces) (AISTATS 2025)
    calls `convnet`. It has two convolutions and two linear layers."""

    img_size: int = pydantic.Field(28, ge=6)
    """The height and width of the input images, in pixels. It must be at least 6, and it sets the
    size of the first linear layer."""
    in_chans: Size = 3
    """The number of input channels. You can also give it as `dim_in`."""
    num_classes: Size = 25
    """The number of outputs, which you can also give as `dim_out`. In a subspaces run, it follows
    from the task's `dim_out` and `kernel`."""


class ConvNet(nnx.Module):
    def __init__(self, options: ConvNetOptions, *, rngs: nnx.Rngs) -> None:
        self.in_chans, self.img_size = options.in_chans, options.img_size
        self.conv1 = conv(options.in_chans, 32, 3, padding=0, rngs=rngs)
        self.conv2 = conv(32, 64, 3, padding=0, rngs=rngs)
        self.dropout1, self.dropout2 = dropout(0.25, rngs=rngs), dropout(0.1, rngs=rngs)
        self.fc1 = linear(64 * ((options.img_size - 4) // 2) ** 2, 128, rngs=rngs)
        self.fc2 = linear(128, options.num_classes, rngs=rngs)

    def __call__(
        self, images: Float[Array, "batch height width channels"], probe: Probe = NO_PROBE
    ) -> Float[Array, "batch outputs"]:
        check_images(images, self.in_chans)
        if any(side // 2 != self.img_size // 2 for side in images.shape[1:3]):
            raise UsageError(
                f"The images have shape {images.shape}, but 'img_size' is {self.img_size}. Resize "
                "them, or change 'img_size'."
            )
        x = jax.nn.leaky_relu(self.conv2(jax.nn.leaky_relu(self.conv1(images))))
        maps = max_pool(x, 2, 2)
        probe.record("features", lambda: rearrange(maps, "b h w c -> b (h w) c"), "conv2")
        x = rearrange(self.dropout1(maps), "b h w c -> b (c h w)")  # PyTorch's order
        return self.fc2(self.dropout2(jax.nn.leaky_relu(self.fc1(x))))
