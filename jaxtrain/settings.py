"""The settings that every task has. A task adds its own by subclassing.

A new key, or a new default, needs a line in `jaxtrain.migration`.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

import pydantic

from jaxtrain.schema import Count, Fraction, Operational, Options, Positive, Several, Size, flatten

HELD_OUT = "held_out"
"""The split that a fold validates on."""

FileFormat = Literal["npz", "mat"]


def with_global_batch(values: Mapping[str, Any], devices: int) -> dict[str, Any]:
    """A config whose `device_batch_size`, if it has a sound one, is multiplied out."""
    size = values.get("device_batch_size")
    if not isinstance(size, int | float) or size <= 0:
        return dict(values)
    return {**values, "batch_size": size * devices, "device_batch_size": None}


class DataSettings(Options):
    locations: ClassVar[tuple[str, ...]] = ("source",)
    """The keys that say where the data are, and not what is done with them."""
    source_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that describe the run's own source, and so do not apply to another."""

    source: str = "digits"
    """A path, whose kind is detected, or the name of a built-in data set."""
    train_split: str = "train"
    """The split to train on."""
    val_split: str | None = "val"
    """The split to validate on. None turns validation off."""
    test_split: Operational[str | None] = None
    """A further split that is scored at each validation, and has no say in which is the best."""
    allow_overlap: bool = False
    """Also score samples that were trained on, and accept groups that two splits share."""
    epoch_repeats: Size = 1
    """How many times an epoch holds each example."""
    aug_repeats: float = pydantic.Field(default=1.0, ge=1)
    """Repeated augmentation: the copies of each example in a batch, which are augmented apart.
    An epoch keeps its length, and so has fewer different examples."""
    threads: Operational[Size | None] = None
    """Threads that load batches, in each worker. By default they follow from the cores."""
    workers: Operational[Count | None] = None
    """Processes that load batches. With 0 the threads run in the trainer's process. By default a
    command that trains on GPUs starts one for each free core."""
    prefetch: Operational[Size] = 2
    """Batches that wait on the devices."""


class FinetuneSettings(Options):
    new_head: bool = False
    """Start the last linear layer afresh, for other classes than the weights were trained on."""
    resample_positions: bool = False
    """Interpolate position tables to the model's grid, for another image size."""
    adapt_channels: bool = False
    """Sum or spread the first convolution's kernel, between colour and grey images."""
    partial: bool = False
    """Load the tensors that fit, and start the others afresh."""
    prefix: str | None = None
    """What stands before the model's names in a file with several copies, such as `teacher`."""
    rewind_to: str | None = None
    """A second source, whose weights replace those of `init_from`. The masks of those stay."""
    freeze: Several[str] = ()
    """Patterns for the PyTorch names of the modules or tensors that training leaves alone."""
    unfreeze: Several[str] = ()
    """Exceptions to `finetune.freeze`."""


