"""The settings that decide how an image is cropped, augmented and normalised."""

from typing import Annotated, Literal, Self

import pydantic

from jaxtrain.data.policies import parse_policy
from jaxtrain.data.settings import SourceSettings
from jaxtrain.data.transforms import TrainCrop
from jaxtrain.schema import Count, NonNegative, Positive, Probability, Several, Size

Filter = Literal["bicubic", "bilinear", "nearest", "lanczos"]


class ImageSettings(SourceSettings):
    image_size: Size | None = None
    """The side of the model's input. The model's `img_size` by default, or else 224."""
    transforms: Literal["fast", "pillow"] = "fast"
    """`fast` crops with SIMD code and then augments on the devices. `pillow` does all on the host,
    as timm does. Both draw from one distribution, and evaluation always uses Pillow."""
    train_crop: TrainCrop = "resized"
    """`resized` is timm's crop, `resized_swapped` early torchvision's, and `padded` a shift."""
    padding: Count = 4
    """The most pixels by which `padded` shifts an image. Black fills the gap."""
    scale: tuple[Positive, Positive] = (0.5, 1.0)
    """The range of a training crop's share of the image."""
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    """The range of a training crop's width over its height."""
    hflip: Probability = 0.0
    """The probability of a horizontal flip."""
    auto_augment: str | None = None
    """RandAugment as timm writes it, such as `rand-m9-mstd0.5-inc1`, or `trivial` for
    TrivialAugment. It runs on the host, after the crop and the flip."""
    color_jitter: NonNegative | None = None
    """Brightness, contrast and saturation are each multiplied by a factor within 1 ± this."""
    erasing: Probability = 0.0
    """The probability that random erasing covers part of a training image."""
    erasing_mode: Literal["pixel", "rand", "const"] = "pixel"
    """What covers it: noise, one random colour, or the mean colour."""
    erasing_count: Size = 1
    """The most rectangles that are erased from one image."""
    crop_pct: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.875
    """The share of the short side that evaluation keeps."""
    crop_mode: Literal["center", "center_floor", "squash"] = "center"
    """Before that crop, `center` keeps the image's proportions and `squash` makes it square.
    `center_floor` is `center` with an odd margin rounded down, as in transformers."""
    interpolation: Filter = "bicubic"
    """The filter of every resize."""
    train_interpolation: Literal[Filter, "random"] | None = None
    """Replaces it in training. `random` draws bilinear or bicubic each time, as timm does."""
    mean: Several[float] | None = None
    """Subtracted from pixels in [0, 1]: one value, or one a channel. ImageNet's by default."""
    std: Several[Positive] | None = None
    """Divides them afterwards, likewise."""

    @property
    def flips_on_host(self) -> bool:
        """A policy comes after the flip, with which its vertical shear does not commute."""
        return self.transforms == "pillow" or bool(self.auto_augment)

    @pydantic.field_validator("auto_augment")
    @classmethod
    def _check_policy(cls, text: str | None) -> str | None:
        try:
            return text if text and parse_policy(text) else None
        except ValueError as error:
            raise ValueError(f"'data.auto_augment' is '{text}', which {error}") from None

    @pydantic.model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for name, (low, high) in {"scale": self.scale, "ratio": self.ratio}.items():
            if low > high:
                raise ValueError(f"'data.{name}' is ({low}, {high}). Give the lower end first.")
        return self
