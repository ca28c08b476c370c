"""ResNets and vision transformers, with the tensor names of timm."""

from jaxtrain.models.architecture import Architecture
from jaxtrain.vision.models import resnet, vit

ARCHITECTURES = {
    name: Architecture(resnet.ResNet, resnet.ResNetOptions, preset)
    for name, preset in resnet.named_models()
} | {
    name: Architecture(vit.VisionTransformer, vit.ViTOptions, preset)
    for name, preset in vit.named_models()
}
