"""The same epoch through timm's loader."""

import math
import multiprocessing
import os
import time
from pathlib import Path

import timm.data
import torch

from parity.speed.cases import BATCH_SIZE, FILES, PIPELINES, TRANSFORM


class TorchLoading:
    """timm's fast path, which gives bytes and leaves normalising to the device."""

    images = FILES

    def __init__(self, case: str, folder: Path) -> None:
        multiprocessing.set_start_method("fork", force=True)  # Linux's default, which we left
        side, _ = PIPELINES[case]
        prefetching = timm.data.create_loader(
            timm.data.ImageDataset(str(folder / "train")),
            (3, side, side),
            BATCH_SIZE,
            is_training=True,
            num_workers=len(os.sched_getaffinity(0)),
            device=torch.device("cpu"),
            **TRANSFORM,
        )
        self.loader = prefetching.loader

    def get_ready(self) -> None:
        time.sleep(2)  # while the other side's workers fill their queues

    def __call__(self) -> float:
        for _ in self.loader:
            pass
        return math.nan

    def device_memory(self) -> int:
        return 0
