"""neosr's TOML files."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import jaxtrain
from jaxtrain.tasks import create_task

HEAD = """
name = "mine"
model_type = "image"
scale = 2
[network_g]
type = "compact"
num_feat = 4
num_conv = 1
"""
TRAINING = f"""{HEAD}
[datasets.train]
type = "paired"
dataroot_gt = "gt"
dataroot_lq = "lq"
patch_size = 8
batch_size = 2
[train]
ema = 0.9
[train.optim_g]
type = "Adan_SF"
lr = 1e-3
schedule_free = true
[train.pixel_opt]
type = "chc_loss"
[logger]
total_iter = 50
"""
PSNR = '[val.metrics.p]\ntype = "calculate_psnr"\n'


def settings(text, **overrides):
    Path("options.toml").write_text(text)
    changes = {key.replace("__", "."): value for key, value in overrides.items()}
    return create_task(jaxtrain.load_config("options.toml", changes).to_dict()).settings


def test_batches_are_for_each_device_and_counts_of_batches_become_updates():
    s = settings(
        TRAINING,
        datasets__train__accumulate="3",
        train__eco="true",
        train__eco_iters="300",
        train__warmup_iter="31",
        steps="7",
    )
    assert (s.batch_size, s.accum_steps, s.steps) == (2 * 3 * 4, 3, 7)
    assert (s.eco.end, s.optimizer.warmup_steps) == (100, 11)
    assert (s.optimizer.name, s.optimizer.beta2, s.optimizer.clip_grad) == ("adan_sf", 0.92, 1.0)
    assert (s.loss.pixel.type, s.ema_decay, s.data.val_split) == ("chc", 0.9, None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Adan_SF", "soap_sf", "soap_sf, which is not supported"),
        ('"compact"', '"omnisr"', "lacks neosr's generator 'omnisr'"),
        ("[logger]", '[val.metrics.q]\ntype = "calculate_topiq"\n[logger]', "calculate_topiq"),
        ("[logger]", '[train.fdl_opt]\ntype = "fdl_loss"\nmodel = "effnet"\n[logger]', "effnet"),
        ("[logger]", '[network_d]\ntype = "unet"\n[logger]', "'train.gan_opt', or none"),
        ("batch_size = 2", "batch_size = 2\nmean = [0.5]", "'datasets.train.mean' would move"),
        ("[logger]", f'{PSNR}better = "lower"\n[logger]', "a higher psnr is the better one"),
        ("ema =", "emma =", "Unknown key 'train.emma'. Did you mean 'ema'"),
        ("batch_size = 2", "batch_size = 2\nuse_flip = true", "Did you mean 'use_hflip'"),
        ('dataroot_lq = "lq"', "", "'datasets.train.dataroot_lq' lacks a value"),
        ("scale = 2", "scale = 2\nbfloat16 = true", "a kind of 'use_amp'"),
        ("scale = 2", "scale = ", "line 4"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(old, new, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        settings(TRAINING.replace(old, new))


def test_another_best_metric_has_its_own_direction():
    assert not settings(TRAINING + PSNR).minimises
    assert settings(TRAINING + PSNR, best_metric="loss").minimises


def test_keys_that_neosr_ignores_too_are_named(capsys):
    table = "[degradations]\nblur_kernel_size = 7\njpeg_range = [50, 60]\n"
    otf = TRAINING.replace('"paired"', '"otf"').replace('"image"', '"otf"')
    s = settings(otf + table, datasets__train__queue_size="16").degradations
    assert (s.enabled, s.jpeg_range, s.queue_size) == (True, (50, 60), 16)
    assert "degradations.blur_kernel_size" in capsys.readouterr().err


def test_a_test_file_scores_and_saves_the_images(capsys):
    model = jaxtrain.create_model("compact", num_feat=4, num_conv=1, upscale=2)
    tensors = {k: torch.from_numpy(v) * 0 for k, v in jaxtrain.state_dict(model).items()}
    torch.save({"params": tensors}, "net.pth")  # which leaves the input, enlarged by repetition
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    Path("in").mkdir()
    Image.fromarray(pixels).save("in/a.png")
    sets = '[datasets.test_1]\nname = "scans"\ntype = "single"\ndataroot_lq = "in"\n'
    Path("test.toml").write_text(f'{HEAD}{sets}[path]\npretrain_network_g = "net.pth"')
    summary = jaxtrain.train(jaxtrain.load_config("test.toml", {"tile.size": 32}))
    assert summary["last"]["count"] == 1
    assert "images are in 'experiments/results/mine'" in "".join(capsys.readouterr())
    saved = Image.open("experiments/results/mine/scans/a.png")
    np.testing.assert_array_equal(saved, pixels.repeat(2, 0).repeat(2, 1))

    assert jaxtrain.train(jaxtrain.load_config("test.toml", {"tile.size": 32}))["last"]["count"]
    Path("experiments/results/mine/scans/a.png").write_text("retouched")
    with pytest.raises(jaxtrain.UsageError, match=r"a\.png' exists.*another 'image_dir'"):
        jaxtrain.train(jaxtrain.load_config("test.toml", {"tile.size": 32}))

    Path("scans").symlink_to("in")
    with pytest.raises(jaxtrain.UsageError, match=r"would replace the input '.*in/a\.png'"):
        jaxtrain.train(jaxtrain.load_config("test.toml", {"image_dir": "."}))
    np.testing.assert_array_equal(Image.open("in/a.png"), pixels)
