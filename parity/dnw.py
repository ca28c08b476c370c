"""The DNW models, trained as their original trains them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from jaxtrain.systems.dnw.models.options import ImageOptions, SparseResNetOptions
from parity.classifiers import Classifier
from parity.references import dnw
from parity.references.sparse_resnet import SparseResNet

_TINY = {"img_size": 16, "dim": 24, "downsample_dim": 6, "feature_dim": 8, "prune_rate": 0.6}
_STATIC = _TINY | {"boundaries": (0, 6, 14, 24), "layers": 3}
_LIKE = {"img_size": 9, "prune_rate": 0.2, "small": True, "widths": ((6, 8), (8, 12, 12, 12))}
_SPARSE = {"img_size": 33, "layers": (1, 2, 1, 1), "channels": (8, 8, 16, 16), "num_classes": 10}

SMALL_MODELS: dict[str, dict[str, Any]] = {
    name: {"name": name, **options}
    for name, options in (
        ("dnw_static", _STATIC),
        ("dnw_discrete_time", _TINY | {"layers": 2, "graph": "td"}),
        ("dnw_continuous_time", _TINY),
        ("mobilenet_v1_cifar", {"width_mult": 0.125}),
        ("mobilenet_v1_like", _LIKE),
        ("sparse_resnet", _SPARSE | {"preset": "allsparse30"}),
    )
}

_RATE, _MOMENTUM, _DECAY = 0.01, 0.9, 0.01
# At that rate, their training magnifies rounding two to ten times with each update.
_CHAOTIC = ("dnw_continuous_time", "mobilenet_v1_cifar")


class WiredClassifier(Classifier):
    """Cross-entropy under SGD, which decays every parameter, with a cosine schedule."""

    def __init__(
        self,
        model: Mapping[str, Any],
        factory: Callable[..., nn.Module] | None = None,
        *,
        batch_size: int = 8,
    ) -> None:
        self.peak = _RATE / 100 if model["name"] in _CHAOTIC else _RATE
        optimizer = {
            "name": "sgd",
            "lr": self.peak,
            "momentum": _MOMENTUM,
            "weight_decay": _DECAY,
            "no_decay": (),
            "decay_vectors": True,
            "clip_grad": None,
            "warmup_fraction": 0.0,
            "min_lr_fraction": 0.0,
        }
        if model.get("graph") in ("td", "reg_td"):
            model = {**model, "rho": 1.0}  # as ours is with its random draws turned off
        super().__init__(model, factory, batch_size=batch_size, optimizer=optimizer)

    def create_reference(self) -> nn.Module:
        assert isinstance(self.options, ImageOptions)
        if self.factory:
            return super().create_reference()
        if isinstance(self.options, SparseResNetOptions):
            return SparseResNet(self.options)
        return dnw.create_model(self.options)

    def create_optimizer(self, reference: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(reference.parameters(), self.peak, _MOMENTUM, weight_decay=_DECAY)

    def rate(self, step: int, steps: int) -> float:
        return self.peak * (1 + math.cos(math.pi * step / steps)) / 2

    def clip(self, reference: nn.Module) -> None:
        pass
