"""timm's `args.yaml`, against what timm makes of the same values."""

import sys
from argparse import Namespace
from pathlib import Path

import jax
import numpy as np
import pytest
import timm
import timm.scheduler
import torch
import yaml

import jaxtrain
from jaxtrain.config import option_files
from jaxtrain.config.tasks import create_task
from jaxtrain.errors import UsageError
from jaxtrain.optim.phases import phased_schedule
from jaxtrain.optim.settings import OptimizerSettings
from jaxtrain.systems.timm.models import PORTS

# What its script writes when it is given only the data.
DEFAULTS = yaml.safe_load("""{
    aa: null, amp: false, amp_dtype: float16, aug_repeats: 0, aug_splits: 0, batch_size: 128,
    bce_loss: false, bce_pos_weight: null, bce_sum: false, bce_target_thresh: null, bn_eps: null,
    bn_momentum: null, channels_last: false, checkpoint_hist: 10, class_map: '', clip_grad: null,
    clip_mode: norm, color_jitter: 0.4, color_jitter_prob: null, cooldown_epochs: 0, crop_pct: null,
    cutmix: 0.0, cutmix_minmax: null, data: null, data_dir: /data/pets, dataset: '',
    dataset_download: false, decay_epochs: 90, decay_milestones: [90, 180, 270], decay_rate: 0.1,
    device: cuda, device_modules: null, dist_bn: reduce, drop: 0.0, drop_block: null,
    drop_connect: null, drop_path: null, epoch_repeats: 0.0, epochs: 300, eval_metric: top1,
    experiment: '', fast_norm: false, fuser: '', gaussian_blur_prob: null, gp: null,
    grad_accum_steps: 1, grad_checkpointing: false, grayscale_prob: null, head_init_bias: null,
    head_init_scale: null, hflip: 0.5, img_size: null, in_chans: null, initial_checkpoint: '',
    input_size: null, interpolation: '', jsd_loss: false, layer_decay: null,
    layer_decay_min_scale: 0, layer_decay_no_opt_scale: null, local_rank: 0, log_interval: 50,
    log_wandb: false, lr: null, lr_base: 0.1, lr_base_scale: '', lr_base_size: 256,
    lr_cycle_decay: 0.5, lr_cycle_limit: 1, lr_cycle_mul: 1.0, lr_k_decay: 1.0, lr_noise: null,
    lr_noise_pct: 0.67, lr_noise_std: 1.0, mean: null, min_lr: 0, mixup: 0.0, mixup_mode: batch,
    mixup_off_epoch: 0, mixup_prob: 1.0, mixup_switch_prob: 0.5, model: resnet50, model_dtype: null,
    model_ema: false, model_ema_decay: 0.9998, model_ema_force_cpu: false, model_ema_warmup: false,
    model_kwargs: {}, momentum: 0.9, naflex_loader: false, naflex_max_seq_len: 576, no_aug: false,
    no_ddp_bb: false, no_prefetcher: false, no_resume_opt: false, num_classes: null, opt: sgd,
    opt_betas: null, opt_eps: null, opt_kwargs: {}, output: '', patience_epochs: 10, pin_mem: false,
    pretrained: false, pretrained_path: null, ratio: [0.75, 1.3333333333333333], recount: 1,
    recovery_interval: 0, remode: pixel, reprob: 0.0, resplit: false, resume: '',
    save_images: false, scale: [0.08, 1.0], sched: cosine, sched_on_updates: false, seed: 42,
    smoothing: 0.1, split_bn: false, start_epoch: null, std: null, sync_bn: false,
    synchronize_step: false, torchcompile: null, torchscript: false, train_crop_mode: null,
    train_interpolation: random, train_split: train, tta: 0, use_multi_epochs_loader: false,
    val_split: validation, validation_batch_size: null, vflip: 0.0, wandb_tags: [],
    warmup_epochs: 5, warmup_lr: 1.0e-05, warmup_prefix: false, weight_decay: 2.0e-05,
    worker_seeding: all, workers: 4
}""")


def write(**values):
    Path("args.yaml").write_text(yaml.safe_dump(DEFAULTS | values))
    return Namespace(**DEFAULTS | values)


def read(overrides=None, **values):
    write(**values)
    return create_task(jaxtrain.load_config("args.yaml", overrides).to_dict()).settings


