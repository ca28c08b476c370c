"""LeNet-5 in plain PyTorch."""

from torch import Tensor, nn

from jaxtrain.systems.pytorch_framework.models.lenet import LeNetOptions


class LeNet(nn.Module):
    def __init__(self, options: LeNetOptions) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(options.in_chans, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * (options.img_size // 4 - 2) ** 2, 120)
        self.fc2, self.fc3 = nn.Linear(120, 84), nn.Linear(84, options.num_classes)
        self.pool = nn.MaxPool2d(2)

    def forward(self, images: Tensor) -> Tensor:
        x = self.pool(self.conv2(self.pool(self.conv1(images).relu())).relu())
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())
