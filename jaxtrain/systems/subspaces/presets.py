"""What the original's names of data sets and backbones stand for, as groups of settings."""

from typing import Any

# The original's optimizer: every parameter decays alike, and the rate falls in steps.
SGD: dict[str, Any] = {
    "name": "sgd",
    "lr": 1e-4,
    "momentum": 0.98,
    "weight_decay": 0.0,
    "no_decay": (),
    "decay_vectors": True,
    "clip_grad": None,
    "schedule": "step",
    "step_size": 400,
    "gamma": 0.5,
    "warmup_fraction": 0.0,
}

# Whole images and no normalisation, unless a data set says otherwise.
PLAIN_DATA: dict[str, Any] = {
    "train_crop": "padded",
    "padding": 0,
    "crop_pct": 1.0,
    "interpolation": "bilinear",
    "mean": (0.0,),
    "std": (1.0,),
}

_CIFAR = {
    "val_split": "test",
    "padding": 4,
    "hflip": 0.5,
    "mean": (0.4914, 0.4822, 0.4465),
    "std": (0.2023, 0.1994, 0.2010),
}

DATASETS: dict[str, dict[str, Any]] = {
    "MNIST": {"val_split": "test", "mean": (0.1307,), "std": (0.3081,)},
    "FASHIONMNIST": {"val_split": "test", "mean": (0.5,), "std": (0.5,)},
    "CIFAR10": _CIFAR,
    "CIFAR100": _CIFAR | {"sampler": "minterms", "minterms_per_batch": 50},
    "CELEBA": {
        "label_column": "Bald,Eyeglasses,Wearing_Necktie,Wearing_Hat,Male",
        "drop_unlabelled": True,
        "cut_top": 40 / 218,
        "hflip": 0.5,
        "sampler": "minterms",
    },
    "CXR14": {"hflip": 0.5, "sampler": "minterms"},
}

# These are never resized.
IMAGE_SIZES = {"MNIST": 28, "FASHIONMNIST": 28, "CIFAR10": 32, "CIFAR100": 32}

# Each model, and its pretrained weights.
BACKBONES = {
    "convnet": ("subspaces_convnet", None),
    "resnet18": ("subspaces_resnet18", None),
    "resnet34": ("subspaces_resnet34", None),
    "Resnet18": ("subspaces_torchvision_resnet18", "hf://timm/resnet18.tv_in1k"),
    "dinov2_vits14_reg": (
        "subspaces_dinov2_vits14_reg",
        "hf://facebook/dinov2-with-registers-small",
    ),
}
