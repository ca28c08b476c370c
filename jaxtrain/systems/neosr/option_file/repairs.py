"""Where a file's values act otherwise than in neosr, because a fault of neosr's is repaired."""

from collections.abc import Iterator

from jaxtrain.systems.neosr.option_file import tables


def notes(train: tables.Training, data: tables.TrainingSet, *, use_amp: bool) -> Iterator[str]:
    """A warning for each, since the values may have been tuned with the fault."""
    if data.accumulate > 1:
        yield (
            "keys that count batches, such as 'eco_init', are divided by 'accumulate', because "
            "jaxtrain counts updates."
        )
    if data.accumulate % 2 == 0:
        yield (
            f"an update takes 'accumulate' = {data.accumulate} batches, where neosr's takes "
            f"{data.accumulate // 2}. So jaxtrain makes half as many updates from the same data, "
            "each with twice the batch size, and 'lr' may need tuning."
        )
    if "gan_opt" in (train.model_extra or {}):
        yield (
            "'train.gan_opt' trains the generator in jaxtrain, whereas in neosr 31c7022 it gives "
            "the generator no gradient. So its 'loss_weight' may need tuning."
        )
    if train.sam and train.scheduler:
        yield (
            "'train.scheduler' keeps changing the learning rate after 'sam_init', whereas in neosr "
            "F-SAM ignores it."
        )
    if use_amp and str(train.optim_g.get("type")).lower() == "soap_sf":
        yield (
            "soap_sf trains every convolution kernel in jaxtrain, whereas in neosr with 'use_amp' "
            "the kernels larger than 1 × 1 are never updated. So its 'lr' may need tuning."
        )
