"""LeNet-5 (LeCun, Bottou, Bengio and Haffner, 1998), with ReLUs and max pooling."""

from functools import partial

import jax
import pydantic
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UsageError
from jaxtrain.layers.pooling import max_pool
from jaxtrain.layers.probe import NO_PROBE, Probe
from jaxtrain.layers.standard import conv, linear
from jaxtrain.schema import Options, Size


class LeNetOptions(Options):
    """LeNet-5 (LeCun, Bottou, Bengio and Haffner, 1998) with ReLUs and max pooling, as in Lmy0217's
    [PyTorch-Project-Framework](https://github.com/Lmy0217/PyTorch-Project-Framework)."""

    img_size: int = pydantic.Field(default=28, ge=12)
    """The height and width of the input images, in pixels. It must be at least 12, and the model
    accepts no other size."""
    in_chans: Size = 1
    """The number of input channels."""
    num_classes: Size = 10
    """The number of outputs. A training run takes the number from its data unless you set it."""


class LeNet(nnx.Module):
    def __init__(self, options: LeNetOptions, *, rngs: nnx.Rngs) -> None:
        self.input_shape = options.img_size, options.img_size, options.in_chans
        side = (options.img_size // 2 - 4) // 2
        self.conv1 = conv(options.in_chans, 6, 5, rngs=rngs)
        self.conv2 = conv(6, 16, 5, padding=0, rngs=rngs)
        self.fc1 = linear(16 * side**2, 120, rngs=rngs)
        self.fc2 = linear(120, 84, rngs=rngs)
        self.fc3 = linear(84, options.num_classes, rngs=rngs)

    def __call__(
        self, images: Float[Array, "batch h w c"], probe: Probe = NO_PROBE
    ) -> Float[Array, "batch classes"]:
        if images.shape[1:] != self.input_shape:
            raise UsageError(
                f"The images have shape {images.shape}, but this LeNet takes a batch of "
                f"{self.input_shape}. Set its 'img_size' and 'in_chans'."
            )
        x = images
        for name in ("conv1", "conv2"):
            x = max_pool(jax.nn.relu(getattr(self, name)(x)), 2, 2)
            probe.record("features", partial(rearrange, x, "b h w c -> b (h w) c"), name)
        x = rearrange(x, "b h w c -> b (c h w)")  # PyTorch's order, which fc1's columns follow
        return self.fc3(jax.nn.relu(self.fc2(jax.nn.relu(self.fc1(x)))))
