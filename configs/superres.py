"""Super-resolution, after neosr.

    python -m jaxtrain.main --config=configs/superres.py[:VARIANT]

With no variant, a small `compact` network learns to double scikit-learn's two sample photographs,
and beats bicubic on their held-out parts. That needs no download, and takes under three minutes
on two CPU cores. docs/systems/neosr.md has the results.

backgrounds   A wider network, for longer, on the photographs of Debian's mate-backgrounds.
span          The original's SPAN ×4 against MetaGAN, on pairs in data/superres. It fetches DINOv2.
span_otf      The same, with inputs made by Real-ESRGAN's degradations.
compact       The original's recipe for `compact`.
realplksr     Its recipe for RealPLKSR.
"""

from ml_collections import ConfigDict

import jaxtrain


def photos(config: ConfigDict) -> None:
    config.model = {"name": "compact", "num_feat": 24, "num_conv": 3}
    config.data.update(source="photos", patch_size=24, epoch_repeats=800)
    config.loss.pixel.weight = 1.0
    config.optimizer.update(lr=4e-3, schedule="cosine", warmup_fraction=0.05)
    config.update(scale=2, batch_size=16, steps=1000, log_every=50)
    config.update(eval_every=500, checkpoint_every=500, figure_every=0)


def backgrounds(config: ConfigDict) -> None:
    photos(config)
    config.model.update(num_feat=32, num_conv=6)
    config.data.update(source="/usr/share/backgrounds/mate/nature", val_fraction=0.25)
    config.data.update(epoch_repeats=100)
    config.optimizer.lr = 2e-3
    config.update(steps=3000, eval_every=0, checkpoint_every=1000, log_every=100)


def span(config: ConfigDict) -> None:
    config.model, config.discriminator = {"name": "span"}, {"name": "metagan"}
    config.data.update(source="data/superres", patch_size=64)
    config.mix.augmentation = ("none", "mixup", "cutmix", "resizemix", "cutblur")
    config.mix.aug_prob = (0.5, 0.1, 0.1, 0.1, 0.5)
    weights = {"mssim": 1.0, "consistency": 1.0, "ldl": 1.0, "fdl": 0.75, "gan": 0.3}
    for loss, weight in weights.items():
        config.loss[loss].weight = weight
    adan = {"name": "adan_sf", "beta1": 0.98, "beta2": 0.92, "beta3": 0.99, "weight_decay": 0.01}
    config.optimizer.update(adan, lr=1e-3, sf_warmup_steps=1600)
    config.discriminator_optimizer.update(adan, lr=1e-4, sf_warmup_steps=600)
    config.update(scale=4, batch_size=8, steps=1_000_000, precision="bfloat16", ema_decay=0.999)
    config.update(wavelet_start=80_000, log_every=100)
    config.update(eval_every=1000, checkpoint_every=1000, figure_every=1000)


def span_otf(config: ConfigDict) -> None:
    span(config)
    config.degradations.enabled = True


def compact(config: ConfigDict) -> None:
    span(config)
    config.model.name = "compact"
    config.optimizer.clip_grad = config.discriminator_optimizer.clip_grad = None


def realplksr(config: ConfigDict) -> None:
    span(config)
    config.model.name = "realplksr"
    config.optimizer.lr = 5e-4


VARIANTS = {
    recipe.__name__: recipe for recipe in (photos, backgrounds, span, span_otf, compact, realplksr)
}


def get_config(variant: str = "photos") -> ConfigDict:
    config = jaxtrain.default_config("superres")
    VARIANTS[variant or "photos"](config)
    return config
