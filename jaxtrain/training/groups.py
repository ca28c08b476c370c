"""Parameter groups that follow the `optimizer` group of a config."""

from typing import Any

from flax import nnx

from jaxtrain.interop.mapping import tensor_map
from jaxtrain.optim.layer_decay import LayerDecay
from jaxtrain.optim.optimizers import create_optimizer
from jaxtrain.optim.phases import phased_schedule
from jaxtrain.optim.rule import Rule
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
    tensors = tensor_map(model)
    optimizer = create_optimizer(settings, tensors)
    if settings.layer_decay:
        assert isinstance(optimizer, Rule)  # the settings allow it with no other
        optimizer = LayerDecay.create(optimizer, settings, tensors, prefix)
    return ParamGroup(
        name,
        optimizer,
        phased_schedule(settings, length.steps, length.steps_per_epoch),
        select=lambda path: path.startswith(prefix),
        clip_norm=settings.clip_grad or None,
        **fields,
    )
