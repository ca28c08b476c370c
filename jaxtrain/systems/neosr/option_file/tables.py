"""The tables of neosr's TOML files, with its keys and defaults."""

from typing import Annotated, Any, Literal, Self

import pydantic

from jaxtrain.schema import Count, NonNegative, Options, Size

Table = dict[str, Any]


class DataSet(Options):
    color: Literal["y", "rgb"] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    filename_tmpl: str | None = None
    meta_info: str | None = None
    meta_info_file: str | None = None

    num_worker_per_gpu: Count | Literal["auto"] = 4
    pin_memory: bool = True
    persistent_workers: bool = True
    prefetch_mode: str | None = None
    num_prefetch_queue: Count = 1
    io_backend: Table | None = None

    @pydantic.model_validator(mode="after")
    def _check_lists(self) -> Self:
        if self.meta_info and self.meta_info_file not in (None, "", self.meta_info):
            raise ValueError("'meta_info' and 'meta_info_file' name different files. Keep one.")
        return self

    @property
    def listing(self) -> str | None:
        """The file that lists the images to use. Its key has two names."""
        return self.meta_info or self.meta_info_file or None


class TrainingSet(DataSet):
    """Its other keys are those of `degradations`, which neosr merges into this table."""

    model_config = pydantic.ConfigDict(extra="allow")

    name: str | None = None
    type: Literal["paired", "otf"]
    dataroot_gt: str
    dataroot_lq: str | None = None
    patch_size: Size
    batch_size: Size
    accumulate: Annotated[Count, pydantic.AfterValidator(lambda count: count or 1)] = 1
    dataset_enlarge_ratio: Size = 1
    use_hflip: bool = True
    use_rot: bool = True
    augmentation: list[str] | None = None
    aug_prob: list[NonNegative] | None = None


class ValidationSet(DataSet):
    name: str
    type: Literal["paired", "single"]
    dataroot_gt: str | None = None
    dataroot_lq: str | None = None
    save_img: bool = True


class Metric(Options):
    type: str
    better: Literal["higher", "lower"] | None = None
    crop_border: Count | None = None
    test_y_channel: bool | None = None


class Validation(Options):
    val_freq: Size | None = None
    tile: int = -1
    save_img: bool = True
    save_lq: bool = True
    suffix: str | None = None
    pbar: bool = True
    metrics: dict[str, Metric] = pydantic.Field(default={})


class Paths(Options):
    pretrain_network_g: str | None = None
    pretrain_network_d: str | None = None
    param_key_g: str | None = None
    param_key_d: str | None = None
    strict_load_g: bool = True
    strict_load_d: bool = True
    resume_state: str | None = None
    ignore_resume_networks: list[str] | None = None
    print_network: bool = False
    experiments_root: str = "experiments"
    results_root: str = "experiments/results"


class Training(Options):
    """Its other keys are the losses, as `SLOT_opt`."""

    model_config = pydantic.ConfigDict(extra="allow")

    ema: float = -1
    grad_clip: bool = True
    clamp: bool = True
    warmup_iter: int = -1
    match_lq_colors: bool = False
    match_lq: bool = False
    wavelet_guided: bool = False
    wavelet_init: int = 0
    sam: Literal["fsam", "FSAM"] | None = None
    sam_init: int = -1
    eco: bool = False
    eco_schedule: str = "sigmoid"
    eco_init: Count = 15000
    eco_iters: Size = 80000
    optim_g: Table
    optim_d: Table | None = None
    scheduler: Table | None = None


class Wandb(Options):
    project: str | None = None
    resume_id: str | None = None


class Logger(Options):
    total_iter: Size = 1_000_000
    save_checkpoint_freq: Size | None = None
    use_tb_logger: bool = True
    save_tb_img: bool = False
    print_freq: Size = 100
    wandb: Wandb = Wandb()