def test_the_defaults_need_no_timm_and_get_one_note(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    s = read()
    assert (s.model.name, s.model.given["num_classes"], s.batch_size) == ("resnet50", 1000, 128)
    assert (s.optimizer.lr, s.optimizer.nesterov, s.optimizer.clip_grad) == (0.05, True, None)
    assert (s.data.crop_pct, s.data.color_jitter, s.label_smoothing) == (0.95, 0.4, 0.1)
    [note] = capsys.readouterr().err.splitlines()
    assert "--config.world_size=N" in note
    with pytest.raises(UsageError, match=r"needs timm to build .*--config\.model=resnet50 "):
        read(model="resnet50.tv_in1k")


def test_a_modern_recipe():
    s = read(
        {"world_size": "8", "data.source": "digits"},
        model="vit_small_patch16_224",
        aa="rand-m9-mstd0.5-inc1",
        aug_repeats=3,
        drop_path=0.1,
        reprob=0.25,
        opt="adamw",
        lr_base=5e-4,
        grad_accum_steps=2,
        batch_size=64,
        amp=True,
        model_ema=True,
    )
    assert (s.model.name, s.model.given["drop_path_rate"]) == ("cls_vit_small_patch16_224", 0.1)
    assert (s.data.auto_augment, s.data.color_jitter) == ("rand-m9-mstd0.5-inc1", None)
    assert (s.data.aug_repeats, s.data.erasing, s.data.source) == (3, 0.25, "digits")
    assert (s.batch_size, s.accum_steps, s.optimizer.lr) == (1024, 2, 1e-3)
    assert (s.precision, s.best_metric, s.ema_decay) == ("float16", "ema_accuracy", 0.9998)


@pytest.mark.parametrize("name", PORTS)
def test_a_port_has_the_defaults_that_timm_publishes(name):
    port, theirs = PORTS[name], timm.models.get_pretrained_cfg(name)
    assert port.name in jaxtrain.list_models()
    assert port.data == {key: getattr(theirs, key) for key in port.data}
    assert (port.tag, port.num_classes) == (theirs.tag, theirs.num_classes)
    assert port.img_size == theirs.input_size[-1]


def test_other_weights_options_and_models_are_looked_up_in_timm():
    s = read(model="resnet50.tv_in1k")
    assert (s.model.name, s.data.interpolation, s.data.crop_pct) == ("resnet50", "bilinear", 0.875)
    s = read(model="vit_tiny_patch16_224", gp="avg")
    assert (s.model.name, s.model.given["global_pool"]) == ("timm/vit_tiny_patch16_224", "avg")
    assert {"pos_embed", "cls_token", "*.bias"} <= set(s.optimizer.no_decay)


def test_where_the_first_weights_come_from():
    def first(**values):
        write(**values)
        return option_files.read(Path("args.yaml"), {})[0]

    tuned = first(pretrained=True, num_classes=37)
    assert tuned["init_from"] == "hf://timm/resnet50.a1_in1k"
    assert tuned["finetune"]["new_head"]
    assert not first(pretrained=True)["finetune"]["new_head"]
    resumed = first(pretrained=True, resume="last.pth.tar")
    assert (resumed["init_from"], resumed["init_resumes"]) == ("last.pth.tar", True)


@pytest.mark.parametrize("on_updates", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        {},
        {"warmup_epochs": 0, "min_lr": 0.01},
        {"cooldown_epochs": 3, "min_lr": 0.01},
        {"warmup_prefix": True, "cooldown_epochs": 2},
        {"sched": "step", "decay_epochs": 2.0, "decay_rate": 0.5, "warmup_prefix": True},
        {"sched": "multistep", "decay_milestones": [5, 8], "sched_on_updates": False},
        {"sched": "constant"},
    ],
    ids=str,
)
def test_every_rate_is_timms(values, on_updates):
    values = {"lr": 0.1, "epochs": 9, "warmup_epochs": 3, "sched_on_updates": on_updates} | values
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 0.1), []
    options = timm.scheduler.scheduler_kwargs(write(**values))
    scheduler, epochs = timm.scheduler.create_scheduler_v2(
        optimizer, updates_per_epoch=4, **options
    )
    for step in range(4 * epochs):
        scheduler.step(step // 4)
        scheduler.step_update(step)
        expected.append(optimizer.param_groups[0]["lr"])
    s = read(**values)
    assert s.epochs == epochs
    ours = jax.jit(phased_schedule(s.optimizer, 4 * epochs, 4))(np.arange(4 * epochs))
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-9)


def test_what_will_not_happen_is_named(capsys):
    later = {f"later_{number}": None for number in range(20)} | {"later_feature": 3}
    s = read(vflip=0.5, mixup_mode="elem", clip_grad=0.02, clip_mode="agc", **later)
    notes = capsys.readouterr().err
    assert "ignores them: vflip=0.5, mixup_mode=elem, clip_grad=0.02, clip_mode=agc." in notes
    assert "no effect: later_feature=3." in notes
    assert s.optimizer.clip_grad is None


def test_a_key_that_works_differently_is_not_called_ignored(capsys):
    s = read(model_ema=True, model_ema_warmup=True, resume="last.pth.tar", no_resume_opt=True)
    assert s.ema_warmup and not s.init_resumes
    notes = capsys.readouterr().err
    assert "another formula" in notes and "starts at epoch 0" in notes and "ignores" not in notes


@pytest.mark.parametrize(
    ("values", "overrides", "message", "remedy"),
    [
        ({"opt": "lamb"}, {}, "'opt' is 'lamb', which jaxtrain does not support", {"opt": "adamw"}),
        ({"sched": "plateau"}, {}, "'sched' is 'plateau'", {"sched": "none"}),
        ({"bce_loss": True}, {}, "pass --config.bce_loss=none", {"bce_loss": "none"}),
        ({"aa": "v0"}, {}, "is 'v0', which names no policy", {"aa": "trivial"}),
        ({"input_size": [3, 8, 9]}, {}, "only square images", {"input_size": "3,8,8"}),
        ({"model": "resnet5O"}, {}, "timm has no model 'resnet5O'", {"model": "resnet50"}),
        ({"model": "resnet50.x"}, {}, "which timm refuses", {"model": "resnet50"}),
        ({"data_dir": None}, {}, "names no data", {"data.source": "digits"}),
        ({}, {"batch_size": 512}, "--config.world_size", {"lr": "0.2"}),
    ],
)
def test_what_has_no_stand_in_is_refused_with_a_remedy(values, overrides, message, remedy):
    with pytest.raises(UsageError, match=message):
        read(overrides, **values)
    assert read(overrides | remedy, **values).task == "classification"


def test_a_detail_of_the_warm_up_needs_its_length():
    with pytest.raises(UsageError, match=r"no effect without 'optimizer\.warmup_epochs'"):
        OptimizerSettings.parse({"warmup_lr": 1e-6})
