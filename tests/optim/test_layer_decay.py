"""The layers that are told from names, against timm's. tests/systems/timm has whole runs."""

import pytest
import timm
import torch

from jaxtrain.errors import UsageError
from jaxtrain.optim.depths import UnplacedError, layer_numbers
from jaxtrain.optim.settings import OptimizerSettings
from tests import tiny


def outline(name):
    with torch.device("meta"):
        return timm.create_model(name)


@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny_patch16_224",
        "vit_small_patch14_reg4_dinov2",
        "vit_xsmall_patch16_clip_224",
        "vit_base_patch16_siglip_224",
        "deit_tiny_distilled_patch16_224",
        "beit_base_patch16_224",
        "eva02_tiny_patch14_224",
        "hiera_tiny_224",
        "mixer_s32_224",
        "swin_tiny_patch4_window7_224",
        "resnet26d",
        "resnetv2_18",
        "regnety_002",
        "convnext_atto",
        "convnext_tiny_hnf",
        "efficientnet_b0",
        "mobilenetv3_small_050",
        "mobilenetv4_conv_small",
    ],
)
def test_the_layers_are_timms(name):
    model = outline(name)
    expected = timm.models.group_parameters(model, model.group_matcher(), reverse=True)
    assert layer_numbers(sorted(expected)) == expected


@pytest.mark.parametrize("name", ["densenet121", "cait_xxs24_224"])
def test_other_names_are_not_guessed_at(name):
    with pytest.raises(UnplacedError):
        layer_numbers([key for key, _ in outline(name).named_parameters()])


def test_a_stage_of_topomoe_learns_with_its_first_block():
    options = {"layer_decay": 0.5, "layer_decay_min_scale": 0.1, "name": "sgd"}
    changes = {f"optimizer.{key}": value for key, value in options.items()}
    program = tiny.program(tiny.config(tiny.TOPOMOE | changes | {"model.depths": (1, 2)}))
    [group] = program.groups
    groups = group.optimizer.torch_groups(program.members(group))
    scales = {tensor.name: g.options["lr_scale"] for g in groups for tensor in g.tensors}
    expected = {
        "pos_embed": 0.1,
        "stages.0.blocks.0.norm1.bias": 0.125,
        "stages.1.grid_embed": 0.25,
        "stages.1.maps.expert_embed": 0.25,
        "stages.1.blocks.0.attn.q.weight": 0.25,
        "stages.1.blocks.1.attn.q.weight": 0.5,
        "norm.weight": 0.5,
        "head.weight": 1,
    }
    assert expected.items() <= scales.items()


def test_what_cannot_decay_by_layer_is_refused():
    with pytest.raises(UsageError, match=r"cannot tell the layers .* from the names fc1"):
        tiny.program(tiny.config(optimizer__layer_decay=0.5))
    with pytest.raises(UsageError, match=r"'optimizer\.layer_decay' does not work with adamw_sf"):
        OptimizerSettings.parse({"name": "adamw_sf", "layer_decay": 0.5})
