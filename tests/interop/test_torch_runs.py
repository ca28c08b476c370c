"""Converted modules in the trainer."""

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn

import jaxtrain
from jaxtrain.runs.opening import open_run
from tests import tiny


class Small(nn.Sequential):
    def __init__(self, num_classes=2, img_size=8, width=4):
        maps = nn.Conv2d(3, width, 3, bias=False), nn.BatchNorm2d(width), nn.GELU(), nn.Dropout(0.1)
        super().__init__(*maps, nn.Flatten(), nn.Linear(width * (img_size - 2) ** 2, num_classes))
        self[1].bias.requires_grad = False


SMALL = tiny.MLP | {"model.name": f"{__name__}:Small", "optimizer.lr": 0.01, "steps": 20}
CONVNEXT = tiny.MLP | {
    "model.name": "timm/convnext_atto",
    "model.img_size": 32,
    "model.depths": (1, 1, 1, 1),
    "model.dims": (8, 8, 8, 8),
    "model.drop_path_rate": 0.2,
    "data.val_samples": 32,
}


def test_a_users_module_trains_resumes_and_goes_back_to_pytorch():
    config = tiny.config(SMALL, checkpoint_every=10, ema_decay=0.5, accum_steps=2, sharding="fsdp")
    summary = jaxtrain.train(config, "run")
    whole = tiny.losses("run")
    assert whole[-1] < 0.7 * whole[0]
    tiny.rewind("run", 10)
    jaxtrain.train(config, "run")
    assert tiny.losses("run") == whole

    assert tiny.command("export", "run", "--output=small.safetensors") == 0
    module, task = Small(10).eval(), open_run("run").task
    module.load_state_dict(load_file("small.safetensors"))
    assert module[1].num_batches_tracked == 40
    assert not module[1].bias.any()
    val = task.examples("val", training=False)
    images = np.stack([val.load(index, None)["image"] for index in range(len(val))])
    logits = module(
        torch.tensor(np.array(task.preprocessing.normalize(images))).permute(0, 3, 1, 2)
    )
    loss = nn.functional.cross_entropy(logits, torch.tensor(val.labels).long())
    assert loss.item() == pytest.approx(summary["last"]["loss"], rel=1e-5)


def test_the_seed_decides_the_first_weights_and_freezing_holds_the_statistics():
    def first(seed):
        return tiny.program(tiny.config(SMALL, seed=seed)).init().params["0.weight"]

    torch.manual_seed(7)
    np.testing.assert_array_equal(first(7), Small(10)[0].weight.detach())
    assert not np.array_equal(first(7), first(8))
    frozen = {"finetune__freeze": ("0", "1"), "precision": "bfloat16"}
    jaxtrain.train(tiny.config(SMALL, seed=7, **frozen), "run")
    saved = tiny.saved_arrays("run")
    np.testing.assert_array_equal(saved["params/0.weight"], first(7))
    assert not (saved["buffers/1.running_mean"].any() or saved["buffers/1.num_batches_tracked"])


@pytest.mark.slow
def test_a_timm_model_trains_and_its_checkpoint_goes_both_ways():
    flags = tiny.flags(CONVNEXT, checkpoint_every=3)
    assert tiny.command("train", *flags, "--workdir=whole") == 0
    assert tiny.command("export", "whole", "--step=3", "--output=half.pt") == 0
    module = timm.create_model("convnext_atto", depths=(1,) * 4, dims=(8,) * 4, num_classes=10)
    module.load_state_dict(torch.load("half.pt")["model"])
    assert tiny.command("import", "half.pt", *flags, "--workdir=run") == 0
    assert tiny.command("train", *flags, "--workdir=run") == 0
    assert tiny.losses("run") == tiny.losses("whole")[3:]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__name": "timm/convnext_tny"}, "Did you mean 'convnext_tiny'"),
        ({"model__name": "timm/resnet18.a1_in1k"}, "set 'init_from' to hf://timm/resnet18"),
        ({"model__pretrained": True}, "Name the weights in 'init_from'"),
        ({"model__colour": 3}, "Cannot build 'timm/convnext_atto'.*colour"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        jaxtrain.train(tiny.config(CONVNEXT, **changes), "run")
