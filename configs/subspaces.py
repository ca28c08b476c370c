"""Visual-semantic subspaces: an embedding in which logical queries over labels are subspaces.

    python -m jaxtrain.main --config=configs/subspaces.py[:VARIANT]

With no variant, a small network learns five overlapping attributes of scikit-learn's digits (even,
large, prime, loop, straight) to a minterm accuracy of about 98 %. That needs no download, and takes
under three minutes on two CPU cores. Any table of 0/1 labels can take their place, as
`data.source`. docs/systems/subspaces.md has the results.

mnist                 The same network on the IDX files in data/mnist.
fashion_mnist         Likewise on those of Debian's dataset-fashion-mnist.
cifar10, cifar100     The original's ResNet-18 on data/cifar10 or data/cifar100.
celeba                That ResNet on five attributes of the faces in data/celeba.
cxr14                 That ResNet on the 15 findings of ChestX-ray14, in data/cxr14.
pretrained_resnet18   `cxr14` at 224 pixels, from a ResNet-18 that was trained on ImageNet.
dinov2                Likewise from DINOv2 ViT-S/14 with registers.
"""

from ml_collections import ConfigDict

import jaxtrain
from jaxtrain.systems.subspaces.presets import BACKBONES, DATASETS, PLAIN_DATA, SGD


def digits(config: ConfigDict) -> None:
    config.model.update(name="subspaces_convnet", img_size=28)
    config.data.update(source="digits", mean=(0.5,), std=(0.5,))
    config.optimizer.update(lr=3e-3, momentum=0.9, step_size=3)
    config.update(epochs=7, batch_size=64, eval_batch_size=128, figure_epochs=4)


def mnist(config: ConfigDict) -> None:
    config.model.update(name="subspaces_convnet", img_size=28, in_chans=1)
    config.data.update(DATASETS["MNIST"], source="data/mnist")
    config.optimizer.update(lr=2e-4, momentum=0.0, step_size=30)
    config.update(epochs=60, dim_out=10, alpha=0.98)


def fashion_mnist(config: ConfigDict) -> None:
    mnist(config)
    config.data.update(DATASETS["FASHIONMNIST"], source="/usr/share/datasets/fashion-mnist")


def cifar10(config: ConfigDict) -> None:
    config.model.img_size = 32
    config.data.update(DATASETS["CIFAR10"], source="data/cifar10")


def cifar100(config: ConfigDict) -> None:
    config.model.img_size = 32
    config.data.update(DATASETS["CIFAR100"], source="data/cifar100")
    config.dim_out = 100


def celeba(config: ConfigDict) -> None:
    config.model.img_size = 40
    config.data.update(DATASETS["CELEBA"], source="data/celeba")


def cxr14(config: ConfigDict) -> None:
    config.model.img_size = 40
    config.data.update(DATASETS["CXR14"], source="data/cxr14")


def pretrained_resnet18(config: ConfigDict) -> None:
    _pretrained(config, "Resnet18")
    # ImageNet's head does not fit. `new_head` would also discard that of an imported run.
    config.finetune.partial = True


def dinov2(config: ConfigDict) -> None:
    _pretrained(config, "dinov2_vits14_reg")
    config.optimizer.clip_grad = 1.0  # no norm bounds its output, and plain SGD diverges at once


def _pretrained(config: ConfigDict, backbone: str) -> None:
    cxr14(config)
    config.model.name, config.init_from = BACKBONES[backbone]
    config.model.img_size = 224


VARIANTS = {
    recipe.__name__: recipe
    for recipe in (
        digits,
        mnist,
        fashion_mnist,
        cifar10,
        cifar100,
        celeba,
        cxr14,
        pretrained_resnet18,
        dinov2,
    )
}


def get_config(variant: str = "digits") -> ConfigDict:
    config = jaxtrain.default_config("subspaces")
    config.optimizer.update(SGD)
    config.data.update(PLAIN_DATA)
    config.update(seed=13, epochs=1000, batch_size=512, best_metric="accuracy", figure_epochs=1)
    VARIANTS[variant or "digits"](config)
    return config
