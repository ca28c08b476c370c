"""The `args.yaml` that timm's training script leaves in a run's folder, or takes as `--config`."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import pydantic

from jaxtrain.config.option_schema import OptionFile
from jaxtrain.errors import UsageError
from jaxtrain.schema import Count, Fraction, NonNegative, Positive, Probability, Several, Size
from jaxtrain.systems.timm.models import Published, find_published
from jaxtrain.systems.timm.optimization import OPT_KWARGS, Optimization
from jaxtrain.systems.timm.other_keys import ANOTHER_OBJECTIVE, IDLE, UNMET

_METRICS = {"top1": "accuracy", "top5": "top5_accuracy", "loss": "loss"}

_OtherKeys: Any = pydantic.create_model(
    "OtherKeys",
    __base__=OptionFile,
    **dict.fromkeys((*ANOTHER_OBJECTIVE, *UNMET, *IDLE), (Any, None)),  # type: ignore[call-overload]
)


class TimmArgs(Optimization, _OtherKeys):
    # Each release of timm adds keys. Those that are on are named in a warning.
    model_config = pydantic.ConfigDict(extra="allow")

    task: ClassVar[str] = "classification"

    data: str | None = None
    data_dir: str | None = None
    dataset: str | None = None
    train_split: str = "train"
    val_split: str | None = "validation"
    train_num_samples: Size | None = None
    val_num_samples: Size | None = None
    class_map: str | None = None
    input_key: str | None = None
    target_key: str | None = None

    model: str = "resnet50"
    model_kwargs: dict[str, Any] | None = None
    num_classes: Count | None = None
    gp: str | None = None
    drop: Fraction = 0.0
    drop_path: Fraction | None = None
    drop_connect: Fraction | None = None
    drop_block: Fraction | None = None
    bn_momentum: Positive | None = None
    bn_eps: Positive | None = None
    pretrained: bool = False
    pretrained_path: str | None = None
    initial_checkpoint: str | None = None
    resume: str | None = None
    no_resume_opt: bool = False

    img_size: Size | None = None
    in_chans: Size | None = None
    input_size: tuple[Size, Size, Size] | None = None
    crop_pct: Positive | None = None
    mean: Several[float] | None = None
    std: Several[Positive] | None = None
    interpolation: str | None = None

    no_aug: bool = False
    scale: tuple[Positive, Positive] = (0.08, 1.0)
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    train_interpolation: str | None = "random"
    hflip: Probability = 0.5
    color_jitter: NonNegative | None = 0.4
    aa: str | None = None
    aug_repeats: NonNegative = 0
    epoch_repeats: NonNegative = 0
    reprob: Probability = 0.0
    remode: str = "pixel"
    recount: Size = 1
    mixup: NonNegative = 0.0
    cutmix: NonNegative = 0.0
    mixup_prob: Probability = 1.0
    smoothing: Fraction = 0.1

    batch_size: Size = 128
    grad_accum_steps: Size = 1
    world_size: Size = 1
    """timm sets this only after it has written the file."""
    validation_batch_size: Size | None = None
    grad_checkpointing: bool = False
    amp: bool = False
    native_amp: bool = False
    apex_amp: bool = False
    amp_dtype: Literal["float16", "bfloat16"] = "float16"
    model_ema: bool = False
    model_ema_decay: Fraction = 0.9998
    model_ema_warmup: bool = False

    seed: Count = 42
    eval_metric: Literal["top1", "top5", "loss"] = "top1"
    val_interval: Size = 1
    log_interval: Size = 50
    checkpoint_hist: Size = 10
    output: str | None = None
    experiment: str | None = None
    log_wandb: bool = False
    wandb_project: str | None = None

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.grad_accum_steps * self.world_size

    def check_overrides(self, overrides: Mapping[str, Any]) -> None:
        if not self.lr and "batch_size" in overrides and "optimizer.lr" not in overrides:
            raise UsageError(
                "the learning rate is computed from 'lr_base' and timm's global batch size, so it "
                "would not follow your 'batch_size'. Give the run's number of GPUs with "
                "--config.world_size in place of 'batch_size', or set the learning rate with "
                "--config.lr."
            )
        if on := [key for key in ANOTHER_OBJECTIVE if getattr(self, key)]:
            flags = " ".join(f"--config.{key}=none" for key in on)
            raise UsageError(
                f"jaxtrain does not support {' and '.join(map(repr, on))}, so the run would "
                "optimise a different objective than in timm. To train with plain cross-entropy, "
                f"pass {flags}."
            )
        if not (self.data_dir or self.data or self.dataset or "data.source" in overrides):
            raise UsageError("the file names no data. Give the data with --config.data.source.")

    def to_settings(self) -> dict[str, Any]:
        options = self._model_options()
        published = find_published(self.model, options)
        options.setdefault("img_size", published.img_size)
        # Without the option timm keeps the published head, whatever the data.
        if classes := options.pop("num_classes", published.num_classes):
            options["num_classes"] = classes
        is_mixed = self.amp or self.native_amp or self.apex_amp
        settings = self._first_weights(published, classes) | {
            "model": {"name": published.name} | options,
            "data": self._source() | self._preprocessing(published, options) | self._augmentation(),
            "optimizer": self.optimizer(self.global_batch, published.undecayed),
            "epochs": self.all_epochs(),
            "batch_size": self.global_batch,
            "accum_steps": self.grad_accum_steps,
            "eval_batch_size": self.validation_batch_size,
            "precision": self.amp_dtype if is_mixed else "float32",
            "remat": self.grad_checkpointing,
            "label_smoothing": self.smoothing,
            "mixup": self.mixup,
            "cutmix": self.cutmix,
            "mix_prob": self.mixup_prob,
            "seed": self.seed,
            "top_k": (5,),
            "best_metric": "ema_" * self.model_ema + _METRICS[self.eval_metric],
            "eval_epochs": self.val_interval,
            "log_every": self.log_interval,
            "keep_checkpoints": self.checkpoint_hist,
            "name": self.experiment or self.model,
            "wandb": self.log_wandb,
        }
        if self.model_ema:  # timm's first update copies the weights
            settings |= {"ema_decay": self.model_ema_decay, "ema_start": 1}
            settings["ema_warmup"] = self.model_ema_warmup
        return settings | _given(out_dir=self.output, project=self.wandb_project)

    def notes(self) -> Iterator[str]:
        if "world_size" not in self.model_fields_set:
            yield (
                "timm does not record the number of GPUs, so jaxtrain assumes one GPU and a global "
                f"batch of {self.global_batch:,} images. If the run had more GPUs, pass "
                "--config.world_size=N."
            )
        if self.world_size > 1 and not self.sync_bn:
            yield (
                "batch norm in jaxtrain uses the statistics of the global batch, as timm does only "
                "with sync_bn."
            )
        if self.model_ema and self.model_ema_warmup:
            yield "model_ema_warmup turns on 'ema_warmup', which has another formula than timm's."
        if self.resume and self.no_resume_opt:
            yield "with no_resume_opt, the run starts at epoch 0, not at the checkpoint's epoch."
        unmet = {k: v for k, same in UNMET.items() if (v := getattr(self, k)) and v != same}
        if self.clip_grad and self.clip_mode != "norm":
            unmet |= {"clip_grad": self.clip_grad, "clip_mode": self.clip_mode}
        if self.epoch_repeats % 1:
            unmet["epoch_repeats"] = self.epoch_repeats
        kwargs = (self.opt_kwargs or {}).items()
        unmet |= {f"opt_kwargs.{key}": value for key, value in kwargs if key not in OPT_KWARGS}
        if unmet:
            yield f"jaxtrain does not support these keys, and ignores them: {_listed(unmet)}."
        if unknown := {key: value for key, value in (self.model_extra or {}).items() if value}:
            yield f"jaxtrain does not know these keys, which have no effect: {_listed(unknown)}."

    def _model_options(self) -> dict[str, Any]:
        channels, size = self.in_chans, self.img_size
        if self.input_size:
            channels, size, width = self.input_size
            if size != width:
                raise UsageError(
                    f"'input_size' is {self.input_size}, but jaxtrain supports only square images. "
                    "Make the height and the width equal."
                )
        options = _given(
            img_size=size,
            in_chans=channels,
            num_classes=self.num_classes,
            global_pool=self.gp,
            drop_rate=self.drop,
            drop_path_rate=self.drop_path or self.drop_connect,
            drop_block_rate=self.drop_block,
            bn_momentum=self.bn_momentum,
            bn_eps=self.bn_eps,
        )
        return options | (self.model_kwargs or {})

    def _first_weights(self, published: Published, classes: int) -> dict[str, Any]:
        if file := self.resume or self.initial_checkpoint:
            return {"init_from": file, "init_resumes": bool(self.resume) and not self.no_resume_opt}
        if not (self.pretrained or self.pretrained_path):
            return {}
        if not (self.pretrained_path or published.tag):
            raise UsageError(
                f"timm has no weights for '{self.model}'. Pass --config.pretrained=false."
            )
        on_hub = f"hf://timm/{self.model.partition('.')[0]}.{published.tag}"
        changes = {"resample_positions": True, "adapt_channels": True}
        return {
            "init_from": self.pretrained_path or on_hub,
            "finetune": changes | {"new_head": not classes or classes != published.num_classes},
        }

    def _source(self) -> dict[str, Any]:
        kind, _, name = (self.dataset or "").partition("/")
        folder = self.data_dir or self.data
        if kind in ("hfds", "hfids", "tfds"):
            place = _given(source=f"{kind.replace('hfids', 'hfds')}/{name}", data_dir=folder)
        else:
            place = {"source": folder or self.dataset or ""}
        if kind in ("hfids", "tfds", "wds"):  # timm limits only streams
            place |= _given(train_samples=self.train_num_samples, val_samples=self.val_num_samples)
        return place | {
            **_given(image_column=self.input_key, label_column=self.target_key),
            **_given(classes=self.class_map),
            "train_split": self.train_split,
            "val_split": self.val_split or None,
            "exif": False,
            "epoch_repeats": max(int(self.epoch_repeats), 1),
            "aug_repeats": max(self.aug_repeats, 1),
        }

    def _preprocessing(self, published: Published, options: Mapping[str, Any]) -> dict[str, Any]:
        data = dict(published.data) | _given(
            crop_pct=self.crop_pct, interpolation=self.interpolation, mean=self.mean, std=self.std
        )
        if options.get("in_chans") == 1:  # timm then averages the published colours
            data |= {key: (sum(data[key]) / len(data[key]),) for key in ("mean", "std")}
        return data

    def _augmentation(self) -> dict[str, Any]:
        if self.no_aug:  # the central square
            return {"train_crop": "padded", "padding": 0}
        return {
            "scale": self.scale,
            "ratio": self.ratio,
            "train_interpolation": self.train_interpolation or None,
            "hflip": self.hflip,
            "auto_augment": self.aa or None,
            # A policy turns timm's jitter off, unless it is that of DeiT III.
            "color_jitter": None if self.aa and "3a" not in self.aa else self.color_jitter,
            "erasing": self.reprob,
            "erasing_mode": self.remode,
            "erasing_count": self.recount,
        }


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())
