"""The ResNets and the class-token ViT, against timm and torchvision."""

import jax
import numpy as np
import pytest
import timm
import torch
import torchvision
from flax import nnx

import jaxtrain
from jaxtrain.interop.mapping import tensor_map
from jaxtrain.models.registry import find_architecture
from parity.classifiers import Classifier
from parity.pair import Pair, check_forward
from parity.report import Report

RESNET = {"layers": (1, 1, 1, 1), "channels": (4, 4, 8, 8), "num_classes": 5}
VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}


def abstract(name, **options):
    return nnx.eval_shape(lambda: jaxtrain.create_model(name, **options))


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "resnet34",
        "resnet50",
        "cls_vit_tiny_patch16_224",
        "vit_small_patch14_dinov2",
        "vit_small_patch14_reg4_dinov2",
    ],
)
def test_tensors_are_those_of_the_published_model(name):
    with torch.device("meta"):
        published = [timm.create_model(name.removeprefix("cls_"))]
        published += [torchvision.models.get_model(name)] if "resnet" in name else []
    ours = {tensor.name: tensor.shape for tensor in tensor_map(abstract(name))}
    for model in published:
        assert ours == {key: value.shape for key, value in model.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet", RESNET | {"img_size": 21}),
        ("resnet", RESNET | {"img_size": 24, "block": "bottleneck", "in_chans": 1}),
        ("cls_vit", VIT | {"reg_tokens": 2, "global_pool": "", "qkv_bias": False}),
        ("vit_small_patch14_reg4_dinov2", VIT | {"pos_grid": 7}),
    ],
)
def test_every_layer_is_timms(name, options):
    torch.manual_seed(0)
    subject = Classifier({"name": name, **options}, batch_size=2)
    reference, images = subject.create_reference(), subject.batch(0)["image"]
    for parameter in reference.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    inputs = (torch.tensor(images).movedim(-1, 1),), (images,)
    report = Report(name)
    check_forward(Pair.load(reference, abstract(name, **options), *inputs), report)
    assert report.passed, str(report)
    assert len(report.layers) >= 14


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("resnet", RESNET, {"layer1": (2, 64, 4), "layer4": (2, 1, 8)}),
        (
            "cls_vit",
            VIT | {"reg_tokens": 2},
            {"blocks.0": (2, 64, 16), "blocks.0.attn": (2, 2, 64, 64)},
        ),
    ],
)
def test_probes_cover_the_patches_also_under_remat(name, options, expected):
    def forward(images):
        model = jaxtrain.create_model(name, **options)
        model.set_attributes(remat=True)
        probe = jaxtrain.Probe("features", "attention")
        model(images, probe)
        return probe["features"] | probe["attention"]

    jaxpr, found = jax.make_jaxpr(forward, return_shape=True)(np.zeros((2, 32, 32, 3), np.float32))
    assert {layer: found[layer].shape for layer in expected} == expected
    assert any("remat" in str(e.primitive) or "checkpoint" in str(e.primitive) for e in jaxpr.eqns)


def test_running_statistics_move_once_under_remat():
    model = abstract("resnet", **RESNET)
    reference = Classifier({"name": "resnet", **RESNET}).create_reference()
    jaxtrain.load_state_dict(model, reference.state_dict())
    model.set_attributes(remat=True)
    images = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    nnx.jit(nnx.grad(lambda model, x: model(x).sum()))(model, images.movedim(1, -1).numpy())
    reference(images)
    tensors = jaxtrain.state_dict(model)
    assert tensors["layer2.0.bn1.num_batches_tracked"] == 1
    expected = reference.layer2[0].bn1.running_var
    np.testing.assert_allclose(tensors["layer2.0.bn1.running_var"], expected, rtol=1e-5)


def test_mistakes_are_explained():
    with pytest.raises(jaxtrain.UsageError, match=r"takes \(batch, height, width, 3\)"):
        abstract("resnet", **RESNET)(np.zeros((1, 3, 8, 8)))
    with pytest.raises(jaxtrain.UsageError, match="does not divide"):
        find_architecture("cls_vit").parse({"num_heads": 5})
