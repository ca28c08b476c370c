"""Super-resolution generators against spandrel, the loader of chaiNNer and ComfyUI."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flax import nnx
from torch import nn

from jaxtrain.errors import UsageError
from jaxtrain.interop.layout import CheckpointLayout
from jaxtrain.interop.state_dict import load_state_dict, state_dict
from jaxtrain.models.registry import create_model
from jaxtrain.systems.neosr.models import ARCHITECTURES, GENERATORS
from jaxtrain.systems.neosr.spandrel import DIV2K_MEAN, export_warnings
from parity.classifiers import call_factory
from parity.pair import compare
from parity.report import Report

_TRUNK = {"embed_dim": 12, "depths": (2, 2), "num_heads": (2, 3), "window_size": 4}

SMALL_MODELS: dict[str, dict[str, Any]] = {
    name: {"name": name, **options}
    for name, options in (
        ("compact", {"num_feat": 8, "num_conv": 2}),
        ("span", {"feature_channels": 8}),
        ("realplksr", {"dim": 16, "n_blocks": 2, "kernel_size": 5, "dysample": True}),
        ("swinir_small", _TRUNK),
        ("hat_s", _TRUNK | {"compress_ratio": 3, "squeeze_factor": 4, "upscale": 2}),
        ("dat_s", {"embed_dim": 96, "depths": (2, 1), "num_heads": 4, "split_size": (2, 4)}),
        ("omnisr", {"num_feat": 16, "res_num": 1, "window_size": 4, "upscale": 2}),
    )
}


class Network:
    """`model` has the keys of a config's `model` group. `factory` stands in for spandrel."""

    def __init__(
        self,
        model: Mapping[str, Any],
        factory: Callable[..., nn.Module] | None = None,
        *,
        batch_size: int = 2,
    ) -> None:
        self.name, self.factory, self.batch_size = model["name"], factory, batch_size
        self.given = {key: value for key, value in model.items() if key != "name"}
        self.options = dict(ARCHITECTURES[self.name].parse(self.given, prefix="model."))
        # spandrel's transformers can be given any mean once they are loaded.
        self.has_mean = self.options.get("in_chans") == 3
        if factory:
            return
        if self.name not in GENERATORS or self.name.startswith(("esrgan", "spanplus")):
            raise UsageError(
                f"spandrel has no '{self.name}' under neosr's tensor names. Name a PyTorch model "
                "with --reference=module:factory, or check against what neosr computed: "
                "python -m parity recorded tests/recorded/neosr."
            )
        mean = {"rgb_mean": DIV2K_MEAN} if self.has_mean else {}
        if warnings := export_warnings(self.name, self.given | mean):
            raise UsageError("\n".join(warnings))

    def check(self, checkpoint: Path | None = None) -> Report:
        """On the weights of `checkpoint`, or else on initial ones plus noise."""
        model: Any = nnx.jit(lambda: create_model(self.name, **self.given))()
        if checkpoint:
            _load(model, checkpoint)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            reference = self.create_reference(state_dict(model))
            for p in () if checkpoint else reference.parameters():
                p.add_(torch.randn_like(p) * (0.1 if p.ndim < 2 else 0.5 * p[0].numel() ** -0.5))
            multiple = getattr(model, "multiple", 8)
            side = max(2 * multiple, model.smallest, 16)
            images = torch.rand(self.batch_size, model.in_chans, side, side + multiple)
        report = compare(reference, model, images)
        if self.name.startswith("span"):  # each side folds `eval_conv` anew, with its own rounding
            report.checks = [check for check in report.checks if check.name != "round trip"]
        return report

    def create_reference(self, tensors: Mapping[str, np.ndarray]) -> nn.Module:
        if self.factory:
            reference = call_factory(self.factory, self.given)
            try:
                reference.load_state_dict({name: torch.tensor(a) for name, a in tensors.items()})
            except RuntimeError as error:
                raise UsageError(
                    f"--reference builds a model whose state dict does not fit. {error}"
                ) from None
            return reference
        reference = load_in_spandrel(tensors).model
        if self.has_mean:
            reference.mean = torch.tensor(self.options["rgb_mean"]).view(1, 3, 1, 1)
        return reference


def _load(model: nnx.Module, path: Path) -> None:
    snapshot = CheckpointLayout().read(path)
    try:
        load_state_dict(model, snapshot.weights or snapshot.ema)
    except UsageError as error:
        raise UsageError(
            f"'{path}': {error}\nDescribe its model with --config.model.KEY=VALUE."
        ) from None


def load_in_spandrel(tensors: Mapping[str, np.ndarray]) -> Any:
    try:
        import spandrel
    except ModuleNotFoundError:
        raise UsageError(
            "This comparison needs spandrel. Install it: pip install '.[parity]'."
        ) from None

    state = {name: torch.tensor(array) for name, array in tensors.items()}
    return spandrel.ModelLoader().load_from_state_dict(state).eval()
