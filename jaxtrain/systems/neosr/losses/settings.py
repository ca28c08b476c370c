"""The settings of the losses. Their names are neosr's, and so are all defaults but the weights."""

import math
from typing import Annotated, Literal, Self

import pydantic
from pydantic_core import PydanticCustomError

from jaxtrain.errors import suggest
from jaxtrain.schema import Count, NonNegative, Options, Positive, Several, Size
from jaxtrain.vision.features import dinov2, vgg

Criterion = Literal["l1", "l2", "huber", "chc"]

VGG19 = "hf://timm/vgg19.tv_in1k"
VGG16 = "hf://timm/vgg16.tv_in1k"
RESNET101 = "hf://timm/resnet101.tv2_in1k"
EFFICIENTNET_B7 = "hf://timm/tf_efficientnet_b7.aa_in1k"
ALPHA_BETA = "hf://neosr/models/dists_weights.pth"


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise PydanticCustomError("odd", "Input should be odd")
    return size


Window = Annotated[int, pydantic.Field(ge=3), pydantic.AfterValidator(_odd)]


class Term(Options):
    weight: NonNegative = 0.0
    """The weight of this term in the generator's total loss. 0 turns the term off."""


class PixelSettings(Term):
    type: Literal["l1", "mse", "huber", "chc"] = "l1"
    """The kind of pixel loss. `l1` is the mean absolute error, `mse` is the mean squared error,
    `huber` is the Huber loss, and `chc` is a clipped Charbonnier loss with an optional cosine
    term."""
    delta: Positive = 1.0
    """The error at which the `huber` pixel loss changes from quadratic to linear."""
    criterion: Literal["huber", "l1"] = "huber"
    """The penalty that the `chc` pixel loss gives an error e. `huber` is neosr's name for the
    Charbonnier penalty √(e² + 10⁻¹²), and `l1` is the absolute error."""
    loss_lambda: NonNegative = 0.0
    """The weight of the cosine term in the `chc` pixel loss. The term is one minus the mean cosine
    similarity between the colours of the output and of the target."""
    clip_min: NonNegative = 0.003921
    """The lower bound to which the `chc` pixel loss clips each penalty. A smaller penalty counts as
    this value and gives no gradient."""
    clip_max: Positive = 0.996078
    """The upper bound to which the `chc` pixel loss clips each penalty. A larger penalty counts as
    this value and gives no gradient."""

    @pydantic.model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.clip_min >= self.clip_max:
            raise ValueError(
                f"The pixel loss has 'clip_min' {self.clip_min} and 'clip_max' {self.clip_max}, so "
                "every error would be clipped and give no gradient. Make 'clip_min' lower than "
                "'clip_max'."
            )
        return self


class MssimSettings(Term):
    window_size: Window = 11
    """The side, in pixels, of the Gaussian window of the multi-scale SSIM loss. It must be odd."""
    sigma: Positive = 1.5
    """The standard deviation of the Gaussian window, in pixels."""
    K1: Positive = 0.01
    """SSIM's constant K1. The value (K1 × L)² stabilises the term that compares the local means."""
    K2: Positive = 0.03
    """SSIM's constant K2. The value (K2 × L)² stabilises the term that compares the local variances
    and the covariance."""
    L: Positive = 1.0
    """The dynamic range of the pixel values in SSIM's formula. The losses see images in the range
    from 0 to 1."""
    padding: Annotated[Several[Count], pydantic.Field(max_length=2)] = ()
    """The zero padding, in pixels, that is added around the images at each scale: one number, or
    one for the rows and one for the columns. If it is empty, the padding is half of the window."""


