"""The settings of the degradations. The host draws the kernels, and the step does the rest."""

from typing import Annotated, Literal, Self, get_args

import pydantic

from jaxtrain.schema import Count, NonNegative, Options, Positive, Probability, Several, Size

KernelKind = Literal[
    "iso", "aniso", "generalized_iso", "generalized_aniso", "plateau_iso", "plateau_aniso"
]
_KINDS: tuple[KernelKind, ...] = get_args(KernelKind)
_KIND_WEIGHTS = (0.45, 0.25, 0.12, 0.03, 0.12, 0.03)

Quality = Annotated[float, pydantic.Field(gt=0, le=100)]


class DegradationSettings(Options):
    """Real-ESRGAN's two passes of blur, resizing, noise and JPEG (Wang et al., 2021)."""

    enabled: bool = False
    """Make the training inputs from the targets, on the devices."""
    crop_size: Size = 512
    """The side of the piece of a target that is degraded, before the patch is cut from it."""
    queue_size: Count = 180
    """Pairs in the pool that mixes batches, rounded down to whole batches. With 0 there is none."""
    kernel_list: Several[KernelKind] = _KINDS
    """The kinds of blur kernel."""
    kernel_prob: Several[NonNegative] = _KIND_WEIGHTS
    """The weight of each kind."""
    sinc_prob: Probability = 0.1
    """The chance of a sinc kernel, which rings, in place of those."""
    blur_sigma: tuple[Positive, Positive] = (0.2, 3)
    """The range of a kernel's standard deviations."""
    betag_range: tuple[Positive, Positive] = (0.5, 4)
    """The range of the exponent of generalized kernels."""
    betap_range: tuple[Positive, Positive] = (1, 2)
    """The range of the exponent of plateau kernels."""
    resize_prob: tuple[NonNegative, NonNegative, NonNegative] = (0.3, 0.4, 0.3)
    """The weights of enlarging, shrinking and keeping the size."""
    resize_range: tuple[Positive, Positive] = (0.5, 1.5)
    """The least and the greatest factor."""
    gaussian_noise_prob: Probability = 0.2
    """The chance of Gaussian noise. Otherwise it is Poisson noise."""
    noise_range: tuple[NonNegative, NonNegative] = (0, 2)
    """The range of the Gaussian's standard deviation, out of 255."""
    poisson_scale_range: tuple[NonNegative, NonNegative] = (0.05, 0.25)
    """The range of the factor on Poisson noise."""
    gray_noise_prob: Probability = 0.1
    """The chance that all channels get the same noise."""
    jpeg_range: tuple[Quality, Quality] = (40, 95)
    """The range of the JPEG quality."""
    second_blur_prob: Probability = 0.4
    """The chance that the second pass blurs. The first always does."""
    kernel_list2: Several[KernelKind] = _KINDS
    """`kernel_list` of the second pass."""
    kernel_prob2: Several[NonNegative] = _KIND_WEIGHTS
    """`kernel_prob` of the second pass."""
    sinc_prob2: Probability = 0.1
    """`sinc_prob` of the second pass."""
    blur_sigma2: tuple[Positive, Positive] = (0.2, 1.5)
    """`blur_sigma` of the second pass."""
    betag_range2: tuple[Positive, Positive] = (0.5, 4)
    """`betag_range` of the second pass."""
    betap_range2: tuple[Positive, Positive] = (1, 2)
    """`betap_range` of the second pass."""
    resize_prob2: tuple[NonNegative, NonNegative, NonNegative] = (0.3, 0.4, 0.3)
    """`resize_prob` of the second pass."""
    resize_range2: tuple[Positive, Positive] = (0.3, 1.5)
    """`resize_range` of the second pass, as factors on the final size."""
    gaussian_noise_prob2: Probability = 0.2
    """`gaussian_noise_prob` of the second pass."""
    noise_range2: tuple[NonNegative, NonNegative] = (0, 2)
    """`noise_range` of the second pass."""
    poisson_scale_range2: tuple[NonNegative, NonNegative] = (0.05, 0.1)
    """`poisson_scale_range` of the second pass."""
    gray_noise_prob2: Probability = 0.1
    """`gray_noise_prob` of the second pass."""
    jpeg_range2: tuple[Quality, Quality] = (35, 95)
    """`jpeg_range` of the second pass."""
    final_sinc_prob: Probability = 0.8
    """The chance of a last sinc filter, at the final size."""

    @property
    def passes(self) -> tuple[Self, Self]:
        """The settings of each of the two passes, under the keys of the first."""
        second = {key.removesuffix("2"): value for key, value in self if key.endswith("2")}
        return self, self.model_copy(update=second)

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        for key, value in self:
            stem = key.removesuffix("2")
            if stem.endswith(("_range", "_sigma")) and value[0] > value[1]:
                raise ValueError(f"'degradations.{key}' is {value}. Put the lower end first.")
            if stem in ("kernel_prob", "resize_prob") and not sum(value):
                raise ValueError(f"'degradations.{key}' is {value}. Make one weight positive.")
        for ending, own in zip(("", "2"), self.passes, strict=True):
            if len(own.kernel_list) != len(own.kernel_prob):
                raise ValueError(
                    f"'degradations.kernel_prob{ending}' has {len(own.kernel_prob)} weights for "
                    f"the {len(own.kernel_list)} kinds of 'kernel_list{ending}'. Give one for each."
                )
        return self