class Settings(Options):
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss", "error")
    """Words in the names of the metrics that `best_mode` auto minimises."""

    required: ClassVar[Mapping[str, Any]] = {}
    """Stand-ins for the keys that a run must set, for commands that only read the data."""

    inference_keys: ClassVar[tuple[str, ...]] = ()
    """The keys and groups that an exported model needs. By default, those that the task adds."""

    task: str
    """A built-in task, or `module:Class`."""
    name: Operational[str | None] = None
    """The run's name, which starts its default folder's. The recipe's name by default."""
    desc: Operational[str | None] = None
    """A description for the log, the summary and wandb."""
    out_dir: Operational[str] = "runs"
    """Where default run folders go."""
    seed: int = pydantic.Field(42, ge=0, lt=2**32)
    """Decides the initial weights, the data order, augmentation and dropout."""
    epochs: Size | None = 100
    """The length of the run, unless `steps` is set."""
    steps: Size | None = None
    """The length of the run in updates."""
    batch_size: Size = 256
    """Examples per update, over all devices and accumulation steps."""
    device_batch_size: Size | None = None
    """Examples per update on each device. If set, it is multiplied out to `batch_size`."""
    eval_batch_size: Operational[Size | None] = None
    """`batch_size / accum_steps` by default. It is rounded up to a multiple of the devices."""
    accum_steps: Size = 1
    """The number of parts in which a batch passes through the model."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type that layers compute in during training. Weights and evaluation stay in float32."""
    loss_scale: Positive = 65536.0
    """The first loss scale under float16."""
    matmul_precision: Literal["default", "high", "highest"] = "default"
    """For float32 products. `default` and `high` allow TF32 on GPUs; `highest` does not."""
    deterministic: Operational[bool] = False
    """Use only GPU kernels that repeat their results exactly. They are slower."""
    kernels: Operational[Literal["fused", "plain", "interpreted"]] = "fused"
    """`fused` trains with fused attention and norms on NVIDIA GPUs, and `plain` turns them off.
    `interpreted` runs them slowly on any device, to test them."""
    cpu_tuning: Operational[bool] = True
    """On CPUs, use jaxtrain's faster forms of some operations, and its allocator settings."""
    sharding: Operational[Literal["data", "fsdp"]] = "data"
    """`data` copies the state to each device; `fsdp` divides it among them."""
    fsdp_devices: Operational[Size | None] = None
    """How many devices share one copy of the state under `fsdp`. Those of one host by default."""
    remat: Operational[bool] = False
    """Recompute each block's activations in the backward pass, to save memory."""
    ema_decay: Fraction = 0.0
    """The decay of a moving average of the weights, scored as `ema_*`. 0 keeps none."""
    ema_warmup: bool = True
    """Cap the decay at (1 + t) / (10 + t), so that the average leaves the initial weights."""
    ema_start: Count = 0
    """The number of updates after each of which the average is simply set to the weights."""
    average_statistics: bool = True
    """The moving average and a schedule-free one have batch-norm statistics of their own."""
    prefer_ema: bool = False
    """Validate, draw and predict with the average alone, if there is one."""
    init_from: str | None = None
    """The first weights: a run, a checkpoint, a PyTorch or safetensors file, or `hf://OWNER/NAME`."""
    init_resumes: Operational[bool] = False
    """A new run also takes the optimizer state and step of that file, as `jaxtrain import` does."""
    init_weights: Literal["raw", "ema"] = "raw"
    """Which set `init_from` and `jaxtrain import` take, of a source that has a moving average."""
    log_every: Operational[Size] = 10
    """Updates between training rows."""
    eval_every: Operational[Count | None] = None
    """Updates between validations. One epoch by default; 0 means only at the end."""
    eval_epochs: Operational[Count] = 1
    """The same in epochs, while `eval_every` is not set."""
    eval_first: Operational[bool] = False
    """Also validate before the first update."""
    checkpoint_every: Operational[Count | None] = None
    """Updates between checkpoints, likewise. A new best is always saved."""
    checkpoint_epochs: Operational[Count] = 1
    """The same in epochs, while `checkpoint_every` is not set."""
    figure_every: Operational[Count | None] = None
    """Updates between figures. 0 means only at the end."""
    figure_epochs: Operational[Count] = 5
    """The same in epochs, while `figure_every` is not set."""
    keep_checkpoints: Operational[Count] = 2
    """How many of the latest checkpoints stay, beside the best. 0 keeps all."""
    keep_initial: Operational[bool] = False
    """Also save the state before the first update, and keep it as `checkpoints/0`."""
    best_metric: str = "loss"
    """The validation metric that picks the best checkpoint."""
    best_mode: Literal["auto", "min", "max"] = "auto"
    """`auto` minimises a loss, an error, `dists` and `kernel_between`, and maximises the rest."""
    patience: Operational[Size | None] = None
    """Early stopping: the run ends after this many validations in a row without a new best."""
    tensorboard: Operational[bool] = True
    """Write TensorBoard events."""
    wandb: Operational[bool] = False
    """Log to Weights & Biases."""
    wandb_figures: Operational[bool] = False
    """Also send wandb the figures, which show images from your data."""
    project: Operational[str] = "jaxtrain"
    """The wandb project."""
    peak_tflops: Operational[Positive | None] = None
    """One device's peak rate, for an accelerator that the built-in table lacks."""
    stall_timeout: Operational[Count] = 1800
    """Seconds for which a job of several processes may stand still before it fails. 0 waits for
    ever."""
    evaluate_only: bool = False
    """Validate the weights of `init_from` once, in place of training. Nothing is written."""
    debug: bool = False
    """Run one batch of each phase: training, validation, figures and a checkpoint."""
    folds: Count = 0
    """Cross-validate: train this many models, each without one part of the data. 0 trains one."""
    fold_kind: Literal["auto", "stratified", "grouped", "contiguous"] = "auto"
    """Cut shuffled parts with the classes' proportions, ranges of groups, or ranges of samples.
    `auto` takes the first of these that the data allow, and so never divides a group."""
    fold_groups: Size | None = None
    """Take the samples to be this many consecutive groups of one size, which folds keep whole."""
    fold_seed: int = pydantic.Field(0, ge=0, lt=2**32)
    """Decides the shuffle of stratified folds."""
    fold_split: str | None = None
    """The split that folds are cut from, such as `all`. The training split by default."""
    fold: Size | None = None
    """Train only this fold, from 1, as an ordinary run."""
    bags: Count = 0
    """Bagging: train this many models, each on its own draw with replacement, and average them."""
    bag_size: Size | None = None
    """The samples in a draw. As many as there are by default."""
    bag: Size | None = None
    """Train only this bag, from 1, as an ordinary run. In a whole run, `seed` rises by bag."""
    boost_epochs: Count = 0
    """Boosting: the epochs in a round, after which the examples are weighted anew. 0 is off."""
    ensemble_keys: Several[str] = ()
    """The predictions that bags or rounds average. All that are fractions by default."""
    noise_passes: Operational[Count] = 0
    """The noise test: evaluations of the last step, of which all but the first add noise."""
    noise_inputs: Operational[Several[str]] = ()
    """The arrays of a batch that get it, once normalised. `image`, `source` or `lq` by default."""
    noise_std: Operational[Positive] = 0.1 / 3
    """Its standard deviation."""
    save_predictions: Operational[FileFormat | None] = None
    """Write each sample's outputs on the validation and test splits, with regular checkpoints."""
    save_losses: Operational[FileFormat | None] = None
    """Write the scalars of every batch, in a file for each epoch."""
    callbacks: Several[str] = ()
    """Your own `jaxtrain.Callback` classes or objects, each as `module:attribute`."""
    finetune: FinetuneSettings = FinetuneSettings()
    data: DataSettings = DataSettings()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _count_devices(cls, values: Any) -> Any:
        """Only the product is kept, so that a stored run means the same on any devices."""
        if not isinstance(values, dict) or not values.get("device_batch_size"):
            return values
        import jax  # not at the top: data workers import this module

        return with_global_batch(values, jax.device_count())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _free_the_data(cls, values: Any) -> Any:
        """Folds take the place of the validation split, so no source need hold one out."""
        if not isinstance(values, dict) or values.get("folds") in (None, 0, "0"):
            return values
        if not isinstance(data := values.get("data", {}), dict):
            return values
        chosen = {"train_split": values["fold_split"]} if values.get("fold_split") else {}
        return values | {"data": data | chosen | {"val_split": None}}

    @pydantic.model_validator(mode="after")
    def _check_experiment(self) -> Self:
        for one, many in (("fold", "folds"), ("bag", "bags")):
            number, count = getattr(self, one), getattr(self, many)
            if number and number > count:
                raise ValueError(f"'{one}' is {number}, but '{many}' is {count}. Raise '{many}'.")
        if self.folds == 1:
            raise ValueError("One fold leaves nothing to train on. Set 'folds' to 2 or more, or 0.")
        if self.folds and self.bag and not self.fold:
            raise ValueError("'bag' names a bag of one fold. Set 'fold' too.")
        if self.folds and self.data.test_split and self.data.train_split == "all":
            raise ValueError(
                "Folds that are cut from all the data train on 'data.test_split' too. Set "
                "'fold_split' to the training split, or leave the test split out."
            )
        if self.bags and self.boost_epochs:
            raise ValueError("'bags' and 'boost_epochs' are two kinds of ensemble. Set only one.")
        if self.evaluate_only and (self.folds or self.bags):
            raise ValueError(
                "'evaluate_only' scores one model. For folds or bags, use `jaxtrain evaluate RUN`."
            )
        if (self.noise_passes > 1 or self.save_predictions) and not (self.folds or self.scored):
            key = "noise_passes" if self.noise_passes > 1 else "save_predictions"
            raise ValueError(
                f"'{key}' has no split to predict. Set 'data.val_split', 'data.test_split' or "
                f"'folds', or turn '{key}' off."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_run(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("The run has no length. Set 'epochs' or 'steps'.")
        if self.patience and (self.folds or self.bags or self.boost_epochs):
            raise ValueError(
                "'patience' would end each fold, bag or round at another step, which the held-out "
                "samples chose. Leave it out, and set the length with 'epochs'."
            )
        period = self.eval_epochs if self.eval_every is None else self.eval_every
        if self.patience and not (self.data.val_split and period):
            raise ValueError(
                "'patience' counts validations, but this run has none before its end. Set "
                "'data.val_split', and 'eval_epochs' or 'eval_every'."
            )
        if self.finetune.rewind_to and not self.init_from:
            raise ValueError("'finetune.rewind_to' keeps the masks of 'init_from'. Set that too.")
        if self.evaluate_only and not (self.init_from and self.data.val_split):
            raise ValueError("'evaluate_only' needs 'init_from' and 'data.val_split'. Set both.")
        if self.batch_size % self.accum_steps:
            raise ValueError(
                f"'accum_steps' ({self.accum_steps}) does not divide 'batch_size' "
                f"({self.batch_size}), which is the size of a whole update."
            )
        return self

    @property
    def is_member(self) -> bool:
        """Whether this is the run of one fold or bag."""
        return bool(self.fold or self.bag)

    @property
    def scored(self) -> dict[str, str]:
        """The names of the splits that a run scores, under `val` and `test`."""
        names = HELD_OUT if self.fold else self.data.val_split, self.data.test_split
        return {role: name for role, name in zip(("val", "test"), names, strict=True) if name}

    @property
    def minimises(self) -> bool:
        """Whether the best checkpoint has the lowest `best_metric`."""
        metric = self.best_metric.rpartition(".")[2]  # without the name of its layer or set
        is_lower = any(word in metric for word in self.lower_is_better)
        return is_lower if self.best_mode == "auto" else self.best_mode == "min"

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def for_inference(self) -> dict[str, Any]:
        """By dotted key, what an export says of its run. It names none of the user's files."""
        keys = self.inference_keys or type(self).model_fields.keys() - Settings.model_fields.keys()
        starts = tuple(f"{key}." for key in ("task", *keys))
        return {k: v for k, v in flatten(self.to_json()).items() if f"{k}.".startswith(starts)}

    def decisive(self) -> dict[str, Any]:
        """The settings that affect results, by dotted key."""
        idle = self.operational_keys() | (set() if self.steps is None else {"epochs"})
        return {key: value for key, value in flatten(self.to_json()).items() if key not in idle}

    def digest(self, ignore: Collection[str] = ()) -> str:
        """A short hash of what affects results. Defaults stay out, so a new key changes none."""
        changed = flatten(self.model_dump(mode="json", exclude_defaults=True)).keys() - set(ignore)
        values = {key: value for key, value in self.decisive().items() if key in changed}
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
