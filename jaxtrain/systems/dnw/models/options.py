"""The options of the DNW models. Their defaults are those of the published experiments."""

import re
from itertools import pairwise
from typing import Literal, Self

import pydantic

from jaxtrain.schema import Count, Fraction, Options, Positive, Probability, Size

GraphKind = Literal["dnw", "dnw_no_update", "random", "complete", "fine_tune", "td", "reg_td"]
Setting = Literal["static", "discrete_time", "continuous"]

SYNONYMS = {"image_size": "img_size", "in_channels": "in_chans", "output_size": "num_classes"}
"""The original's names for the options that all our models share."""

DENSE_PRESETS = ("dense", "fanin", "classic")
_SPARSE_PRESET = re.compile(r"(allsparse|ignorefirst|tdsparse)([1-9][0-9]?)")


class ImageOptions(Options):
    img_size: Size = 32
    in_chans: Size = 3
    num_classes: Size = 10


class GraphOptions(ImageOptions):
    graph: GraphKind = "dnw"
    prune_rate: Fraction = 0.95
    """The share of the edges that is removed."""
    rho: Probability | Literal["gamma"] = 0.95
    """How likely `td` and `reg_td` drop a weak edge in training. `gamma` is the graph's rate."""
    setting: Setting = "static"
    """Under `static`, a `random` graph avoids edges that lead backwards."""


class TinyOptions(GraphOptions):
    dim: Size = 800
    """The nodes."""
    downsample_dim: int = pydantic.Field(32, ge=2)
    """The first nodes, which the stem feeds."""
    feature_dim: Size = 100
    """The last nodes, which the classifier reads."""
    layers: Size = 5

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.img_size % 4 or self.img_size < 16:
            raise ValueError(f"'img_size' is {self.img_size}. Use a multiple of 4, from 16 up.")
        if self.downsample_dim >= self.dim or self.feature_dim > self.dim:
            raise ValueError(
                f"'dim' ({self.dim}) must exceed 'downsample_dim' ({self.downsample_dim}) and be "
                f"at least 'feature_dim' ({self.feature_dim}): they are among its nodes."
            )
        return self


class StaticOptions(TinyOptions):
    boundaries: tuple[Count, ...] = (0, 32, 224, 416, 608, 800)
    """Where each group of nodes starts, and where the last ends."""

    @pydantic.model_validator(mode="after")
    def _check_groups(self) -> Self:
        bounds, layers = self.boundaries, self.layers
        if len(bounds) <= layers or bounds[0] or any(a >= b for a, b in pairwise(bounds)):
            raise ValueError(
                f"'boundaries' is {bounds}. For {layers} 'layers' it must rise from 0 and have at "
                f"least {layers + 1} entries."
            )
        start, stop = bounds[layers - 1 : layers + 1]
        if not start <= self.dim - self.feature_dim <= stop <= self.dim:
            raise ValueError(
                f"The last of the {layers} 'layers' spans the nodes {start} to {stop}. It must end "
                f"within 'dim' ({self.dim}), and the last 'feature_dim' ({self.feature_dim}) nodes "
                "must start within it. Change those, or 'boundaries'."
            )
        return self


class DiscreteTimeOptions(TinyOptions):
    setting: Setting = "discrete_time"


class ContinuousTimeOptions(TinyOptions):
    setting: Setting = "continuous"
    max_solver_steps: Size = 32
    """Rejected steps count too. Training stores two states for each."""
    freeze_step_sizes: bool = False
    """Treat the solver's step sizes as constants in the gradient."""


class MobileNetOptions(ImageOptions):
    width_mult: Positive = 1.0

    @pydantic.model_validator(mode="after")
    def _check_width(self) -> Self:
        if 32 * self.width_mult < 1:
            raise ValueError(
                f"'width_mult' ({self.width_mult}) leaves no channel. Use 1/32 or more."
            )
        return self


class MobileNetLikeOptions(GraphOptions):
    prune_rate: Fraction = 0.775
    """The graphs keep as many edges as a MobileNetV1 has that is narrower by this share."""
    small: bool = False
    """The classifier is a graph too."""
    widths: tuple[tuple[Size, ...], ...] = (
        (32, 64),
        (64, 128, 128),
        (128, 256, 256),
        (256, 512, 512, 512, 512, 512, 512),
        (512, 1024, 1024),
    )
    """For each block, the nodes of its input, of each hidden group and of its output."""

    @pydantic.model_validator(mode="after")
    def _check_widths(self) -> Self:
        blocks = self.widths
        if min(map(len, blocks), default=0) < 2 or any(a[-1] != b[0] for a, b in pairwise(blocks)):
            raise ValueError(
                f"'widths' is {blocks}. Give each block at least an input and an output, and as "
                "many inputs as the block before has outputs."
            )
        return self


class SparseResNetOptions(ImageOptions):
    img_size: Size = 224
    num_classes: Size = 1000
    block: Literal["basic", "bottleneck"] = "basic"
    layers: tuple[Size, Size, Size, Size] = (2, 2, 2, 2)
    channels: tuple[Size, Size, Size, Size] = (64, 128, 256, 512)
    preset: str = "allsparse10"
    """The rule, and the percentage of each kernel that it keeps."""

    @pydantic.field_validator("preset")
    @classmethod
    def _check_preset(cls, preset: str) -> str:
        if preset not in DENSE_PRESETS and not _SPARSE_PRESET.fullmatch(preset):
            raise ValueError(
                f"'preset' cannot be '{preset}'. Use allsparseK, ignorefirstK or tdsparseK to keep "
                f"K percent of the weights, from 1 to 99, or one of {', '.join(DENSE_PRESETS)}."
            )
        return preset

    @property
    def rule(self) -> str:
        """allsparse, ignorefirst, tdsparse or dense."""
        return parts[1] if (parts := _SPARSE_PRESET.fullmatch(self.preset)) else "dense"

    @property
    def prune_rate(self) -> float:
        # Not 1 - K / 100, which rounds otherwise than the decimal and can move the count by one.
        parts = _SPARSE_PRESET.fullmatch(self.preset)
        return (100 - int(parts[2])) / 100 if parts else 0.0
