"""The settings of visual-semantic subspaces."""

from typing import Any, ClassVar, Literal

import pydantic

from jaxtrain.models.settings import ModelSettings
from jaxtrain.optim.settings import OptimizerSettings
from jaxtrain.schema import Count, Fraction, NonNegative, Operational, Probability, Size
from jaxtrain.settings import Settings
from jaxtrain.vision.images.settings import ImageSettings

Kernel = Literal["linear", "gaussian"]


class AttributeSettings(ImageSettings):
    attributes: str | None = None
    """The labels to learn, from the source's: `Male,Bald`, or unions as in `pet=cat+dog,wolf`.
    All by default, but the built-in digits get even, large, prime, loop and straight."""
    drop_unlabelled: bool = False
    """Leave the images that have none of the labels out of every split."""
    sampler: Literal["shuffle", "minterms"] = "shuffle"
    """`minterms` gives each batch equal shares of some minterms, drawn with replacement."""
    minterms_per_batch: Size | None = None
    """How many those are. The number of labels by default."""
    cut_top: Fraction = 0.0
    """The share of an image's rows that is cut off its top, before any other crop."""


class SubspacesSettings(Settings):
    lower_is_better: ClassVar = (*Settings.lower_is_better, "kernel_between")
    inference_keys: ClassVar = (
        *("model", "kernel", "dim_out", "alpha", "beta", "support_size", "batch_size"),
        *("data.attributes", "data.drop_unlabelled", "data.cut_top", "data.bit_depth"),
    )

    kernel: Kernel = "linear"
    """How embeddings are compared. Under `gaussian` the model has one more output, a scale."""
    dim_out: Size = 25
    """The width of an embedding, where the model has a head. At least the number of labels."""
    alpha: Probability = 0.99
    """The weight of the embeddings' own nuclear norm, which the loss subtracts."""
    beta: NonNegative = 0.05
    """The weight of their largest singular value, squared."""
    support_size: Size = 512
    """The most embeddings that a minterm of the gaussian kernel is fitted to, and keeps."""
    train_metrics_every: Count = 50
    """Updates between the batches that `train_accuracy` and `train_auprc` score. 0 scores none."""
    refit_from: Operational[str | None] = None
    """A data source. Minterms are fitted to its training split, in place of the saved ones."""
    model: ModelSettings = ModelSettings(name="subspaces_resnet18")
    optimizer: OptimizerSettings = OptimizerSettings()
    data: AttributeSettings = AttributeSettings()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _lift_from_model(cls, values: Any) -> Any:
        """The original has these two under `model`. Here they apply to any model."""
        if not isinstance(values, dict) or not isinstance(values.get("model"), dict):
            return values
        model = dict(values["model"])
        lifted = {key: model.pop(key) for key in ("kernel", "dim_out") if key in model}
        return values | lifted | {"model": model}
