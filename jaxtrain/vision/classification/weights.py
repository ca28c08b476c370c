"""The `class_weights` and `loss_weights` settings."""

import math
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np

from jaxtrain.data.text import clean
from jaxtrain.errors import UsageError, abridge
from jaxtrain.vision.classification.settings import ClassificationSettings

# A name may hold commas, so only a comma after a number ends a pair.
_PAIR = re.compile(r"(.+?)=\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*(?:,|$)")


def named_weights(
    settings: ClassificationSettings, classes: Sequence[str], *, balanced: np.ndarray
) -> np.ndarray:
    """A weight for each class: `balanced`, or 1 wherever the setting names no other."""
    text = settings.class_weights or ""
    if text == "balanced":
        return balanced
    given = {clean(name): float(weight) for name, weight in _PAIR.findall(text)}
    if _PAIR.sub("", text).strip() or not all(0 < weight < math.inf for weight in given.values()):
        raise UsageError(
            f"'class_weights' is '{text}'. Write 'balanced', or names with positive weights, "
            f"such as '{classes[0]}=2,{classes[-1]}=0.5'."
        )
    if unknown := [name for name in given if name not in classes]:
        raise UsageError(
            f"'class_weights' names {abridge(unknown)}, but the classes are {abridge(classes, 10)}."
        )
    return np.array([given.get(name, 1.0) for name in classes])


def loss_weights(settings: ClassificationSettings, parts: Collection[str]) -> dict[str, float]:
    """A weight for each part of the loss: that of the last pattern that it matches, or 1."""
    text, weights = settings.loss_weights or "", dict.fromkeys(parts, 1.0)
    if _PAIR.sub("", text).strip():
        raise UsageError(
            f"'loss_weights' is '{text}'. Write names with weights, such as 'class_loss=2'."
        )
    for pattern, weight in _PAIR.findall(text):
        if not (matches := [name for name in parts if fnmatchcase(name, pattern.strip())]):
            raise UsageError(
                f"'loss_weights' names '{pattern}', but the losses are {abridge(parts, 10)}."
            )
        weights |= dict.fromkeys(matches, float(weight))
    return weights
