"""Where a file's values act otherwise than in neosr, because a fault of neosr's is repaired."""

from collections.abc import Iterator

from jaxtrain.systems.neosr.option_file import tables


def notes(train: tables.Training, data: tables.TrainingSet, *, use_amp: bool) -> Iterator[str]:
    """A warning for each, since the values may have been tuned with the fault."""
    if data.accumulate > 1:
        yield "keys that count batches, such as 'eco_init', are divided by 'accumulate'."
    if data.accumulate % 2 == 0:
        yield (
            f"an update takes 'accumulate' = {data.accumulate} batches, where neosr's takes "
            f"{data.accumulate // 2}. So 'lr' meets twice the batch, for half as many updates."
        )
    if "gan_opt" in (train.model_extra or {}):
        yield (
            "'train.gan_opt' moves the generator, where in neosr 31c7022 it has no gradient. So "
            "its 'loss_weight' may need tuning."
        )
    if train.sam and train.scheduler:
        yield "'train.scheduler' goes on after 'sam_init', where in neosr F-SAM ignores it."
    if use_amp and str(train.optim_g.get("type")).lower() == "soap_sf":
        yield (
            "soap_sf trains every kernel, where under neosr's 'use_amp' those larger than 1 × 1 "
            "never move. So its 'lr' may need tuning."
        )
