"""The settings of classification."""

from typing import ClassVar, Literal, Self

import pydantic

from jaxtrain.data.normalising import Norm
from jaxtrain.models.settings import ModelSettings
from jaxtrain.optim.settings import OptimizerSettings
from jaxtrain.schema import Fraction, NonNegative, Operational, Probability, Several, Size
from jaxtrain.settings import Settings
from jaxtrain.vision.images.settings import ImageSettings

Metric = Literal["accuracy", "attn_entropy"]
FigureName = Literal[
    "image_grid", "attention_maps", "pool_maps", "expert_maps", "feature_maps", "adjacency"
]


class ClassifiedImages(ImageSettings):
    norm: Norm | None = None
    """In place of `mean` and `std`: `limits` to ±1, or the training part's own mean and one or
    three of its deviations."""
    limits: tuple[float, float] = (0.0, 255.0)
    """The pixel values that `threshold` clips to."""
    reduced_decoding: bool = False
    """Decode a training JPEG at half its size or less, if its crop still fills the input. Without
    it, the `fast` transforms do so only if the crop keeps twice the input's side."""

    @pydantic.model_validator(mode="after")
    def _check_norm(self) -> Self:
        if self.norm and (self.mean or self.std):
            raise ValueError(
                "'data.norm' takes the place of 'data.mean' and 'data.std'. Set it, or those two, "
                "to None."
            )
        if self.limits[0] >= self.limits[1]:
            raise ValueError(f"'data.limits' is {self.limits}. Give the lower end first.")
        return self


class ClassificationSettings(Settings):
    inference_keys: ClassVar = ("model", "loss_weights", "data.bit_depth")

    label_smoothing: Fraction = 0.0
    """The share of each training target that is spread over all classes."""
    class_weights: str | None = None
    """Weights in the training loss: `balanced`, or some classes by name, as in `cat=2,dog=0.5`."""
    loss_weights: str | None = None
    """Weights of the loss's parts by name or pattern, as in `class_loss=2,*wiring_cost=0.5`."""
    mixup: NonNegative = 0.0
    """The α of mixup's Beta(α, α). 0 turns it off."""
    cutmix: NonNegative = 0.0
    """The α of cutmix. With both on, each batch gets one of them at even odds."""
    mix_prob: Probability = 1.0
    """The share of batches that are mixed."""
    metrics: Operational[Several[Metric]] = ("accuracy", "attn_entropy")
    """What is logged beside the losses."""
    top_k: Operational[Several[Size]] = ()
    """For each k, `top{k}_accuracy` is logged: how often a label is among the k highest outputs."""
    figures: Operational[Several[FigureName]] = (
        "image_grid",
        "attention_maps",
        "pool_maps",
        "expert_maps",
        "feature_maps",
    )
    """What is drawn beside the curves, as far as the model has it."""
    model: ModelSettings = ModelSettings(name="topomoe_tiny_2s_patch16_128")
    optimizer: OptimizerSettings = OptimizerSettings()
    data: ClassifiedImages = ClassifiedImages()

    @pydantic.model_validator(mode="after")
    def _check_boosting(self) -> Self:
        if self.boost_epochs and (self.mixup or self.cutmix):
            raise ValueError(
                "'boost_epochs' weighs single images, which 'mixup' and 'cutmix' blend. Set one "
                "or the others to 0."
            )
        return self
