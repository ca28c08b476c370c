"""Recorded cases of neosr's losses, its metrics and its wavelet bands."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

from jaxtrain.interop.mapping import dotted
from jaxtrain.systems.neosr.losses import ContentLosses, LossSettings, gan_loss, load_constants
from jaxtrain.systems.neosr.metrics import MetricSettings, create_metrics
from jaxtrain.systems.neosr.option_file.losses import from_neosr
from jaxtrain.systems.neosr.wavelets import wavelet_bands
from jaxtrain.vision.features import vgg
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
    if model == "vgg_perceptual_loss":
        return _perceptual(case, images["prediction"], images["target"])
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


def _perceptual(case: Case, prediction: np.ndarray, target: Any) -> list[Check]:
    """The drawn VGG19 is read from a file, as a user's is."""
    state, layers = case.tensors("state_dict"), vgg.layer_names(vgg.VGG19)
    tensors = {
        f"features.{index}.{kind}": state[name]
        for (index, layer), kind in itertools.product(enumerate(layers), ("weight", "bias"))
        if (name := f"vgg.vgg_net.{layer}.{kind}") in state
    }
    table = {"type": case.meta["model"], **case.meta["options"]}
    group, keys = from_neosr("perceptual", table, scale=case.meta["scale"])
    with tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(tensors, file := Path(folder, "vgg.safetensors"))
        settings = LossSettings.parse({group: keys | {"pretrained": str(file)}})
        arrays = load_constants(settings)
    graph, outline = nnx.split(nnx.eval_shape(lambda: ContentLosses(settings)))

    def objective(
        output: jax.Array, constants: nnx.State
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        losses = nnx.merge(graph, constants)
        loss = losses(output, target, colour_target=target, key=jax.random.key(0))[group]
        terms = losses.perceptual.terms(output, target)
        return loss, terms | {"loss": loss, "plain": settings.perceptual.weight * terms["plain"]}

    constants = nnx.map_state(lambda path, _: arrays[dotted(path)], outline)
    gradient, outputs = jax.jit(jax.grad(objective, has_aux=True))(prediction, constants)
    return [
        *case.check_outputs(outputs),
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
