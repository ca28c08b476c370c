"""timm's models, built from jaxtrain's options."""

from functools import partial
from typing import Any

import timm.models
from torch import nn

from jaxtrain.errors import UsageError
from jaxtrain.vision.models.resnet import ResNetOptions
from jaxtrain.vision.models.vit import ViTOptions


def create_resnet(options: ResNetOptions) -> nn.Module:
    blocks: dict[str, Any] = {"basic": timm.models.BasicBlock, "bottleneck": timm.models.Bottleneck}
    shared = options.model_dump(exclude={"block", "img_size"})
    return timm.models.ResNet(blocks[options.block], **shared)


def create_vit(options: ViTOptions) -> nn.Module:
    shared = options.model_dump(exclude={"norm_eps", "pos_grid", "pos_antialias"})
    if options.pos_grid:
        if not options.pos_antialias:
            raise UsageError(
                "timm antialiases the positions that it resamples. Set 'model.pos_antialias', or "
                "compare with transformers by a hub name: python -m parity hf://OWNER/NAME."
            )
        shared |= {"img_size": options.pos_grid * options.patch_size, "dynamic_img_size": True}
    norm = partial(nn.LayerNorm, eps=options.norm_eps)
    return timm.models.VisionTransformer(norm_layer=norm, **shared)
