"""Whether GAN fine-tuning with on-the-fly degradations improves a perceptual score.

    python scripts/measure_gan.py FOLDER

A small upscaler first learns with a pixel loss. It then goes on for equally long with that loss
alone, and with a discriminator beside it. The score is DISTS with equal weights for all channels,
which no run trains on. It needs Debian's mate-backgrounds. FOLDER gets the runs and a picture.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageFilter
from safetensors.numpy import save_file

import jaxtrain

SOURCE = Path("/usr/share/backgrounds/mate/nature")
HELD_OUT = ("Dune", "Garden", "Wood")
SIDE, SHOWN = 256, 128
SHARED = {
    "model.num_feat": 32,
    "model.num_conv": 4,
    "batch_size": 8,
    "degradations.enabled": True,
    "degradations.crop_size": 64,
    "degradations.queue_size": 0,
    "metrics.dists.enabled": True,
    "tile.size": 0,
    "eval_every": 0,
    "checkpoint_every": 0,
    "steps": 1200,
}
GAN = {
    "discriminator.name": "unet",
    "discriminator.num_feat": 8,
    "discriminator_optimizer.lr": 1e-3,
    "loss.gan.weight": 0.05,
}


def write_photographs(folder: Path) -> None:
    """Shrunk, which makes them sharp. Pillow degrades the held-out ones, and not our own code."""
    for part in ("train", "gt", "lq"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for path in sorted(SOURCE.glob("*.jpg")):
        photograph = Image.open(path).convert("RGB").reduce(4)
        if path.stem not in HELD_OUT:
            photograph.save(folder / "train" / f"{path.stem}.png")
            continue
        left, top = (photograph.width - SIDE) // 2, photograph.height - SIDE
        target = photograph.crop((left, top, left + SIDE, top + SIDE))
        target.save(folder / "gt" / f"{path.stem}.png")
        small = target.filter(ImageFilter.GaussianBlur(1)).reduce(2)
        small.save(folder / "lq" / f"{path.stem}.jpg", quality=60)
    equal = np.ones((1, 1475, 1, 1), np.float32)
    save_file({"alpha": equal, "beta": equal.copy()}, folder / "equal.safetensors")


def draw(folder: Path) -> None:
    inputs = sorted((folder / "lq").iterdir())
    columns = {"bicubic": [Image.open(path).resize((SIDE, SIDE)) for path in inputs]}
    columns |= {name: jaxtrain.load(folder / name).predict(inputs) for name in ("pixel", "gan")}
    columns["target"] = [Image.open(path) for path in sorted((folder / "gt").iterdir())]
    figure = Figure(figsize=(10, 7.8), layout="constrained")
    for panels, (title, pictures) in zip(figure.subplots(3, 4).T, columns.items(), strict=True):
        panels[0].set_title({"pixel": "pixel loss", "gan": "with the GAN"}.get(title, title))
        for axes, picture in zip(panels, pictures, strict=True):
            axes.imshow(np.asarray(picture)[:SHOWN, :SHOWN], interpolation="nearest")
            axes.set_axis_off()
    figure.savefig(folder / "comparison.jpg", dpi=90)


def main(folder: Path) -> None:
    write_photographs(folder)
    data = {
        "data.source": str(folder / "train"),
        "data.val_sets": f"held_out={folder / 'gt'}:{folder / 'lq'}",
        "metrics.dists.alpha_beta": str(folder / "equal.safetensors"),
    }
    tuning = {
        "init_from": str(folder / "first"),
        "optimizer.lr": 5e-4,
        "ema_decay": 0.99,
        "seed": 1,
    }
    runs: dict[str, dict[str, Any]] = {"first": {}, "pixel": tuning, "gan": tuning | GAN}
    for name, own in runs.items():
        config = jaxtrain.load_config("configs/superres.py", SHARED | data | own)
        scores = jaxtrain.train(config, folder / name)["last"]
        print(f"{name}: DISTS {scores['dists']:.4f}, PSNR {scores['psnr']:.2f}", flush=True)
    draw(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
