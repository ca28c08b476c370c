"""An epoch of training batches from a folder of JPEGs, through the trainer's pipeline."""

import itertools
import math
import os
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from jaxtrain.config.tasks import create_task
from jaxtrain.training.plan import Plan
from parity.speed.cases import BATCH_SIZE, FILES, SIDE, TRANSFORM

_MADE_AHEAD = 16  # more batches than all the queues hold


class JaxLoading:
    images = FILES

    def __init__(self, case: str, folder: Path) -> None:
        _write_photographs(folder / "train")
        data: dict[str, object] = {"source": str(folder), "val_split": None, "threads": 1}
        data |= {"workers": len(os.sched_getaffinity(0)), "reduced_decoding": True}
        config = {"task": "classification", "batch_size": BATCH_SIZE, "data": data | TRANSFORM}
        plan = Plan(create_task(config | {"model": {"name": "resnet18", "img_size": SIDE}}))
        self._open = ExitStack()
        self._batches = self._open.enter_context(plan.batches(range(10**6)))

    def get_ready(self) -> None:
        """What the workers made while the other side ran must not count."""
        self._take(_MADE_AHEAD)

    def __call__(self) -> float:
        self._take(FILES // BATCH_SIZE)
        return math.nan

    def _take(self, count: int) -> None:
        for batch in itertools.islice(self._batches, count):
            jax.block_until_ready(batch)

    def close(self) -> None:
        self._open.close()

    def device_memory(self) -> int:
        return 0

    def conditions(self) -> dict[str, str]:
        return {"device": f"{len(os.sched_getaffinity(0))} cores"}


def _write_photographs(folder: Path) -> None:
    """Parts of scikit-learn's two photographs, at ImageNet's commonest size."""
    photographs, rng = load_sample_images().images, np.random.default_rng(0)
    for index in range(FILES):
        photograph = photographs[index % 2]
        top, left = rng.integers(np.subtract(photograph.shape[:2], (375, 500)))
        path = folder / str(index % 2) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photograph[top : top + 375, left : left + 500]).save(path, quality=90)
