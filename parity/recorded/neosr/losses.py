"""Recorded cases of neosr's losses, its metrics and its wavelet bands."""

import itertools

import jax
import numpy as np

from jaxtrain.systems.neosr.losses import ContentLosses, LossSettings, gan_loss
from jaxtrain.systems.neosr.metrics import MetricSettings, create_metrics
from jaxtrain.systems.neosr.option_file.losses import from_neosr
from jaxtrain.systems.neosr.wavelets import wavelet_bands
from parity.recorded.case import Case
from parity.report import Check

_PIXEL_TYPES = ("L1Loss", "MSELoss", "HuberLoss", "chc_loss")


def run(case: Case) -> list[Check]:
    model, inputs = case.meta["model"], case.tensors("inputs")
    if model.startswith("calculate_"):
        return _metrics(case, inputs["prediction"], inputs["target"])
    images = {name: np.moveaxis(x, 1, -1).astype(np.float32) for name, x in inputs.items()}
    if model == "wavelet_guided":
        bands = jax.jit(wavelet_bands)(images["image"])
        return case.check_outputs({"output": np.moveaxis(np.asarray(bands), -1, 1)})
    return _loss(case, images["prediction"], images.get("target"))


def _loss(case: Case, prediction: np.ndarray, target: np.ndarray | None) -> list[Check]:
    model = case.meta["model"]
    slot = "pixel" if model in _PIXEL_TYPES else model.removesuffix("_loss")
    group, keys = from_neosr(slot, {"type": model, **case.meta["options"]})
    settings = LossSettings.parse({group: keys})

    def objective(output: jax.Array, target: jax.Array) -> jax.Array:
        if group != "gan":
            losses = ContentLosses(settings)
            return losses(output, target, colour_target=target, key=jax.random.key(0))[group]
        call = case.meta["call"]
        weight = 1 if call["is_disc"] else settings.gan.weight
        return weight * gan_loss(output, call["target_is_real"], settings.gan)

    loss, gradient = jax.jit(jax.value_and_grad(objective))(prediction, target)
    return [
        *case.check_outputs({"loss": loss}),
        case.check_gradients({"prediction": np.moveaxis(np.asarray(gradient), -1, 1)}),
    ]


def _metrics(case: Case, prediction: np.ndarray, target: np.ndarray) -> list[Check]:
    scores = {}
    for space, border in itertools.product(("rgb", "y"), (0, 4)):
        keys = {"crop_border": border, "test_y_channel": space == "y"}
        metrics = create_metrics(MetricSettings.parse({"psnr": keys, "ssim": keys}))
        for name, metric in metrics.items():
            scores[f"{name}_{space}_crop{border}"] = metric(prediction, target)
    return case.check_outputs(scores)
