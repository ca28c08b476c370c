"""DNW's sparse ResNets in PyTorch: timm's network, with convolutions that sort their weights."""

from typing import Any

import torch
from timm.models import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from jaxtrain.systems.dnw.models.options import SparseResNetOptions


class SparseConv(nn.Conv2d):
    """Targeted dropout drops every weak weight, as ours does with its random draws turned off."""

    options: SparseResNetOptions

    def forward(self, x: Tensor) -> Tensor:
        weight, mask = self.weight, torch.ones_like(self.weight)
        order = weight.abs().flatten().argsort()
        mask.view(-1)[order[: int(self.options.prune_rate * len(order))]] = 0
        if self.options.rule == "tdsparse":
            return self._conv_forward(x, weight.abs() * mask, None)
        return self._conv_forward(x, (weight * mask).detach() + (weight - weight.detach()), None)


class SparseResNet(ResNet):
    def __init__(self, options: SparseResNetOptions) -> None:
        block: Any = Bottleneck if options.block == "bottleneck" else BasicBlock
        shared = options.model_dump(include={"layers", "channels", "in_chans"})
        super().__init__(block, zero_init_last=False, **shared)
        self.fc = nn.Conv2d(self.num_features, options.num_classes, 1, bias=False)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d):
                is_classic = options.preset == "classic"
                nn.init.kaiming_normal_(layer.weight, mode="fan_out" if is_classic else "fan_in")
                if (options.rule, name) != ("ignorefirst", "conv1"):
                    layer.__class__ = SparseConv
                    vars(layer).update(options=options)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.forward_features(x).mean((2, 3), keepdim=True)).flatten(1)
