"""Parameter groups that follow the `optimizer` group of a config."""

from typing import Any

from flax import nnx

from jaxtrain.interop.mapping import tensor_map
from jaxtrain.optim.optimizers import create_optimizer
from jaxtrain.optim.schedules import create_schedule
from jaxtrain.optim.settings import OptimizerSettings
from jaxtrain.training.task import ParamGroup, RunLength


def create_group(
    name: str,
    settings: OptimizerSettings,
    model: nnx.Module,
    length: RunLength,
    *,
    prefix: str = "",
    **fields: Any,
) -> ParamGroup:
    """Of the parameters whose paths start with `prefix`. `fields` are those of `ParamGroup`."""
    return ParamGroup(
        name,
        create_optimizer(settings, tensor_map(model)),
        create_schedule(settings, length.steps, length.steps_per_epoch),
        select=lambda path: path.startswith(prefix),
        clip_norm=settings.clip_grad or None,
        **fields,
    )
