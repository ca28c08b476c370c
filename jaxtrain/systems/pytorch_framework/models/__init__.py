"""LeNet, and the two networks of WGAN-GP."""

from jaxtrain.models.architecture import Architecture
from jaxtrain.systems.pytorch_framework.checkpoints import PartFiles
from jaxtrain.systems.pytorch_framework.models.lenet import LeNet, LeNetOptions
from jaxtrain.systems.pytorch_framework.models.wgan import Players, PlayersOptions

ARCHITECTURES: dict[str, Architecture] = {
    "lenet": Architecture(
        LeNet, LeNetOptions, checkpoint_layout=lambda settings: PartFiles.single(settings.fold or 0)
    ),
    "wgan_gp": Architecture(Players, PlayersOptions),
}
