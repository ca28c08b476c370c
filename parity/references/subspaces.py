"""The encoders of visual-semantic subspaces in plain PyTorch, written from their description."""

from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, leaky_relu

from jaxtrain.systems.subspaces.models.convnet import ConvNetOptions
from jaxtrain.systems.subspaces.models.leaky_resnet import LeakyResNetOptions


class ConvNet(nn.Module):
    def __init__(self, options: ConvNetOptions) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(options.in_chans, 32, 3), nn.Conv2d(32, 64, 3)
        self.pool = nn.MaxPool2d(2)
        self.dropout1, self.dropout2 = nn.Dropout(0.25), nn.Dropout(0.1)
        self.fc1 = nn.Linear(64 * (options.img_size // 2 - 2) ** 2, 128)
        self.fc2 = nn.Linear(128, options.num_classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.pool(leaky_relu(self.conv2(leaky_relu(self.conv1(images)))))
        return self.fc2(self.dropout2(leaky_relu(self.fc1(self.dropout1(x).flatten(1)))))


def _normed_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        convs = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            convs = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        for number, sizes in enumerate(convs, start=1):
            for name, layer in zip(("conv", "bn"), _normed_conv(*sizes), strict=True):
                self.add_module(f"{name}{number}", layer)
        self.depth = len(convs)
        is_same = (inputs, stride) == (self.outputs, 1)
        self.shortcut = nn.Identity() if is_same else _normed_conv(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            conv, norm = getattr(self, f"conv{number}"), getattr(self, f"bn{number}")
            y = norm(conv(leaky_relu(y) if number > 1 else y))
        return leaky_relu(y + self.shortcut(x))


class LeakyResNet(nn.Module):
    def __init__(self, options: LeakyResNetOptions) -> None:
        super().__init__()
        inputs, stages = options.channels[0], []
        self.conv1, self.bn1 = _normed_conv(options.in_chans, inputs, 3)
        for depth, width, first in zip(options.layers, options.channels, (1, 2, 2, 2), strict=True):
            stages.append(stage := nn.Sequential())
            for stride in (first, *[1] * (depth - 1)):
                stage.append(block := _Block(inputs, width, stride, options.block == "bottleneck"))
                inputs = block.outputs
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.linear = nn.Linear(inputs, options.num_classes)

    def forward(self, images: Tensor) -> Tensor:
        x = leaky_relu(self.bn1(self.conv1(images)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.linear(avg_pool2d(x, 4).flatten(1))
