"""The settings of the super-resolution task."""

from typing import Any, ClassVar, Literal, Self

import pydantic

from jaxtrain.models import spandrel_models
from jaxtrain.models.registry import list_models
from jaxtrain.models.settings import ModelSettings
from jaxtrain.optim.settings import OptimizerSettings
from jaxtrain.schema import Count, Operational, Options, Size
from jaxtrain.settings import Settings
from jaxtrain.systems.neosr.data.degradations import DegradationSettings
from jaxtrain.systems.neosr.data.settings import PairSettings
from jaxtrain.systems.neosr.losses.settings import LossSettings
from jaxtrain.systems.neosr.metrics import MetricSettings
from jaxtrain.systems.neosr.mixing import MixSettings
from jaxtrain.systems.neosr.models import BORROWED, DISCRIMINATORS, GENERATORS
from jaxtrain.systems.neosr.tiling import TileSettings

_ANCHORS = ("pixel", "mssim", "perceptual", "dists", "fdl")
# What neosr's and spandrel's networks call the factor, and the images' channels.
_SCALE_OPTIONS = ("upscale", "scale", "up_scale", "upscale_factor", "upscaling_factor")
CHANNEL_OPTIONS = (
    *("num_in_ch", "num_out_ch", "in_ch", "out_ch", "in_chans", "in_nc", "out_nc", "n_colors"),
    *("in_channels", "out_channels", "inp_channels"),
)


def implied_options(scale: int, channels: int, is_known: bool = True) -> dict[str, int]:
    """Under each name that they go by. In a user's model, `scale` may mean anything."""
    factors = _SCALE_OPTIONS if is_known else _SCALE_OPTIONS[:1]
    counts = CHANNEL_OPTIONS if is_known else CHANNEL_OPTIONS[:5]
    return dict.fromkeys(factors, scale) | dict.fromkeys(counts, channels)


class DiscriminatorSettings(ModelSettings):
    group: ClassVar[str] = "discriminator"

    name: str | None = None  # type: ignore[assignment]
    """One of neosr's, such as `unet`, or `module:factory`, or None. Other keys are its options."""


class EcoSettings(Options):
    enabled: bool = False
    """Begin with targets that the generator can reach, and move towards the real ones."""
    schedule: Literal["sigmoid", "linear"] = "sigmoid"
    """How the real target's share grows."""
    start: Count = 15000
    """The first update with blended targets, from 1. Use 0 for a pretrained generator."""
    end: Size = 80000
    """The last one."""


class DiscriminatorOptimizer(OptimizerSettings):
    group: ClassVar[str] = "discriminator_optimizer"


_OPTIMIZER: dict[str, Any] = {
    "name": "adamw",
    "lr": 5e-4,
    "beta2": 0.99,
    "weight_decay": 0.0,
    "no_decay": (),
    "decay_vectors": True,
    "schedule": "constant",
    "warmup_fraction": 0.0,
    "min_lr_fraction": 0.0,
}


