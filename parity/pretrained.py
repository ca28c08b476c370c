"""A hub model against the library that published it, from a photograph to the outputs."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from PIL import Image
from sklearn.datasets import load_sample_images

from jaxtrain.interop import hub_transformers
from jaxtrain.interop.state_dict import load_state_dict
from jaxtrain.models import hub
from jaxtrain.vision.classification.task import Classification
from parity.layers import error_in_any_layout
from parity.pair import Pair, check_forward, full_precision
from parity.report import OUTPUT_BOUND, Check, Report

Library = tuple[torch.nn.Module, torch.Tensor, Callable[[str], str]]
"""Its model, its input for the photographs, and our name for each of its layers."""


def check_pretrained(name: str) -> Report:
    """Each side loads the weights and prepares the photographs in its own way."""
    pretrained = hub.fetch(name)
    photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    config = {"task": "classification", "model": pretrained.model, "data": pretrained.data}
    settings = Classification.Settings.parse(config)
    preprocessing = Classification(settings).preprocessing
    transform, rng = preprocessing.eval_transform(), np.random.default_rng(0)
    pixels = np.stack([np.asarray(transform(photograph, rng)) for photograph in photographs])
    images = np.asarray(preprocessing.normalize(jax.numpy.asarray(pixels)))
    model = nnx.eval_shape(lambda: settings.model.create(nnx.Rngs(0)))
    load_state_dict(model, pretrained.tensors)
    model.eval()

    load = _transformers if pretrained.library == "transformers" else _timm
    reference, inputs, rename = load(pretrained.repository, photographs)
    report = Report(name)
    report.checks.append(
        Check("preprocessing", error_in_any_layout(images, inputs.numpy()), OUTPUT_BOUND)
    )
    with full_precision():
        check_forward(Pair(reference.eval(), model, (inputs,), (images,)), report, rename)
    return report


def _timm(repository: str, photographs: list[Image.Image]) -> Library:
    import timm

    model = timm.create_model(f"hf-hub:{repository}", pretrained=True)
    transform: Any = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, torch.stack([transform(photograph) for photograph in photographs]), str


def _transformers(repository: str, photographs: list[Image.Image]) -> Library:
    import transformers

    transformers.logging.disable_progress_bar()
    architecture = transformers.AutoConfig.from_pretrained(repository).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(repository, dtype=torch.float32)
    # These models were trained on Pillow's pixels. The other backend rounds a few differently.
    processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
    inputs = processor(photographs, return_tensors="pt")["pixel_values"]
    return _MainOutput(model), inputs, _our_name


class _MainOutput(torch.nn.Module):
    """The logits, or without a head what ours returns: the pooled maps, or the class token."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        result = self.model(images)
        if "logits" in result:
            return result.logits
        hidden = result.last_hidden_state
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0]


def _our_name(layer: str) -> str:
    # In memory, transformers numbers a ViT's blocks otherwise than in its files.
    layer = re.sub(r"^(vit\.)?layers\.", "encoder.layer.", layer.removeprefix("model."))
    return hub_transformers.rename(layer)
