"""LeNet on handwritten digits: the quickest way to try folds, ensembles and prediction files.

    python -m jaxtrain.main --config=configs/lenet.py[:VARIANT] [--config.folds=5]

With no variant, it learns scikit-learn's digits, enlarged to 28 pixels, to about 98 %. That needs
no download, and takes under a minute on two CPU cores. Folds are cut from all 1,797 digits.
docs/systems/experiments.md has the results.

mnist          The original's run, on the IDX files of MNIST in data/mnist, with its MATLAB files.
fashion_mnist  The same on those of Debian's dataset-fashion-mnist.
"""

from ml_collections import ConfigDict

import jaxtrain


def digits(config: ConfigDict) -> None:
    config.data.source = "digits"
    config.optimizer.update(lr=2e-3, beta1=0.9, schedule="cosine", min_lr_fraction=0.0)
    config.update(epochs=10, batch_size=32, eval_batch_size=128, log_every=20, fold_split="all")
    config.figure_every = 0


def mnist(config: ConfigDict) -> None:
    config.data.update(source="data/mnist", val_split="test")
    config.update(epochs=2, batch_size=8, log_every=100, save_predictions="mat", save_losses="mat")


def fashion_mnist(config: ConfigDict) -> None:
    mnist(config)
    config.data.source = "/usr/share/datasets/fashion-mnist"


VARIANTS = {recipe.__name__: recipe for recipe in (digits, mnist, fashion_mnist)}


def get_config(variant: str = "digits") -> ConfigDict:
    config = jaxtrain.default_config("classification")
    config.model.name = "lenet"
    config.optimizer.update(name="adam", lr=2e-4, beta1=0.5, beta2=0.999)
    config.optimizer.update(weight_decay=0.0, no_decay=(), decay_vectors=True)
    config.optimizer.update(clip_grad=None, schedule="constant", warmup_fraction=0.0)
    config.data.update(scale=(1.0, 1.0), ratio=(1.0, 1.0), crop_pct=1.0, interpolation="bilinear")
    config.data.norm = "threshold"
    config.update(best_metric="accuracy", figures=("image_grid",))
    config.update(eval_first=True, keep_initial=True, keep_checkpoints=0)
    VARIANTS[variant or "digits"](config)
    return config
