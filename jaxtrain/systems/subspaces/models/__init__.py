"""The encoders of visual-semantic subspaces. `num_classes` is the width of their output."""

from functools import partial

from jaxtrain.models.architecture import Architecture
from jaxtrain.systems.subspaces.models.convnet import ConvNet, ConvNetOptions
from jaxtrain.systems.subspaces.models.leaky_resnet import LeakyResNet, LeakyResNetOptions
from jaxtrain.systems.subspaces.models.pretrained import DINOv2, TorchvisionResNet
from jaxtrain.vision.models import resnet, vit

_encoder = partial(Architecture, synonyms={"dim_in": "in_chans", "dim_out": "num_classes"})
_resnet = partial(_encoder, LeakyResNet, LeakyResNetOptions)
_DINOV2 = dict(vit.named_models())["vit_small_patch14_reg4_dinov2"]

ARCHITECTURES: dict[str, Architecture] = {
    "subspaces_convnet": _encoder(ConvNet, ConvNetOptions),
    "subspaces_resnet": _resnet(),
    "subspaces_resnet18": _resnet({"block": "basic", "layers": (2, 2, 2, 2)}),
    "subspaces_resnet34": _resnet({"block": "basic", "layers": (3, 4, 6, 3)}),
    "subspaces_resnet50": _resnet({"block": "bottleneck", "layers": (3, 4, 6, 3)}),
    "subspaces_resnet101": _resnet({"block": "bottleneck", "layers": (3, 4, 23, 3)}),
    "subspaces_torchvision_resnet18": _encoder(
        TorchvisionResNet, resnet.ResNetOptions, {"num_classes": 25, "zero_init_last": False}
    ),
    "subspaces_dinov2_vits14_reg": _encoder(
        DINOv2, vit.ViTOptions, _DINOV2 | {"img_size": 224, "pos_grid": 37}
    ),
}
