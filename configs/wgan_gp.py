"""WGAN-GP: a generator that makes a `target` from a `source`, here a digit from seeded noise.

    python -m jaxtrain.main --config=configs/wgan_gp.py[:VARIANT] [--config.n_critic=5]
    jaxtrain predict RUN 100 --output=samples.png

With no variant, it imitates scikit-learn's digits, enlarged to 28 pixels. That needs no download,
and takes under three minutes on two CPU cores. docs/systems/experiments.md has the results.

mnist          The original's hyperparameters, on the IDX files of MNIST in data/mnist.
fashion_mnist  The same on those of Debian's dataset-fashion-mnist.
"""

from ml_collections import ConfigDict

import jaxtrain


def digits(config: ConfigDict) -> None:
    config.data.source = "digits"
    # A short run needs a critic that keeps ahead, and a generator that settles.
    config.optimizer.update(lr=3e-4, beta2=0.9, schedule="linear", min_lr_fraction=0.0)
    config.update(n_critic=3, critic_lr_factor=6.0)
    config.update(epochs=60, batch_size=64, eval_batch_size=128, log_every=22)
    config.update(eval_epochs=10, checkpoint_epochs=10, figure_epochs=20)


def mnist(config: ConfigDict) -> None:
    config.data.update(source="data/mnist", val_split="test")
    config.update(epochs=2, batch_size=8, log_every=100, save_predictions="mat", save_losses="mat")
    config.update(figure_epochs=1, keep_initial=True, keep_checkpoints=0)


def fashion_mnist(config: ConfigDict) -> None:
    mnist(config)
    config.data.source = "/usr/share/datasets/fashion-mnist"


VARIANTS = {recipe.__name__: recipe for recipe in (digits, mnist, fashion_mnist)}


def get_config(variant: str = "digits") -> ConfigDict:
    config = jaxtrain.default_config("wgan_gp")
    config.optimizer.update(name="adam", lr=2e-4, beta1=0.5, beta2=0.999)
    config.optimizer.update(weight_decay=0.0, no_decay=(), decay_vectors=True)
    config.optimizer.update(clip_grad=None, schedule="constant", warmup_fraction=0.0)
    config.eval_first = True
    VARIANTS[variant or "digits"](config)
    return config
