"""SwinIR (Liang et al., arXiv:2108.10257), whose trunk HAT shares."""

from collections.abc import Callable, Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax.typing import DTypeLike

from jaxtrain.layers.attention import attend, split_heads
from jaxtrain.layers.norm import LayerNorm
from jaxtrain.layers.pixel_shuffle import PixelShuffle, repeat_pixels
from jaxtrain.layers.standard import ACTIVATIONS, conv, dense, dropout, small_normal
from jaxtrain.schema import Fraction, Positive, Several, Size
from jaxtrain.systems.neosr.models import windows
from jaxtrain.systems.neosr.models.network import (
    Buffer,
    Generator,
    GeneratorOptions,
    Maps,
    Network,
    check_divides,
    drop_path_rates,
    leaky_relu,
)

_HEAD_WIDTH = 64


class TrunkOptions(GeneratorOptions):
    in_chans: Size = 3
    embed_dim: Size = 180
    depths: Several[Size] = pydantic.Field((6,) * 6, min_length=1)
    num_heads: Several[Size] = (6,)
    """One value for each group, or one for all."""
    window_size: Size = 8
    mlp_ratio: Positive = 2.0
    qkv_bias: bool = True
    qk_scale: Positive | None = None
    drop_rate: Fraction = 0.0
    attn_drop_rate: Fraction = 0.0
    drop_path_rate: Fraction = 0.1
    img_range: Positive = 1.0
    rgb_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    upsampler: Literal["pixelshuffle", "pixelshuffledirect", "nearest+conv"] = "pixelshuffle"
    resi_connection: Literal["1conv", "3conv"] = "1conv"
    """What closes a group, and the trunk: one convolution, or three of a quarter the width."""

    @pydantic.model_validator(mode="after")
    def _check_trunk(self) -> Self:
        if len(self.num_heads) not in (1, len(self.depths)):
            raise ValueError(f"Give num_heads one value, or {len(self.depths)}, as depths has.")
        for heads in self.num_heads:
            check_divides(self, heads, "embed_dim", "which is in num_heads")
        if self.upsampler == "pixelshuffle" and self.upscale != 3 and self.upscale.bit_count() > 1:
            raise ValueError(
                f"The upsampler 'pixelshuffle' cannot enlarge by {self.upscale}. Use a scale of 3 "
                "or a power of two, or swinir_small, which takes any."
            )
        if self.upsampler == "nearest+conv" and self.upscale not in (2, 4):
            raise ValueError(
                f"The upsampler 'nearest+conv' cannot enlarge by {self.upscale}. Use a scale of 2 "
                "or 4, or the upsampler 'pixelshuffledirect'."
            )
        if self.resi_connection == "3conv" and self.embed_dim < 4:
            raise ValueError(f"'3conv' leaves none of the {self.embed_dim} channels. Use '1conv'.")
        return self

    @property
    def heads(self) -> tuple[int, ...]:
        return self.num_heads * (len(self.depths) // len(self.num_heads))


class SwinIROptions(TrunkOptions):
    img_size: Size = 48
    """It only sets the size of the masks in PyTorch's state dict."""
    flash_attn: bool = False

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.flash_attn:
            raise ValueError(
                "flash_attn is not supported: in neosr it drops the position bias and the mask, "
                "and leaves the attention's weights untrained. Set it to false."
            )
        if self.img_size % self.window_size or self.img_size == self.window_size:
            raise ValueError(
                f"img_size is {self.img_size}. Make it two or more whole windows of "
                f"{self.window_size}, such as {4 * self.window_size}. Any input still works."
            )
        return self


class Attention(nnx.Module):
    """Within windows, which may be shifted by half their side."""

    relative_position_index: Buffer

    def __init__(self, options: TrunkOptions, heads: int, shifted: bool, rngs: nnx.Rngs) -> None:
        dim, window = options.embed_dim, options.window_size
        table = small_normal(rngs.params(), ((2 * window - 1) ** 2, heads))
        self.relative_position_bias_table = nnx.Param(table)
        self.qkv = dense(dim, 3 * dim, use_bias=options.qkv_bias, rngs=rngs)
        self.attn_drop = dropout(options.attn_drop_rate, rngs=rngs)
        self.proj = dense(dim, dim, rngs=rngs)
        self.drop = dropout(options.drop_rate, rngs=rngs)
        self.window, self.shift, self.scale = window, shifted * (window // 2), options.qk_scale

    def __call__(self, x: Maps) -> Maps:
        _, height, width, _ = x.shape
        index = windows.window_index(self.window)
        bias = windows.position_bias(self.relative_position_bias_table[...], index)
        mask = windows.shift_mask(height, width, self.window) if self.shift else None
        tiles = windows.split_windows(jnp.roll(x, -self.shift, axis=(1, 2)), self.window)
        qkv = split_heads(self.qkv(tiles), 3, len(bias))
        found = attend([qkv], scale=self.scale, bias=bias, mask=mask, drop=self.attn_drop)
        tiles = self.drop(self.proj(found.output))
        return jnp.roll(windows.join_windows(tiles, self.window, height), self.shift, axis=(1, 2))


class Mlp(nnx.Module):
    def __init__(self, options: TrunkOptions, drop_rate: float, rngs: nnx.Rngs) -> None:
        hidden = int(options.embed_dim * options.mlp_ratio)
        self.fc1 = dense(options.embed_dim, hidden, rngs=rngs)
        self.fc2 = dense(hidden, options.embed_dim, rngs=rngs)
        self.drop = dropout(drop_rate, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        return self.drop(self.fc2(self.drop(ACTIVATIONS["gelu"](self.fc1(x)))))


class Block(nnx.Module):
    """HAT adds a `conv_block` beside the attention."""

    attn_mask: Buffer

    def __init__(
        self,
        options: TrunkOptions,
        heads: int,
        shifted: bool,
        drop_path: float,
        conv_block: Callable[[Maps], Maps] | None = None,
        conv_scale: float = 0.0,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.norm1 = LayerNorm(options.embed_dim, rngs=rngs)
        self.attn = Attention(options, heads, shifted, rngs)
        self.conv_block, self.conv_scale = conv_block, conv_scale
        self.norm2 = LayerNorm(options.embed_dim, rngs=rngs)
        self.mlp = Mlp(options, options.drop_rate, rngs)
        self.drop_path = dropout(drop_path, shared=(1, 2, 3), rngs=rngs)
        self.dtype: DTypeLike | None = None

    def __call__(self, x: Maps) -> Maps:
        x, normed = self.norm1.add(x, None, self.dtype)
        update = self.drop_path(self.attn(normed))
        if self.conv_block is not None:
            x, update = x + update, self.conv_scale * self.conv_block(normed)
        x, normed = self.norm2.add(x, update, self.dtype)
        return x + self.drop_path(self.mlp(normed))


class Blocks(Network):
    """HAT ends them with an `overlap_attn`."""

    def __init__(self, dim: int, blocks: Sequence[Block], last: nnx.Module | None = None) -> None:
        super().__init__(dim)
        self.blocks = nnx.List(blocks)
        self.overlap_attn = last

    def forward(self, x: Maps) -> Maps:
        return self.chain(filter(callable, [*self.blocks, self.overlap_attn]), x)


def _closing_conv(options: TrunkOptions, rngs: nnx.Rngs) -> Callable[[Maps], Maps]:
    dim, narrow = options.embed_dim, options.embed_dim // 4
    if options.resi_connection == "1conv":
        return conv(dim, dim, 3, rngs=rngs)
    return nnx.Sequential(
        conv(dim, narrow, 3, rngs=rngs),
        leaky_relu,
        conv(narrow, narrow, 1, rngs=rngs),
        leaky_relu,
        conv(narrow, dim, 3, rngs=rngs),
    )


class Group(nnx.Module):
    def __init__(self, blocks: Blocks, options: TrunkOptions, rngs: nnx.Rngs) -> None:
        self.residual_group = blocks
        self.conv = _closing_conv(options, rngs)

    def __call__(self, x: Maps) -> Maps:
        return x + self.conv(self.residual_group(x))


class Trunk(Generator):
    """`make_blocks` takes a group's heads, and the drop-path rate of each of its blocks."""

    def __init__(
        self,
        options: TrunkOptions,
        make_blocks: Callable[[int, list[float]], Blocks],
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(options.in_chans, options.upscale, multiple=options.window_size)
        dim, colours = options.embed_dim, options.in_chans
        rates = drop_path_rates(options.drop_path_rate, options.depths)
        groups = zip(options.heads, rates, strict=True)
        self.conv_first = conv(colours, dim, 3, rngs=rngs)
        # Each pixel is a token, so only the norm is left of it.
        self.patch_embed = nnx.Dict(norm=LayerNorm(dim, rngs=rngs))
        self.drop = dropout(options.drop_rate, rngs=rngs)
        self.layers = nnx.Sequential(
            *(Group(make_blocks(heads, own), options, rngs) for heads, own in groups)
        )
        self.norm = LayerNorm(dim, rngs=rngs)
        self.conv_after_body = _closing_conv(options, rngs)
        self.upsampler = options.upsampler
        self._build_head(dim, colours, rngs)
        self.mean = options.rgb_mean if colours == 3 else (0.0,)
        self.img_range = options.img_range

    def forward(self, x: Maps) -> Maps:
        mean = jnp.array(self.mean, ndmin=4)
        x = self.conv_first((x - mean) * self.img_range)
        tokens = self.drop(self.patch_embed["norm"](x))
        x = x + self.conv_after_body(self.norm(self.layers(tokens)))
        return self._head(x) / self.img_range + mean

    def _build_head(self, dim: int, colours: int, rngs: nnx.Rngs) -> None:
        """Its layers are the trunk's own attributes, as they are in PyTorch."""
        factor, width = self.upscale, _HEAD_WIDTH
        if self.upsampler == "pixelshuffledirect":
            self.upsample = _shuffles(dim, colours, [factor], rngs)
            return
        self.conv_before_upsample = nnx.Sequential(
            conv(dim, width, 3, rngs=rngs), jax.nn.leaky_relu
        )
        if self.upsampler == "pixelshuffle":
            factors = [3] if factor == 3 else [2] * (factor.bit_length() - 1)
            self.upsample = _shuffles(width, width, factors, rngs)
        else:
            self.conv_up1 = conv(width, width, 3, rngs=rngs)
            self.conv_up2 = conv(width, width, 3, rngs=rngs) if factor == 4 else None
            self.conv_hr = conv(width, width, 3, rngs=rngs)
        self.conv_last = conv(width, colours, 3, rngs=rngs)

    def _head(self, x: Maps) -> Maps:
        if self.upsampler == "pixelshuffledirect":
            return self.chain(self.upsample, x)
        x = self.conv_before_upsample(x)
        if self.upsampler == "pixelshuffle":
            return self.conv_last(self.chain(self.upsample, x))
        for layer in (self.conv_up1, self.conv_up2):
            if layer is not None:
                x = leaky_relu(layer(repeat_pixels(x, 2)))
        return self.conv_last(leaky_relu(self.conv_hr(x)))


def _shuffles(inputs: int, outputs: int, factors: Sequence[int], rngs: nnx.Rngs) -> nnx.List:
    stages = ((conv(inputs, outputs * f**2, 3, rngs=rngs), PixelShuffle(f)) for f in factors)
    return nnx.List(layer for stage in stages for layer in stage)


class SwinIR(Trunk):
    def __init__(self, options: SwinIROptions, *, rngs: nnx.Rngs) -> None:
        side, window = options.img_size, options.window_size

        def make_block(heads: int, shifted: bool, rate: float) -> Block:
            block = Block(options, heads, shifted, rate, rngs=rngs)
            # Only PyTorch reads these two. Ours follow from the input's size.
            block.attn.relative_position_index = Buffer(jnp.array(windows.window_index(window)))
            if block.attn.shift:
                block.attn_mask = Buffer(windows.shift_mask(side, side, window))
            return block

        def make_blocks(heads: int, rates: list[float]) -> Blocks:
            blocks = [make_block(heads, i % 2 == 1, rate) for i, rate in enumerate(rates)]
            return Blocks(options.embed_dim, blocks)

        super().__init__(options, make_blocks, rngs)