class FdlSettings(Term):
    model: Literal["dinov2", "vgg", "resnet", "effnet"] = "dinov2"
    """The network whose features the frequency distribution loss (FDL) compares: `dinov2` for
    DINOv2, `vgg` for VGG19, `resnet` for ResNet-101, or `effnet` for EfficientNet-B7."""
    pretrained: str | None = None
    """The weights of FDL's feature network, as a file or `hf://OWNER/NAME`. With None, DINOv2 comes
    from `hf://facebook/dinov2-SIZE`, and the other networks get timm's ImageNet weights."""
    patch_size: Size = 4
    """The side of the random filters with which FDL projects the spectra of the feature maps."""
    stride: Size = 1
    """The stride of FDL's random filters."""
    num_proj: Size = 24
    """The number of random filters that FDL applies to each feature map."""
    phase_weight: NonNegative = 1.0
    """The weight of FDL's distance between the phases. The distance between the magnitudes has a
    weight of 1."""
    dino_size: dinov2.SizeName = "base"
    """The size of the DINOv2 model that FDL uses. `small` and `base` have 12 blocks, and `large`
    has 24."""
    dino_layers: Several[Count] = (0, 1, 2, 3, 4, 5, 6, 7)
    """The DINOv2 blocks whose outputs FDL compares, counted from 0 and given in ascending order."""
    dino_weights: Several[NonNegative] = (1.0, 0.5, 0.5, 1.0, 0.5, 0.5, 1.0, 0.1)
    """The weight of each block in `loss.fdl.dino_layers`. The output of the block is multiplied by
    it."""
    dino_norm: bool = False
    """Whether images are normalised by ImageNet's mean and standard deviation before DINOv2 sees
    them. FDL's other feature networks always get normalised images."""
    vgg_weights: Several[NonNegative] = (0.5, 0.5, 1.0, 1.0, 1.0)
    """The weight of each of the five stages of VGG19, if `loss.fdl.model` is `vgg`. The output of
    the stage is multiplied by it."""

    @pydantic.model_validator(mode="after")
    def _check_layers(self) -> Self:
        layers, (_, depth) = self.dino_layers, dinov2.SIZES[self.dino_size]
        if not layers or list(layers) != sorted(set(layers)) or layers[-1] >= depth:
            raise ValueError(
                f"The fdl loss has 'dino_layers' {layers}. Give block numbers from 0 to "
                f"{depth - 1}, in ascending order and without repeats."
            )
        for key, count in {"dino_weights": len(layers), "vgg_weights": 5}.items():
            if len(getattr(self, key)) != count:
                raise ValueError(
                    f"The fdl loss has {len(getattr(self, key))} '{key}' for {count} feature maps. "
                    "Give one weight for each feature map."
                )
        return self


class ConsistencySettings(Term):
    criterion: Literal["chc", "l1"] = "chc"
    """How the consistency loss compares the lightness and the chroma of the output and the target.
    `chc` is a clipped Charbonnier loss, and `l1` is the mean absolute error."""
    blur: bool = True
    """Whether the consistency loss blurs both images before it computes their lightness."""
    cosim: bool = True
    """Whether the consistency loss adds the cosine distance between the output and the target, in
    lightness and chroma. As in neosr, this term counts only while it is below 10⁻³."""
    saturation: NonNegative = 1.0
    """The factor by which the consistency loss multiplies the target's chroma. Values above 1 ask
    for more saturated output."""
    brightness: NonNegative = 1.0
    """The factor by which the consistency loss multiplies the target's lightness. Values above 1
    ask for brighter output."""


class MsswdSettings(Term):
    num_scale: Size = 3
    """The number of levels in the image pyramid of the multi-scale sliced Wasserstein distance
    (MS-SWD), which is a colour loss."""
    levels: Literal["coarsest", "all"] = "coarsest"
    """Which levels of the pyramid contribute to MS-SWD. `coarsest` uses only the level with the
    lowest resolution, as neosr does. `all` uses every level, as the paper does."""
    num_proj: Size = 24
    """The number of random filters that MS-SWD applies at each level. New filters are drawn at
    every step."""
    patch_size: Size = 11
    """The side of the random filters of MS-SWD, in pixels."""
    stride: Size = 1
    """The stride of the random filters of MS-SWD, in pixels."""


class PerceptualSettings(Term):
    pretrained: str = VGG19
    """The weights of the VGG19 network that the perceptual loss uses, as a file or
    `hf://OWNER/NAME`."""
    layer_weights: str = "conv1_2=0.1,conv2_2=0.1,conv3_4=1,conv4_4=1,conv5_4=1"
    """The VGG19 layers that the perceptual loss compares, as `LAYER=WEIGHT` entries separated by
    commas. A name such as `conv3_4` means the output before the ReLU, and `relu3_4` means the
    output after it."""
    criterion: Criterion = "chc"
    """How the perceptual loss compares the features. `l1` is the mean absolute error, `l2` is the
    mean squared error, `huber` is the Huber loss, and `chc` is a clipped Charbonnier loss."""
    patchloss: bool = False
    """Whether the perceptual loss adds the cosine distances between patches of the feature maps. As
    in neosr, these terms have no gradient, so they raise the logged loss but do not affect
    training."""
    ipk: bool = False
    """Whether the perceptual loss adds the cosine distances between patches of the images
    themselves. As in neosr, these terms have no gradient, so they raise the logged loss but do not
    affect training."""
    patch_weight: NonNegative = 1.0
    """The weight of the terms that `loss.perceptual.patchloss` adds."""
    patch_scale: Literal[2, 4] = 4
    """The upscaling factor, `2` or `4`, for which the patch sizes of `patchloss` and `ipk` are
    chosen. A neosr option file sets it to the file's `scale`."""

    @property
    def layers(self) -> dict[str, float]:
        return _read_layers(self.layer_weights)

    @pydantic.model_validator(mode="after")
    def _check_layers(self) -> Self:
        _read_layers(self.layer_weights)
        return self


