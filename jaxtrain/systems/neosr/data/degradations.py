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
    """Whether to make the low-resolution (LQ) training images from the high-resolution (GT) images
    on the fly, with Real-ESRGAN's two passes of blur, resizing, noise and JPEG compression. The
    degradations run on the training devices."""
    crop_size: Size = 512
    """The side, in pixels, of the square that is cropped from a GT image and degraded. The training
    patch is then cut from the degraded square, so this must be at least `data.patch_size` ×
    `scale`."""
    queue_size: Count = 180
    """The number of degraded pairs in the pool from which training batches are drawn, rounded down
    to whole batches. Many random choices are made once for a whole batch, so the pool gives each
    batch more varied degradations. 0 turns the pool off."""
    kernel_list: Several[KernelKind] = _KINDS
    """The kinds of blur kernel that the first pass chooses from. `iso` and `aniso` are isotropic
    and anisotropic Gaussians. `generalized_iso` and `generalized_aniso` are generalised Gaussians,
    and `plateau_iso` and `plateau_aniso` have a flat top."""
    kernel_prob: Several[NonNegative] = _KIND_WEIGHTS
    """The relative probability of each kind of kernel in `degradations.kernel_list`."""
    sinc_prob: Probability = 0.1
    """The probability that the first pass uses a sinc kernel, which causes ringing, instead of a
    kernel from `degradations.kernel_list`."""
    blur_sigma: tuple[Positive, Positive] = (0.2, 3)
    """The range from which the first pass draws the standard deviations of a blur kernel, in
    pixels."""
    betag_range: tuple[Positive, Positive] = (0.5, 4)
    """The range from which the first pass draws the shape exponent β of a generalised Gaussian
    kernel."""
    betap_range: tuple[Positive, Positive] = (1, 2)
    """The range from which the first pass draws the shape exponent β of a plateau kernel."""
    resize_prob: tuple[NonNegative, NonNegative, NonNegative] = (0.3, 0.4, 0.3)
    """The relative probabilities that the first pass upscales the image, downscales it, or keeps
    its size."""
    resize_range: tuple[Positive, Positive] = (0.5, 1.5)
    """The smallest and the largest factor by which the first pass resizes the image."""
    gaussian_noise_prob: Probability = 0.2
    """The probability that the first pass adds Gaussian noise. Otherwise it adds Poisson noise."""
    noise_range: tuple[NonNegative, NonNegative] = (0, 2)
    """The range from which the first pass draws the standard deviation of Gaussian noise, for pixel
    values from 0 to 255."""
    poisson_scale_range: tuple[NonNegative, NonNegative] = (0.05, 0.25)
    """The range from which the first pass draws the factor that Poisson noise is multiplied by."""
    gray_noise_prob: Probability = 0.1
    """The probability that the first pass adds grey noise to an image, which means the same noise
    in every colour channel."""
    jpeg_range: tuple[Quality, Quality] = (40, 95)
    """The range from which the first pass draws the JPEG quality, where 100 is the best."""
    second_blur_prob: Probability = 0.4
    """The probability that the second pass blurs the image. The first pass always blurs it."""
    kernel_list2: Several[KernelKind] = _KINDS
    """The kinds of blur kernel that the second pass chooses from. `iso` and `aniso` are isotropic
    and anisotropic Gaussians. `generalized_iso` and `generalized_aniso` are generalised Gaussians,
    and `plateau_iso` and `plateau_aniso` have a flat top."""
    kernel_prob2: Several[NonNegative] = _KIND_WEIGHTS
    """The relative probability of each kind of kernel in `degradations.kernel_list2`."""
    sinc_prob2: Probability = 0.1
    """The probability that the second pass uses a sinc kernel, which causes ringing, instead of a
    kernel from `degradations.kernel_list2`."""
    blur_sigma2: tuple[Positive, Positive] = (0.2, 1.5)
    """The range from which the second pass draws the standard deviations of a blur kernel, in
    pixels."""
    betag_range2: tuple[Positive, Positive] = (0.5, 4)
    """The range from which the second pass draws the shape exponent β of a generalised Gaussian
    kernel."""
    betap_range2: tuple[Positive, Positive] = (1, 2)
    """The range from which the second pass draws the shape exponent β of a plateau kernel."""
    resize_prob2: tuple[NonNegative, NonNegative, NonNegative] = (0.3, 0.4, 0.3)
    """The relative probabilities that the second pass resizes the image to more than, less than, or
    exactly the final low-resolution size."""
    resize_range2: tuple[Positive, Positive] = (0.3, 1.5)
    """The smallest and the largest size to which the second pass resizes the image, as multiples of
    the final low-resolution size."""
    gaussian_noise_prob2: Probability = 0.2
    """The probability that the second pass adds Gaussian noise. Otherwise it adds Poisson noise."""
    noise_range2: tuple[NonNegative, NonNegative] = (0, 2)
    """The range from which the second pass draws the standard deviation of Gaussian noise, for
    pixel values from 0 to 255."""
    poisson_scale_range2: tuple[NonNegative, NonNegative] = (0.05, 0.1)
    """The range from which the second pass draws the factor that Poisson noise is multiplied by."""
    gray_noise_prob2: Probability = 0.1
    """The probability that the second pass adds grey noise to an image, which means the same noise
    in every colour channel."""
    jpeg_range2: tuple[Quality, Quality] = (35, 95)
    """The range from which the second pass draws the JPEG quality, where 100 is the best."""
    final_sinc_prob: Probability = 0.8
    """The probability that a sinc filter is applied after the image has been resized to its final
    low-resolution size."""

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
                raise ValueError(
                    f"'degradations.{key}' is {value}. Make at least one weight positive."
                )
        for ending, own in zip(("", "2"), self.passes, strict=True):
            if len(own.kernel_list) != len(own.kernel_prob):
                raise ValueError(
                    f"'degradations.kernel_prob{ending}' has {len(own.kernel_prob)} weights for "
                    f"the {len(own.kernel_list)} kinds of 'kernel_list{ending}'. Give one for each."
                )
        return self
