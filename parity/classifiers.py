"""Image classifiers, trained as TopoMoE's original trains them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxtrain.config.tasks import create_task
from jaxtrain.errors import UsageError
from jaxtrain.models.registry import find_architecture
from jaxtrain.systems.pytorch_framework.models.lenet import LeNetOptions
from jaxtrain.systems.subspaces.models.convnet import ConvNetOptions
from jaxtrain.systems.subspaces.models.leaky_resnet import LeakyResNetOptions
from jaxtrain.systems.topomoe.options import TopoMoEOptions
from jaxtrain.training.task import HostArrays, Task
from jaxtrain.vision.models.resnet import ResNetOptions
from jaxtrain.vision.models.vit import ViTOptions
from parity.recorded.topomoe import NO_DATA
from parity.references import lenet, published, subspaces, topomoe
from parity.subject import Subject, TorchBatch

_TRUNK = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "num_heads": 4, "num_classes": 10}
_STAGES = _TRUNK | {"depths": (1, 2), "mlp_conserve": True}
_RESNET = {"img_size": 33, "layers": (1, 2, 1, 1), "channels": (8, 8, 16, 16), "num_classes": 10}

SMALL_MODELS: dict[str, dict[str, Any]] = {
    "topomoe": _STAGES | {"name": "topomoe", "wiring_lambd": 0.05},
    "topomoev2": _STAGES | {"name": "topomoev2", "wiring_lambd": 0.05, "static_pool": True},
    "softmoe": _STAGES | {"name": "softmoe"},
    "quadmoe": _STAGES | {"name": "quadmoe"},
    "resnet": _RESNET | {"name": "resnet"},
    "resnet_bottleneck": _RESNET | {"name": "resnet", "block": "bottleneck", "img_size": 40},
    "cls_vit": _TRUNK | {"name": "cls_vit", "depth": 2},
    "dinov2": _TRUNK | {"name": "vit_small_patch14_reg4_dinov2", "depth": 2, "pos_grid": 7},
    "lenet": {"name": "lenet", "img_size": 16},
    "subspaces_convnet": {"name": "subspaces_convnet", "img_size": 9, "num_classes": 10},
    "subspaces_resnet": _RESNET | {"name": "subspaces_resnet"},
}
"""What is compared by default: a small model of each kind."""

# The decay is strong, so that decaying the wrong tensor stands out.
_OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.5, "warmup_fraction": 0.1, "min_lr_fraction": 0.05}
_CLASSES = 10


class Classifier(Subject):
    """Cross-entropy plus the model's own losses, under AdamW with clipping.

    `model` has the keys of a config's `model` group. `factory` stands in for the built-in
    reference, and is called with the options in it.
    """

    def __init__(
        self,
        model: Mapping[str, Any],
        factory: Callable[..., nn.Module] | None = None,
        *,
        batch_size: int = 8,
        optimizer: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.factory, self.batch_size = model["name"], factory, batch_size
        self.given = {k: v for k, v in model.items() if k != "name" and "drop_rate" not in k}
        self.options = find_architecture(self.name).parse(self.given, prefix="model.")
        resolved = dict(self.options)
        size, channels = resolved.get("img_size", 224), resolved.get("in_chans", 3)
        # Each class is a pattern under noise, so that there is something to learn.
        self.patterns = np.random.default_rng(0).normal(size=(_CLASSES, size, size, channels))
        self.classes = min(resolved.get("num_classes") or _CLASSES, _CLASSES)
        outputs = {key: resolved[key] for key in ("num_classes",) if key in resolved}
        config = {
            "task": "classification",
            "model": {"name": self.name, **self.given, **outputs},
            "batch_size": batch_size,
            "optimizer": _OPTIMIZER | dict(optimizer or {}),
            "metrics": (),
        }
        self.task: Task = create_task(config, NO_DATA)

    def create_reference(self) -> nn.Module:
        if self.factory is not None:
            return call_factory(self.factory, self.given)
        match self.options:
            case TopoMoEOptions():
                return topomoe.create_model(self.name, **self.given)
            case ResNetOptions():
                return published.create_resnet(self.options)
            case ViTOptions():
                return published.create_vit(self.options)
            case LeNetOptions():
                return lenet.LeNet(self.options)
            case ConvNetOptions():
                return subspaces.ConvNet(self.options)
            case LeakyResNetOptions():
                return subspaces.LeakyResNet(self.options)
        raise UsageError(
            f"'{self.name}' has no built-in PyTorch reference to compare with. Name one with "
            "--reference=module:factory."
        )

    def batch(self, step: int) -> HostArrays:
        rng = np.random.default_rng([1, step])
        labels = rng.integers(self.classes, size=self.batch_size, dtype=np.int32)
        images = self.patterns[labels] + rng.normal(size=self.patterns[labels].shape)
        images[0] *= 0.01  # only a faint image shows the ε of a norm
        return {"image": images.astype(np.float32), "label": labels}

    def losses(self, reference: nn.Module, batch: TorchBatch) -> dict[str, torch.Tensor]:
        """The model returns its logits, or a tuple of them and a dict of further losses."""
        result = reference(batch["image"])
        logits, *rest = result if isinstance(result, tuple) else (result,)
        costs = rest[0] if rest and isinstance(rest[0], dict) else {}
        class_loss = nn.functional.cross_entropy(logits, batch["label"])
        return {"loss": sum(costs.values(), class_loss), "class_loss": class_loss, **costs}

    def create_optimizer(self, reference: nn.Module) -> torch.optim.Optimizer:
        return topomoe.create_optimizer(reference, weight_decay=_OPTIMIZER["weight_decay"])

    def rate(self, step: int, steps: int) -> float:
        peak, warmup = _OPTIMIZER["lr"], int(_OPTIMIZER["warmup_fraction"] * steps)
        floor = peak * _OPTIMIZER["min_lr_fraction"]
        if step < warmup:
            return floor + (peak - floor) * step / warmup
        progress = (step - warmup) / (steps - warmup)
        return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2

    def clip(self, reference: nn.Module) -> None:
        nn.utils.clip_grad_norm_(reference.parameters(), 1.0)


def call_factory(factory: Callable[..., Any], options: Mapping[str, Any]) -> nn.Module:
    try:
        reference = factory(**options)
    except TypeError as error:
        raise UsageError(
            f"--reference cannot be called with the options {dict(options)}: {error}. Name a "
            "function that takes them and builds the model."
        ) from error
    if not isinstance(reference, nn.Module):
        raise UsageError(
            f"--reference gave a {type(reference).__name__}. It must give a torch.nn.Module."
        )
    return reference
