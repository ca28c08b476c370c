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
    """Its factor in the generator's loss. 0 turns it off."""


class PixelSettings(Term):
    type: Literal["l1", "mse", "huber", "chc"] = "l1"
    """`chc` is a clipped Charbonnier loss with a cosine term."""
    delta: Positive = 1.0
    """For `huber`: the error at which it turns from square to linear."""
    criterion: Literal["huber", "l1"] = "huber"
    """For `chc`: `huber` is √(e² + 10⁻¹²), and `l1` the absolute error."""
    loss_lambda: NonNegative = 0.0
    """For `chc`: the weight of one minus the cosine of the colours."""
    clip_min: NonNegative = 0.003921
    """For `chc`: smaller errors count as this, and have no gradient."""
    clip_max: Positive = 0.996078
    """For `chc`: likewise for larger ones."""

    @pydantic.model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.clip_min >= self.clip_max:
            raise ValueError(
                f"The pixel loss has 'clip_min' {self.clip_min} and 'clip_max' {self.clip_max}, "
                "which leaves no gradient. Make 'clip_min' the lower."
            )
        return self


class MssimSettings(Term):
    window_size: Window = 11
    """The side of the Gaussian window."""
    sigma: Positive = 1.5
    """Its deviation."""
    K1: Positive = 0.01
    """(K1 × L)² steadies the ratio of the means."""
    K2: Positive = 0.03
    """(K2 × L)² steadies the ratio of the variances."""
    L: Positive = 1.0
    """The range of the pixels."""
    padding: Annotated[Several[Count], pydantic.Field(max_length=2)] = ()
    """The zeros around each scale: one number, or rows and columns. Half a window by default."""


class FdlSettings(Term):
    model: Literal["dinov2", "vgg", "resnet", "effnet"] = "dinov2"
    """Whose features are compared: DINOv2's, VGG19's, ResNet-101's or EfficientNet-B7's."""
    pretrained: str | None = None
    """Its weights: a file or `hf://OWNER/NAME`. By default facebook's DINOv2, or else timm's."""
    patch_size: Size = 4
    """The side of the random filters."""
    stride: Size = 1
    """Their stride."""
    num_proj: Size = 24
    """Their number, for each feature map."""
    phase_weight: NonNegative = 1.0
    """The weight of the phases beside the magnitudes."""
    dino_size: dinov2.SizeName = "base"
    """Which DINOv2."""
    dino_layers: Several[Count] = (0, 1, 2, 3, 4, 5, 6, 7)
    """The blocks whose outputs are compared, in rising order."""
    dino_weights: Several[NonNegative] = (1.0, 0.5, 0.5, 1.0, 0.5, 0.5, 1.0, 0.1)
    """A factor on each of those outputs."""
    dino_norm: bool = False
    """Normalise DINOv2's input by ImageNet's mean and deviation."""
    vgg_weights: Several[NonNegative] = (0.5, 0.5, 1.0, 1.0, 1.0)
    """A factor on the output of each of VGG's five stages."""

    @pydantic.model_validator(mode="after")
    def _check_layers(self) -> Self:
        layers, (_, depth) = self.dino_layers, dinov2.SIZES[self.dino_size]
        if not layers or list(layers) != sorted(set(layers)) or layers[-1] >= depth:
            raise ValueError(
                f"The fdl loss has 'dino_layers' {layers}. Give blocks from 0 to {depth - 1}, "
                "each once and in rising order."
            )
        for key, count in {"dino_weights": len(layers), "vgg_weights": 5}.items():
            if len(getattr(self, key)) != count:
                raise ValueError(
                    f"The fdl loss has {len(getattr(self, key))} '{key}' for {count} feature "
                    "maps. Give one for each."
                )
        return self


class ConsistencySettings(Term):
    criterion: Literal["chc", "l1"] = "chc"
    """How lightness and chroma are compared."""
    blur: bool = True
    """Blur the images before their lightness is taken."""
    cosim: bool = True
    """Add one minus their cosine, while that is below 10⁻³."""
    saturation: NonNegative = 1.0
    """A factor on the target's chroma."""
    brightness: NonNegative = 1.0
    """A factor on the target's lightness."""


class MsswdSettings(Term):
    num_scale: Size = 3
    """The levels of the pyramid."""
    levels: Literal["coarsest", "all"] = "coarsest"
    """Those that count: the coarsest, as in neosr, or all, as in the paper."""
    num_proj: Size = 24
    """The random filters for each level, drawn anew at each step."""
    patch_size: Size = 11
    """Their side."""
    stride: Size = 1
    """Their stride."""


class PerceptualSettings(Term):
    pretrained: str = VGG19
    """VGG19's weights: a file or `hf://OWNER/NAME`."""
    layer_weights: str = "conv1_2=0.1,conv2_2=0.1,conv3_4=1,conv4_4=1,conv5_4=1"
    """The layers that are compared, with their weights. `relu3_4` is `conv3_4` after its ReLU."""
    criterion: Criterion = "chc"
    """How their features are compared."""
    patchloss: bool = False
    """Add the cosine distances of the features' patches. They have no gradient, as in neosr."""
    ipk: bool = False
    """Add those of the images' patches, which have none either."""
    patch_weight: NonNegative = 1.0
    """A factor on the terms of `patchloss`."""
    patch_scale: Literal[2, 4] = 4
    """The scale for which the patches' sizes are chosen. An option file gives its own."""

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
    """VGG16's weights: a file or `hf://OWNER/NAME`."""
    alpha_beta: str = ALPHA_BETA
    """DISTS's own weights, `alpha` and `beta`: a file or `hf://OWNER/NAME/FILE`."""


class LdlSettings(Term):
    criterion: Criterion = "l1"
    """How the weighted images are compared."""
    ksize: Window = 7
    """The side of the window of the error's local variance."""


class FfSettings(Term):
    alpha: NonNegative = 1.0
    """Each frequency is weighted by this power of its error."""
    patch_factor: Size = 1
    """The image is cut into this many patches along each side."""
    ave_spectrum: bool = True
    """Average the spectra over the batch first."""
    log_matrix: bool = False
    """Take log(1 + w) of the weights."""
    batch_matrix: bool = False
    """Divide the weights by their maximum over the batch, not over each plane."""
    group_size: Size | None = None
    """The examples that count as a batch for those two. An option file gives one device's."""


class GanSettings(Term):
    gan_type: Literal["bce", "mse", "huber"] = "bce"
    """How the discriminator's logits are compared with their label."""
    real_label_val: float = 1.0
    """The label of real images."""
    fake_label_val: float = 0.0
    """The label of generated ones."""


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
