"""What a model's name in timm stands for: our model, and the defaults that timm attaches to it."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxtrain.errors import UsageError, headline
from jaxtrain.models.registry import find_architecture

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_HALVES = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_PREPROCESSING = "crop_pct", "crop_mode", "interpolation", "mean", "std"


@dataclass(frozen=True)
class Published:
    name: str
    """Ours."""
    tag: str
    """That of the weights which `pretrained` takes. It is empty if there are none."""
    img_size: int
    num_classes: int
    data: Mapping[str, Any]
    """The preprocessing, in our keys."""
    undecayed: tuple[str, ...] = ()
    """Patterns for the parameters that the model exempts from weight decay."""


def _port(name: str, tag: str, crop_pct: float, statistics: Mapping[str, Any]) -> Published:
    data = {"crop_pct": crop_pct, "crop_mode": "center", "interpolation": "bicubic", **statistics}
    undecayed = ("cls_token", "pos_embed", "reg_token") if "vit" in name else ()
    size, classes = (518, 0) if "dinov2" in name else (224, 1000)
    return Published(name, tag, size, classes, data, undecayed)


PORTS = {
    **{f"resnet{n}": _port(f"resnet{n}", "a1_in1k", 0.95, _IMAGENET) for n in (18, 34, 50)},
    **{
        f"vit_{size}_patch16_224": _port(
            f"cls_vit_{size}_patch16_224", f"{tuning}_in21k_ft_in1k", 0.9, _HALVES
        )
        for size in ("tiny", "small", "base", "large")
        for tuning in ["augreg2" if size == "base" else "augreg"]
    },
    **{
        f"deit_{size}_patch16_224": _port(f"cls_vit_{size}_patch16_224", "fb_in1k", 0.9, _IMAGENET)
        for size in ("tiny", "small", "base")
    },
    **{
        name: _port(name, "lvd142m", 1.0, _IMAGENET)
        for size in ("small", "base", "large")
        for name in (f"vit_{size}_patch14_dinov2", f"vit_{size}_patch14_reg4_dinov2")
    },
}
"""The models that need no timm, by their names there."""


def find_published(name: str, options: Mapping[str, Any]) -> Published:
    """Our port of `NAME` or `NAME.TAG` if it has these options, and else timm's own model."""
    architecture, _, tag = name.partition(".")
    port = PORTS.get(architecture)
    if port and not _takes(port.name, options):
        port = None
    if port and tag in ("", port.tag):
        return port
    try:
        timm = importlib.import_module("timm")
    except ImportError:
        plain = f", or pass --config.model={architecture} and its preprocessing" if port else ""
        raise UsageError(
            f"'model' is '{name}', and jaxtrain needs timm to build that model with these weights "
            f"and options. Install jaxtrain's `torch` extra{plain}."
        ) from None
    find_architecture(f"timm/{architecture}")  # which also refuses a name that loads from elsewhere
    try:
        defaults = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        # Options can change which parameters there are, but not the patterns.
        model = None if port else timm.create_model(architecture)
    except RuntimeError as error:
        raise UsageError(f"'model' is '{name}', which timm refuses: {headline(error)}") from None
    patterns = tuple(sorted(getattr(model, "no_weight_decay", tuple)()))
    found = Published(
        f"timm/{architecture}",
        (defaults.tag or "") if defaults.has_weights else "",
        defaults.input_size[-1],
        defaults.num_classes,
        {key: getattr(defaults, key) for key in _PREPROCESSING},
        patterns,
    )
    return replace(found, name=port.name, undecayed=port.undecayed) if port else found


def _takes(name: str, options: Mapping[str, Any]) -> bool:
    try:
        find_architecture(name).parse(options)
    except UsageError:
        return False
    return True
