"""The YAML files of visual-semantic subspaces, which Hydra reads there."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pydantic

from jaxtrain.config.option_schema import OptionFile, without_effect
from jaxtrain.errors import UsageError, suggest
from jaxtrain.schema import (
    Count,
    Fraction,
    NonNegative,
    Options,
    Positive,
    Probability,
    Size,
    flatten,
)
from jaxtrain.systems.subspaces import presets
from jaxtrain.systems.subspaces.hydra import compose
from jaxtrain.systems.subspaces.settings import Kernel

_REFERENCE = re.compile(r"\$\{([^{}]*)\}")

# Where torchvision, or unpacking a download, leaves each data set.
_FOLDERS = {
    "MNIST": "MNIST/raw",
    "FASHIONMNIST": "FashionMNIST/raw",
    "CIFAR10": "cifar-10-batches-py",
    "CIFAR100": "cifar-100-python",
    "CELEBA": "celeba",
    "CXR14": "cxr14",
}

_WITHOUT_MEANING = {
    "hydra": "pass --workdir",
    "general.experiment_path": "pass --workdir",
    "general.device": "JAX_PLATFORMS chooses the devices",
    "general.distributed": "every device is used",
    **{
        f"{group}.{key}": "see 'data.prefetch'"
        for group in ("train", "val")
        for key in ("pin_memory", "persistent_workers")
    },
    "val.num_workers": "see 'data.threads'",
}


class _General(Options):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    name: str | None = None
    root: str = "."
    experiment_path: str | None = None
    device: str | None = None
    distributed: bool = False
    seed: Count = 13
    img_size: Size = 40


class _Optimizer(Options):
    lr: NonNegative = 1e-4
    momentum: Fraction = 0.98
    weight_decay: NonNegative = 0.0
    clip_grad_norm: NonNegative | None = None


class _Scheduler(Options):
    gamma: Positive = 0.5
    step_size: Size = 400


class _Coefficients(Options):
    alpha: Probability = 0.99
    beta: NonNegative = 0.05


class _Loader(Options):
    dataset: str | None = None
    batch_size: Size = 512
    pin_memory: bool = True
    num_workers: Count = 4
    persistent_workers: bool = True

    @pydantic.field_validator("dataset")
    @classmethod
    def _in_any_case(cls, name: str | None) -> str | None:
        return name.upper() if name and name.upper() in presets.DATASETS else name


class _Train(_Loader):
    max_epochs: Size = 1000
    max_steps: Size | None = None
    optimizer: _Optimizer = _Optimizer()
    scheduler: _Scheduler = _Scheduler()
    loss_coefs: _Coefficients = _Coefficients()


class _Model(Options):
    backbone: str = "resnet18"
    dim_out: Size = 25
    dim_in: Size = 3
    kernel: Kernel = "linear"
    pretrained: str | None = None


class SubspacesOptions(OptionFile):
    task: ClassVar[str] = "subspaces"

    defaults: tuple[()] = ()
    """It marks a file as Hydra's. `load` has used up its entries."""
    hydra: dict[str, Any] | None = None
    general: _General = _General()
    train: _Train = _Train()
    val: _Loader = _Loader()
    model: _Model = _Model()

    @classmethod
    def load(cls, path: Path) -> dict[str, Any]:
        return compose(path)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _resolve_references(cls, values: dict[str, Any]) -> dict[str, Any]:
        """`${general.root}` stands for that key's value. Keys without effect are not read."""
        known = {key: field.default for key, field in cls.walk()} | flatten(values)

        def resolve(key: str, value: Any, above: tuple[str, ...] = ()) -> Any:
            if key in _WITHOUT_MEANING and not above:
                return value
            if isinstance(value, dict):
                return {k: resolve(f"{key}.{k}", v) for k, v in value.items()}
            if not isinstance(value, str):
                return value

            def look_up(match: re.Match[str]) -> Any:
                if match[1] not in known or match[1] in above:
                    raise ValueError(
                        f"'{key}' has {match[0]}, which has no value. Replace the reference with a "
                        "value."
                    )
                return resolve(match[1], known[match[1]], (*above, key))

            def spell(match: re.Match[str]) -> str:
                return "" if (found := look_up(match)) is None else str(found)

            whole = _REFERENCE.fullmatch(value)
            return look_up(whole) if whole else _REFERENCE.sub(spell, value)

        return {key: resolve(key, value) for key, value in values.items()}

    def check_overrides(self, overrides: Mapping[str, Any]) -> None:
        if not (self.train.dataset or "data.source" in overrides):
            raise UsageError(
                f"'train.dataset' is empty. Set it to one of {', '.join(_FOLDERS)}, or give data "
                "of your own with --config.data.source."
            )

    def to_settings(self) -> dict[str, Any]:
        train, model = self.train, self.model
        name, weights = self._backbone()
        optimizer = dict(train.optimizer)
        optimizer["clip_grad"] = optimizer.pop("clip_grad_norm")
        return {
            "name": self.general.name or None,
            "seed": self.general.seed,
            "epochs": train.max_epochs,
            "steps": train.max_steps,
            "batch_size": train.batch_size,
            "eval_batch_size": self.val.batch_size,
            "best_metric": "accuracy",
            "figure_epochs": 1,
            "kernel": model.kernel,
            "dim_out": model.dim_out,
            **dict(train.loss_coefs),
            "model": {
                "name": name,
                "img_size": self._image_size(),
                "in_chans": 3 if weights else model.dim_in,
            },
            "init_from": model.pretrained or weights,
            "finetune": {"partial": model.backbone == "Resnet18" and not model.pretrained},
            "optimizer": presets.SGD | optimizer | dict(train.scheduler),
            "data": presets.PLAIN_DATA | {"workers": train.num_workers} | self._data(),
        }

    def notes(self) -> Iterator[str]:
        given = {*flatten(self.model_dump(exclude_unset=True)), *self.model_fields_set}
        yield from without_effect(_WITHOUT_MEANING, (k for k in _WITHOUT_MEANING if k in given))
        if self.train.dataset:
            yield f"the default of 'data.source' is '{self._data()['source']}'."

    def _backbone(self) -> tuple[str, str | None]:
        name = self.model.backbone
        if name == "Resnet50":
            raise UsageError(
                "'model.backbone' is 'Resnet50', which the original cannot run. Choose Resnet18."
            )
        if name not in presets.BACKBONES:
            raise UsageError(
                f"'model.backbone' is '{name}', which is not a known backbone. "
                f"{suggest(name, presets.BACKBONES)}"
            )
        return presets.BACKBONES[name]

    def _image_size(self) -> int:
        return presets.IMAGE_SIZES.get(self.train.dataset or "", self.general.img_size)

    def _data(self) -> dict[str, Any]:
        name = self.train.dataset
        if self.val.dataset and self.val.dataset != name:
            raise UsageError(
                f"'val.dataset' is '{self.val.dataset}' and 'train.dataset' is '{name or ''}'. "
                "Make them equal, and score other data with `jaxtrain evaluate --data`."
            )
        if not name:
            return {}
        if name not in presets.DATASETS:
            raise UsageError(f"'train.dataset' is '{name}'. {suggest(name.upper(), _FOLDERS)}")
        return presets.DATASETS[name] | {"source": str(Path(self.general.root, _FOLDERS[name]))}
