"""Exported generators in spandrel, and the warnings about those that it gets wrong."""

import json

import numpy as np
import pytest
import torch
from flax import nnx

import jaxtrain
from jaxtrain.systems.neosr.spandrel import DIV2K_MEAN, export_warnings
from parity.__main__ import main
from parity.report import OUTPUT_BOUND, relative_error
from parity.superres import load_in_spandrel
from tests.systems.neosr.tiny_models import TINY, randomized

DIV2K = {"rgb_mean": DIV2K_MEAN}
SAME, WRONG, REFUSED = None, "wrong images", "cannot load"


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("compact", {}, SAME),
        ("compact", {"upscale": 3, "num_in_ch": 1}, SAME),
        ("compact", {"act_type": "leakyrelu"}, REFUSED),
        ("esrgan", {}, SAME),
        ("esrgan", {"scale": 1}, SAME),
        ("esrgan", {"num_grow_ch": 16}, REFUSED),
        ("span", {}, SAME),
        ("span", {"norm": True}, WRONG),
        ("spanplus", {}, REFUSED),
        ("realplksr", {"dysample": False}, SAME),
        ("realplksr", {"upscale": 3, "use_ea": False}, SAME),
        ("realplksr", {"upscale": 1}, SAME),
        ("realplksr", {"norm_groups": 2}, WRONG),
        ("realplksr", {"in_ch": 1, "out_ch": 1}, REFUSED),
        ("swinir_small", {}, WRONG),
        ("swinir_small", DIV2K | {"upsampler": "pixelshuffle", "upscale": 3}, SAME),
        ("swinir_small", DIV2K | {"qkv_bias": False}, REFUSED),
        ("swinir_small", DIV2K | {"upsampler": "nearest+conv", "resi_connection": "3conv"}, SAME),
        ("hat_s", DIV2K | {"upscale": 2}, SAME),
        ("dat_s", {}, WRONG),
        ("dat_s", DIV2K | {"embed_dim": 96, "upscale": 3, "qkv_bias": False}, SAME),
        ("dat_s", DIV2K | {"upsampler": "pixelshuffledirect", "resi_connection": "3conv"}, SAME),
        ("dat_s", DIV2K | {"depths": (1, 1)}, REFUSED),
        ("omnisr", {"block_num": 2, "bias": False, "window_size": 3}, SAME),
        ("omnisr", {"pe": False, "window_size": 8, "upscale": 1}, SAME),
        ("omnisr", {"pe": False}, WRONG),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
@pytest.mark.slow
def test_a_warning_says_what_spandrel_does(name, options, expected):
    options = TINY[name] | options
    warnings = export_warnings(name, options)
    assert outcome(name, options) == expected
    assert bool(warnings) == bool(expected)
    assert all(expected in warning for warning in warnings)


def outcome(name, options):
    model = randomized(name, **options)
    tensors = jaxtrain.state_dict(model)
    try:
        theirs = load_in_spandrel(tensors)
    except Exception:
        return REFUSED
    if theirs.scale != model.upscale:
        return REFUSED
    side = 4 * max(model.multiple, 4)
    x = np.random.default_rng(0).random((1, model.in_chans, side, side + 4), np.float32)
    with torch.no_grad():
        expected = theirs.model(torch.tensor(x)).movedim(1, -1)
    ours = nnx.jit(lambda model, x: model(x))(model, np.moveaxis(x, 1, -1))
    return SAME if relative_error(ours, expected) < OUTPUT_BOUND else WRONG


@pytest.mark.slow
def test_the_live_comparison(capsys):
    flags = [f"--config.model.{key}={value}" for key, value in TINY["hat_s"].items()]
    flags += ["--config.model.upscale=1", "--config.model.rgb_mean=0.4,0.5,0.6"]
    assert main(["hat_s", *flags, "--batch_size=1", "--json"]) == 0
    names = " ".join(check["name"] for check in json.loads(capsys.readouterr().out)["checks"])
    assert all(word in names for word in ("layers", "gradients", "bfloat16", "round trip"))


@pytest.mark.parametrize(
    ("words", "message"),
    [(["unet"], "parity recorded"), (["compact", "--config.model.act_type=relu"], "prelu")],
)
def test_what_spandrel_lacks_is_not_compared(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err
