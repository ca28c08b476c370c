"""The fine-tuning recipe beside timm's own training, on the same small set.

    python scripts/measure_finetuning.py FOLDER

It needs Debian's dataset-fashion-mnist and the `parity` extra. FOLDER gets the images and the runs.
"""

import copy
import gzip
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timm
import timm.optim
import timm.scheduler
import torch
from PIL import Image

import jaxtrain
from jaxtrain.console import quiet

SOURCE = Path("/usr/share/datasets/fashion-mnist")
SPLITS = {"train": ("train", 0, 320), "val": ("train", 320, 420), "test": ("t10k", 0, 1000)}
SIZE, SEEDS = 64, range(3)


def write_images(folder: Path) -> None:
    for split, (part, first, end) in SPLITS.items():
        pixels, labels = (
            np.frombuffer(gzip.decompress((SOURCE / f"{part}-{name}-ubyte.gz").read_bytes()), "u1")
            for name in ("images-idx3", "labels-idx1")
        )
        for index in range(first, end):
            (path := folder / split / str(labels[8 + index])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[16:].reshape(-1, 28, 28)[index]).save(path / f"{index}.png")


def ours(config: Any, folder: Path) -> float:
    jaxtrain.train(config, run := folder / f"seed-{config.seed}")
    files = sorted((folder / "images/test").glob("*/*.png"))
    predicted = jaxtrain.load(run, step="best").predict(files).argmax(axis=1)
    return 100 * float(np.mean(predicted == [int(file.parent.name) for file in files]))


def theirs(config: Any, folder: Path) -> float:
    """With the recipe's settings, through the calls that timm's training script makes."""
    torch.manual_seed(config.seed)
    s, name = config.optimizer, config.init_from.removeprefix("hf://timm/")
    model = timm.create_model(name, pretrained=True, num_classes=10)
    published = timm.data.resolve_model_data_config(model) | {"input_size": (3, SIZE, SIZE)}
    augmentation = {"scale": config.data.scale, "hflip": config.data.hflip, "color_jitter": None}
    loaders = {}
    for split in SPLITS:
        trains = split == "train"
        transform = timm.data.create_transform(is_training=trains, **published, **augmentation)
        images = timm.data.ImageDataset(str(folder / "images" / split), transform=transform)
        loaders[split] = torch.utils.data.DataLoader(images, config.batch_size, shuffle=trains)
    steps = config.epochs * len(loaders["train"])
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", s.lr, s.weight_decay)
    warmup, least = int(s.warmup_fraction * steps), s.lr * s.min_lr_fraction
    schedule = timm.scheduler.CosineLRScheduler(
        optimizer, steps, least, warmup_t=warmup, warmup_lr_init=least, t_in_epochs=False
    )

    @torch.no_grad()
    def score(model: Any, split: str) -> tuple[float, float]:
        """The accuracy, and minus the loss, which breaks ties as it does in jaxtrain."""
        batches = [(model.eval()(x), y) for x, y in loaders[split]]
        logits, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
        loss = torch.nn.functional.cross_entropy(logits, labels)
        return 100 * (logits.argmax(1) == labels).float().mean().item(), -loss.item()

    best, step = ((0.0, 0.0), model), 0
    for _ in range(config.epochs):
        for x, y in loaders["train"]:
            optimizer.zero_grad()
            logits = model.train()(x)
            torch.nn.functional.cross_entropy(logits, y, label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), s.clip_grad)
            optimizer.step()
            schedule.step_update(step := step + 1)
        if (scores := score(model, "val")) > best[0]:
            best = scores, copy.deepcopy(model)
    return score(best[1], "test")[0]


def main(folder: Path) -> None:
    write_images(folder / "images")
    settings = {"data.source": str(folder / "images"), "model.img_size": SIZE}
    with quiet():
        for side in (ours, theirs):
            configs = (
                jaxtrain.load_config("configs/finetune.py", settings | {"seed": seed})
                for seed in SEEDS
            )
            low, *_, high = scores = sorted(side(config, folder) for config in configs)
            median = statistics.median(scores)
            print(f"{side.__name__}: {median:.1f} % ({low:.1f} to {high:.1f})", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
