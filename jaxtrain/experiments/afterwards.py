"""Predictions, ensembles and the noise test for a stored run, as the commands need them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain import trust
from jaxtrain.abilities import Predicts
from jaxtrain.data.examples import Examples
from jaxtrain.experiments import tally
from jaxtrain.experiments.ensemble import Committee, Earlier, find_earlier
from jaxtrain.experiments.hooks import users_callbacks
from jaxtrain.experiments.noise import NoiseTest
from jaxtrain.experiments.predictions import Predictor
from jaxtrain.stored.opening import StoredRun, open_run
from jaxtrain.task import HostArrays
from jaxtrain.tasks import find_task
from jaxtrain.training.callbacks import Callbacks
from jaxtrain.training.checkpoint import Checkpoint
from jaxtrain.training.folder import RunFolder, find_checkpoint
from jaxtrain.training.runner import LoadedModel


def predict_again(
    stored: StoredRun,
    model: LoadedModel,
    split: str,
    examples: Examples,
    positions: np.ndarray | None,
    folder: Path,
    bags_before: HostArrays | None,
) -> tuple[HostArrays, dict[str, Any]]:
    """Write the files that the settings ask for. Gives the ensemble's mean, and further metrics."""
    task, settings, earlier = stored.task, stored.task.settings, None
    if bags_before is not None:
        earlier = Earlier(bags_before, 1 / settings.bag)
    elif settings.boost_epochs and not stored.has_other_data:
        run = RunFolder(stored.checkpoint.path.parents[1])
        earlier = find_earlier(settings, run, split, model.step)
    noise = NoiseTest(task, examples) if settings.noise_passes > 1 else None
    if not (earlier or noise or settings.save_predictions):
        return {}, {}
    predictor = Predictor(task, split, examples, Callbacks(users_callbacks(settings)), positions)
    # A run that is read-only can still be scored.
    home = next(path for path in (folder, *folder.parents) if path.exists())
    formats = [settings.save_predictions or "npz"] if os.access(home, os.W_OK) else []
    mean, scores = predictor.write(model, folder / "predictions", formats, earlier, noise)
    return mean, {
        f"{tag}_{name}": value for tag, row in scores.items() for name, value in row.items()
    }


def open_ensemble(
    path: str | Path, step: str | int, overrides: Mapping[str, Any], *, trust_code: bool
) -> tuple[StoredRun, list[Checkpoint]]:
    """A run. For a folder of bags that predict from images, the first and the others' weights."""
    folder = RunFolder(path)
    config = folder.stored_config() or {}
    kind, count = tally.members_of(config)
    if kind == "bag":
        trust.check(config, path, trust_code=trust_code)
    if kind != "bag" or not issubclass(find_task(config["task"]), Predicts):
        return open_run(path, step, overrides, trust_code=trust_code), []
    first, *others = (folder.member(kind, number).path for number in range(1, count + 1))
    return open_run(first, step, overrides, trust_code=trust_code), [
        find_checkpoint(other, step) for other in others
    ]


def together(
    model: LoadedModel, others: Sequence[Checkpoint], stored: StoredRun, *, ema: bool
) -> LoadedModel:
    if not others:
        return model
    weights = (checkpoint.weights(stored.program, ema=ema) for checkpoint in others)
    members = [replace(model, params=p, buffers=b, activity=None) for p, b in weights]
    return Committee(**vars(model), others=members)
