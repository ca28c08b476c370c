"""TopoMoE: vision transformers whose experts are laid out on a map.

    python -m jaxtrain.main --config=configs/topomoe.py[:VARIANT]

With no variant, a narrow two-stage model learns scikit-learn's digits. That needs no download,
and takes under three minutes on two CPU cores. docs/systems/topomoe.md has the results.

fashion_mnist   Two epochs on Fashion-MNIST's IDX files, where the original scores 84.2 %.
                `data.source` is the folder of Debian's dataset-fashion-mnist by default.
imagenet100     The original's defaults.
imagenet1k      The original's ImageNet-1k runs, on the image folders in data/imagenet.
deit            DeiT-S by the recipe of Touvron et al. (arXiv:2012.12877), on the same folders.
                Another `model.name`, such as a TopoMoE's, trains that model the same way.
"""

from ml_collections import ConfigDict

import jaxtrain


def digits(config: ConfigDict) -> None:
    config.model.update(
        name="topomoe",
        img_size=24,
        patch_size=6,
        depths=(2, 2),
        embed_dim=64,
        num_heads=4,
        mlp_conserve=True,
        static_pool=True,
        wiring_lambd=0.01,
    )
    config.data.update(source="digits", scale=(0.8, 1.0), ratio=(0.9, 1.1), crop_pct=1.0)
    config.optimizer.lr = 2e-3
    config.update(epochs=15, batch_size=32, eval_batch_size=128, log_every=20)


def fashion_mnist(config: ConfigDict) -> None:
    config.model.update(
        name="topomoe",
        img_size=28,
        patch_size=7,
        depths=(2, 2),
        num_experts=(1, 4),
        embed_dim=64,
        num_heads=4,
        mlp_conserve=True,
        wiring_lambd=0.01,
    )
    config.data.update(source="/usr/share/datasets/fashion-mnist", val_split="test")
    config.data.update(scale=(1.0, 1.0), ratio=(1.0, 1.0), crop_pct=1.0)
    config.optimizer.lr = 2e-3
    config.update(epochs=2, batch_size=128)


def imagenet100(config: ConfigDict) -> None:
    config.model.name = "topomoe_tiny_2s_patch16_128"
    config.data.update(source="hfds/clane9/imagenet-100", val_split="validation")
    config.optimizer.lr = 6e-4
    config.update(epochs=100, batch_size=256)


def imagenet1k(config: ConfigDict) -> None:
    config.model.update(
        name="topomoe_small_3s_patch16_224", mlp_conserve=True, static_pool=True, wiring_lambd=0.01
    )
    config.data.update(source="data/imagenet", scale=(0.08, 1.0), hflip=0.5, color_jitter=0.4)
    config.data.reduced_decoding = True
    config.optimizer.update(lr=8e-4, warmup_fraction=0.05, min_lr_fraction=0.01)
    config.update(epochs=100, batch_size=768, precision="float16")


def deit(config: ConfigDict) -> None:
    config.model.update(name="cls_vit_small_patch16_224", drop_path_rate=0.1)
    config.data.update(source="data/imagenet", scale=(0.08, 1.0), hflip=0.5)
    config.data.update(auto_augment="rand-m9-mstd0.5-inc1", erasing=0.25, aug_repeats=3)
    config.update(mixup=0.8, cutmix=1.0, label_smoothing=0.1)
    # The rate is 5e-4 for each 512 images of a batch.
    config.optimizer.update(lr=1e-3, beta2=0.999, weight_decay=0.05, clip_grad=None)
    config.optimizer.update(schedule="cosine_annealing", min_lr_fraction=0.01)
    config.optimizer.update(warmup_epochs=5, warmup_lr=1e-6)
    config.update(epochs=300, batch_size=1024, precision="bfloat16", best_metric="accuracy")


VARIANTS = {
    recipe.__name__: recipe for recipe in (digits, fashion_mnist, imagenet100, imagenet1k, deit)
}


def get_config(variant: str = "digits") -> ConfigDict:
    config = jaxtrain.default_config("classification")
    VARIANTS[variant or "digits"](config)
    return config
