"""ResNets and vision transformers, with the tensor names of timm."""

from jaxtrain.models.architecture import Architecture
from jaxtrain.vision.models import resnet, vit


def _weights(name: str) -> str | None:
    """timm's default for the model."""
    if "dinov2" in name:
        return f"hf://timm/{name}.lvd142m"
    if "patch16" in name:
        tuning = "augreg2" if "base" in name else "augreg"
        return f"hf://timm/{name.removeprefix('cls_')}.{tuning}_in21k_ft_in1k"
    return f"hf://timm/{name}.a1_in1k" if name[-1].isdecimal() else None


ARCHITECTURES = {
    name: Architecture(resnet.ResNet, resnet.ResNetOptions, preset, pretrained=_weights(name))
    for name, preset in resnet.named_models()
} | {
    name: Architecture(vit.VisionTransformer, vit.ViTOptions, preset, pretrained=_weights(name))
    for name, preset in vit.named_models()
}
