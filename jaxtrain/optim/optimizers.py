"""optax transformations from settings."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

import jax
import optax

from jaxtrain.interop.mapping import Tensor
from jaxtrain.optim.custom import custom_optimizer
from jaxtrain.optim.schedule_free import AdanWithIdleAverage
from jaxtrain.optim.settings import RULES, OptimizerSettings
from jaxtrain.optim.soap import ScheduleFreeSoap
from jaxtrain.plugins import is_plugin


def decays(settings: OptimizerSettings, tensor: Tensor) -> bool:
    """Whether weight decay applies. It goes by PyTorch's names, as the originals' rules do."""
    if not tensor.is_parameter or tensor.alias_of is not None:
        return False
    if len(tensor.shape) <= 1 and not settings.decay_vectors:
        return False
    return not any(fnmatchcase(tensor.name, pattern) for pattern in settings.no_decay)


def create_optimizer(
    settings: OptimizerSettings, tensors: Iterable[Tensor]
) -> Callable[[jax.Array], optax.GradientTransformation]:
    """A `ParamGroup.optimizer`. All but a user's own are `Portable`."""
    if is_plugin(settings.name):
        return custom_optimizer(settings)
    tensors = tuple(tensors)
    decayed = frozenset(t.path for t in tensors if decays(settings, t))
    rule = RULES[settings.name] if settings.schedule_free else AdanWithIdleAverage
    if rule is ScheduleFreeSoap:
        return ScheduleFreeSoap(settings, decayed, tensors)
    return rule(settings, decayed)
