"""Whether a model learns as well under the `fast` transforms as under `pillow`.

    python scripts/measure_transforms.py

A small ResNet trains on the digits, enlarged and tinted as JPEGs, with crops, flips and jitter.
"""

import statistics
import tempfile
from pathlib import Path

from PIL import Image, ImageOps
from sklearn.datasets import load_digits

import jaxtrain
from jaxtrain.console import quiet

SEEDS = range(5)
SETTINGS = {
    "model.name": "resnet",
    "model.img_size": 32,
    "model.layers": (1, 1, 1, 1),
    "model.channels": (16, 16, 32, 32),
    "data.hflip": 0.5,
    "data.color_jitter": 0.4,
    "optimizer.lr": 1e-2,
    "batch_size": 32,
    "steps": 400,
    "eval_every": 0,
    "checkpoint_every": 0,
    "figure_every": 0,
    "figures": (),
}


def write_digits(folder: Path) -> None:
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        grey = Image.fromarray((pixels * 15).astype("uint8")).resize((64, 64))
        (path := folder / str(label) / f"{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
        ImageOps.colorize(grey, "navy", "gold").save(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, quiet():
        write_digits(source := Path(name, "digits"))
        for transforms in ("fast", "pillow"):
            scores = []
            for seed in SEEDS:
                own = {"data.source": str(source), "data.transforms": transforms, "seed": seed}
                config = jaxtrain.load_config("configs/topomoe.py", SETTINGS | own)
                scores.append(jaxtrain.train(config, Path(name, f"{transforms}{seed}"))["last"])
            low, *_, high = accuracies = sorted(row["accuracy"] for row in scores)
            print(f"{transforms}: {statistics.median(accuracies):.1f} % ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main()