class SuperResolutionSettings(Settings):
    lower_is_better: ClassVar = (*Settings.lower_is_better, "dists")
    required: ClassVar = {"loss.pixel.weight": 1.0}
    inference_keys: ClassVar = (
        *("model", "scale", "tile", "data.channels", "data.patch_size", "data.bit_depth"),
        "data.exif",
    )

    batch_size: Size = 8
    """Patches per update, over all devices and accumulation steps."""
    eval_batch_size: Operational[Size | None] = 1
    """Tiles in a batch of validation or prediction. It is rounded up to the devices."""
    ema_warmup: bool = False
    """Cap the decay at (1 + t) / (10 + t)."""
    ema_start: Count = 1
    """The number of updates after each of which the average is simply set to the weights."""
    prefer_ema: bool = True
    """Validate, draw and predict with the average alone, if there is one."""
    best_metric: str = "psnr"
    """`psnr`, `ssim`, `dists` or `loss` over all validation images, or `SET.psnr` for one set."""

    scale: Size = 4
    """The factor by which the generator enlarges."""
    model: ModelSettings = ModelSettings(name="span")
    discriminator: DiscriminatorSettings = DiscriminatorSettings()
    discriminator_init_from: str | None = None
    """A file with the discriminator's first weights. `init_from` gives the generator's."""
    init_key: str | None = None
    """The entry of the generator's file to take. By default its average, or else `params`."""
    discriminator_init_key: str | None = None
    """The same for the discriminator's file."""
    data: PairSettings = PairSettings()
    degradations: DegradationSettings = DegradationSettings()
    mix: MixSettings = MixSettings()
    loss: LossSettings = LossSettings()
    optimizer: OptimizerSettings = OptimizerSettings(**_OPTIMIZER)
    discriminator_optimizer: DiscriminatorOptimizer = DiscriminatorOptimizer(**_OPTIMIZER)
    clamp: bool = True
    """Clamp outputs to [1/255, 1] before the losses. Values outside then get no gradient."""
    match_lq_colors: bool = False
    """The colour losses, `consistency` and `msswd`, aim at the enlarged input."""
    wavelet_start: Count | None = None
    """The update, from 1, at which the discriminator starts to see wavelet bands, not colours."""
    sam_start: Count | None = None
    """The update, from 1, at which F-SAM starts. It doubles the cost of an update."""
    sam_clips: bool = True
    """Whether `clip_grad` of both networks still applies from `sam_start` on."""
    eco: EcoSettings = EcoSettings()
    metrics: MetricSettings = MetricSettings()
    tile: TileSettings = TileSettings()
    save_images: Operational[Literal["always", "last", "never"]] = "last"
    """At which validations the outputs are saved. `jaxtrain evaluate` counts as the last."""
    image_dir: Operational[str | None] = None
    """Where they go. The run's `outputs` folder by default."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        """First, so that another kind of model is refused as such, and not for its options."""
        for key, kinds in (("model", GENERATORS | BORROWED), ("discriminator", DISCRIMINATORS)):
            group = values.get(key) if isinstance(values, dict) else None
            name = group.get("name") if isinstance(group, dict) else None
            if name in list_models() and name not in kinds:
                raise ValueError(f"'{key}.name' cannot be {name}. Use {', '.join(kinds)}.")
        return values

    @pydantic.model_validator(mode="after")
    def _check_combination(self) -> Self:
        adversarial = self.discriminator.name is not None
        if adversarial != bool(self.loss.gan.weight):
            raise ValueError(
                "'discriminator.name' and 'loss.gan.weight' go together. Set both, or neither."
            )
        needy = {
            "wavelet_start": self.wavelet_start is not None,
            "discriminator_init_from": self.discriminator_init_from,
            "discriminator.*": self.discriminator.given,
        }
        if not adversarial and (key := next((k for k, v in needy.items() if v), None)):
            raise ValueError(f"'{key}' needs a discriminator. Set 'discriminator.name'.")
        if not (self.evaluate_only or any(slot in self.loss.content for slot in _ANCHORS)):
            raise ValueError(
                "No loss ties the output to its target. Give 'loss.NAME.weight' to one of "
                f"{', '.join(_ANCHORS)}."
            )
        for key in _SCALE_OPTIONS if self._is_known else ("upscale",):
            if (factor := self.model.given.get(key, self.scale)) != self.scale:
                raise ValueError(
                    f"'model.{key}' is {factor} and 'scale' is {self.scale}. Set 'scale' alone."
                )
        for key in CHANNEL_OPTIONS if self._is_known else ():
            if (count := self.model.given.get(key, self.data.channels)) != self.data.channels:
                raise ValueError(
                    f"'model.{key}' is {count} and 'data.channels' is {self.data.channels}. Set "
                    "'data.channels' alone."
                )
        return self

    @property
    def _is_known(self) -> bool:
        """Whether we know what the generator's options mean."""
        name = self.model.name
        return name in GENERATORS | BORROWED or name.startswith(spandrel_models.PREFIX)

    @property
    def generator_options(self) -> dict[str, Any]:
        """Those of `model`, and those that follow from `scale` and the data."""
        implied = implied_options(self.scale, self.data.channels, self._is_known)
        known = self.model.resolved()
        return {key: value for key, value in implied.items() if key in known} | self.model.given

    @property
    def discriminator_options(self) -> dict[str, Any]:
        """Those that follow from the data. Grey images too have three wavelet bands."""
        channels = self.data.channels if self.wavelet_start is None else 3
        return {"num_in_ch": channels, "in_ch": channels}
