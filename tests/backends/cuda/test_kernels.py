"""Whole models and runs through the interpreted kernels, and the check at start-up."""

from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain.backends.cuda import norm
from jaxtrain.backends.cuda.kernels import CUDNN, PALLAS, Kernels
from jaxtrain.training.flops import count_flops
from jaxtrain.vision.classification.task import Classification
from parity.recorded import Case, check_case
from parity.report import format_checks
from tests import tiny
from tests.backends.cuda.interpreting import fused

BATCH = {"image": np.zeros((16, 8, 8, 3), np.uint8), "label": np.zeros(16, np.int32)}
QUICK = ("small_static",)
ATTENDING = ("swinir", "hat", "dat_x2_train", "omnisr", "metagan")
CASES = [
    path
    for pattern in ("topomoe/*.npz", *(f"neosr/{name}*.npz" for name in ATTENDING))
    for path in sorted(tiny.RECORDED.glob(pattern))
]


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * (p.stem not in QUICK)) for p in CASES],
)
def test_the_kernels_match_the_originals(path, monkeypatch):
    kernels = fused()
    monkeypatch.setattr(Kernels, "choose", lambda *_, **__: kernels)
    with kernels.use():
        checks = check_case(Case(path))
    assert "attention" in kernels.called
    assert checks and all(check.passed for check in checks), format_checks(checks)


@pytest.mark.slow
def test_a_sharded_run_follows_the_plain_one():
    more = {"model__img_size": 16, "batch_size": 64, "accum_steps": 2, "remat": True}
    more |= {"sharding": "fsdp", "data__val_split": None, "tensorboard": False}
    for kernels in ("plain", "interpreted"):
        jaxtrain.train(tiny.config(tiny.TOPOMOE, kernels=kernels, **more), kernels)
    assert (
        "kernels   interpreted: attention, mix, norm" in Path("interpreted/train.log").read_text()
    )
    assert "kernels   plain" in Path("plain/train.log").read_text()
    rows = zip(tiny.rows("interpreted", "train"), tiny.rows("plain", "train"), strict=True)
    for ours, theirs in rows:
        for name in (n for n in theirs if n.endswith(("loss", "grad_norm", "cost", "entropy"))):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5), name


def test_arithmetic_is_counted_as_in_the_plain_form():
    programs = (
        tiny.program(tiny.config(tiny.TOPOMOE, kernels=k)) for k in ("plain", "interpreted")
    )
    plain, ours = (count_flops(program.trace(BATCH).jaxpr.jaxpr) for program in programs)
    assert ours == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize(
    ("mode", "capability", "deterministic", "allowed"),
    [
        ("fused", "9.0", False, PALLAS | CUDNN),
        ("fused", "12.0", True, PALLAS),
        ("fused", "7.5", False, set()),
        ("fused", "gfx942", False, set()),
        ("plain", "9.0", False, set()),
    ],
)
def test_the_choice(mode, capability, deterministic, allowed):
    device = SimpleNamespace(compute_capability=capability)
    assert Kernels.choose(mode, device, deterministic=deterministic).allowed == allowed


@pytest.fixture
def checked(monkeypatch):
    """A program whose interpreted kernels are checked as those on a GPU are."""
    monkeypatch.setattr("jaxtrain.training.program.Program._runs_kernels", True)
    one_stage = tiny.TOPOMOE | {"model.depths": (1,), "model.num_experts": (4,)}
    return lambda **more: tiny.program(tiny.config(one_stage, kernels="interpreted", **more))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.slow
def test_sound_kernels_pass_the_check(checked, precision, capsys):
    program = checked(precision=precision, model__attn_drop_rate=0.1)
    program.trace(BATCH)
    assert program.kernels.called == ["attention", "mix", "norm"]
    assert "not used" not in capsys.readouterr().err


def test_a_wrong_kernel_and_one_that_cannot_run_give_way_to_the_plain_form(
    checked, monkeypatch, capsys
):
    def unavailable(maps, weights, dtype, interpret):
        def fail(*_):
            raise RuntimeError("no kernel image is available")

        return (maps @ weights).astype(dtype) + jax.pure_callback(fail, jnp.zeros(()))

    mean = norm._Problem.mean
    monkeypatch.setattr(norm._Problem, "mean", lambda self, x: 1.03 * mean(self, x))
    monkeypatch.setattr("jaxtrain.backends.cuda.mixing.mix", unavailable)
    program = checked()
    text = str(program.trace(BATCH).jaxpr)
    assert "attention_forward" in text
    assert "norm_forward" not in text and "callback" not in text
    log = capsys.readouterr().err
    assert "The fused kernel 'norm' is not used: it differs from the plain JAX" in log
    assert "The fused kernel 'mix' is not used: it failed with" in log


def test_a_loss_with_second_derivatives_takes_the_plain_forms(monkeypatch, capsys):
    def penalty(self, model, batch, key):
        slope = jax.grad(lambda images: model(images).sum())(batch["image"] / 255)
        return jnp.sum(slope**2), {}

    monkeypatch.setattr(Classification, "loss", penalty)
    program = tiny.program(tiny.config(tiny.TOPOMOE, kernels="interpreted"))
    assert "pallas_call" not in str(program.trace(BATCH).jaxpr)
    assert "'attention' is not used: tracing failed" in capsys.readouterr().err