def _read_layers(text: str) -> dict[str, float]:
    known, layers = vgg.layer_names(vgg.VGG19), {}
    for entry in text.split(","):
        name, _, number = (part.strip() for part in entry.partition("="))
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not 0 <= weight < math.inf or name in layers:
            raise ValueError(
                f"The perceptual loss has '{entry}' in 'layer_weights'. Give each layer once, "
                "with a weight of 0 or more, as in conv3_4=1,conv5_4=0.5."
            )
        if name not in known:
            raise ValueError(
                f"The perceptual loss has '{name}' in 'layer_weights', which VGG19 lacks. "
                + suggest(name, known)
            )
        layers[name] = weight
    return layers


class DistsSettings(Term):
    pretrained: str = VGG16
    """The weights of the VGG16 network that the DISTS loss uses, as a file or `hf://OWNER/NAME`."""
    alpha_beta: str = ALPHA_BETA
    """The learned channel weights `alpha` and `beta` of the DISTS loss, as a file or
    `hf://OWNER/NAME/FILE`."""


class LdlSettings(Term):
    criterion: Criterion = "l1"
    """The penalty that the LDL loss applies to each pixel's error, after weighting the error by its
    local variance. `l1` is the absolute value, `l2` is the square, `huber` is the Huber loss, and
    `chc` is a clipped Charbonnier loss."""
    ksize: Window = 7
    """The side, in pixels, of the window in which the LDL loss measures the local variance of the
    error. It must be odd."""


class FfSettings(Term):
    alpha: NonNegative = 1.0
    """The exponent of the weights in the focal frequency loss. Each frequency is weighted by the
    magnitude of its error raised to this power."""
    patch_factor: Size = 1
    """The number of patches along each side into which the focal frequency loss cuts an image
    before the Fourier transform. It must divide the side of a high-resolution training patch."""
    ave_spectrum: bool = True
    """Whether the focal frequency loss averages the spectra over the batch before it compares
    them."""
    log_matrix: bool = False
    """Whether the focal frequency loss replaces each frequency's weight w by log(1 + w)."""
    batch_matrix: bool = False
    """Whether the focal frequency loss divides its weights by their maximum over the whole batch,
    instead of by their maximum within each channel of each patch."""
    group_size: Size | None = None
    """The number of examples that `loss.ff.ave_spectrum` and `loss.ff.batch_matrix` treat as one
    batch. None means all examples of a forward pass, over all devices. A neosr option file sets it
    to the batch size of one device."""


class GanSettings(Term):
    gan_type: Literal["bce", "mse", "huber"] = "bce"
    """The loss between the discriminator's logits and their label. `bce` is binary cross-entropy,
    `mse` is the mean squared error, and `huber` is the Huber loss."""
    real_label_val: float = 1.0
    """The label that the discriminator is trained to give real images, and that the generator aims
    for."""
    fake_label_val: float = 0.0
    """The label that the discriminator is trained to give generated images."""


class LossSettings(Options):
    """A group for each slot, in the order in which they are summed."""

    pixel: PixelSettings = PixelSettings()
    mssim: MssimSettings = MssimSettings()
    ncc: Term = Term()
    kl: Term = Term()
    fdl: FdlSettings = FdlSettings()
    consistency: ConsistencySettings = ConsistencySettings()
    msswd: MsswdSettings = MsswdSettings()
    perceptual: PerceptualSettings = PerceptualSettings()
    dists: DistsSettings = DistsSettings()
    ldl: LdlSettings = LdlSettings()
    ff: FfSettings = FfSettings()
    gan: GanSettings = GanSettings()

    @property
    def content(self) -> dict[str, Term]:
        """The slots that are on, other than `gan`."""
        return {slot: term for slot, term in self if term.weight and slot != "gan"}
