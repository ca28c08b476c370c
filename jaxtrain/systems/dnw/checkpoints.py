"""The checkpoints of Discovering Neural Wirings."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxtrain.errors import UsageError
from jaxtrain.interop.layout import (
    CheckpointLayout,
    Snapshot,
    Tensors,
    find_number,
    last_epoch,
    training_entries,
)
from jaxtrain.interop.mapping import Tensor


class DNWLayout(CheckpointLayout):
    """{model, optimizer, last_epoch, iter, best_val}. The original never reads its `meters`."""

    def interpret(self, content: Any, path: Path) -> Snapshot:
        snapshot = super().interpret(content, path)
        epoch, best = find_number(content, "last_epoch"), find_number(content, "best_val")
        if epoch is None or not snapshot.step:  # init.pt claims an epoch that it has not run
            return snapshot
        accuracy = None if best is None else 100 * best
        return replace(snapshot, epochs=int(epoch) + 1, best_accuracy=accuracy)

    def kept_on_rewind(self, weights: Tensors, tensors: Sequence[Tensor]) -> Tensors:
        """A lottery ticket keeps the masks that were derived from the trained weights."""
        masks = {t.path: weights[t.path] for t in tensors if t.derivation and t.path in weights}
        if not masks:
            raise UsageError(
                "'finetune.rewind_to' would keep nothing of 'init_from', because this model has no "
                "fixed mask of edges. Set 'model.graph' to fine_tune, or leave "
                "'finetune.rewind_to' out."
            )
        return masks

    def write(self, snapshot: Snapshot, path: Path) -> dict[Path, Any]:
        # The original loads into a `DataParallel`, on any number of devices.
        weights = OrderedDict((f"module.{name}", a) for name, a in snapshot.weights.items())
        content = {
            "model": weights,
            "last_epoch": last_epoch(snapshot),
            "iter": float(snapshot.step or 0),
            "best_val": (snapshot.best_accuracy or 0) / 100,
        }
        return {path: content | training_entries(snapshot)}
