import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from jaxtrain.errors import UsageError
from jaxtrain.interop import optimizer_state
from jaxtrain.interop.files import write_files
from jaxtrain.interop.layout import Snapshot
from jaxtrain.interop.mapping import Tensor
from jaxtrain.optim.optimizers import create_optimizer
from jaxtrain.optim.schedules import create_schedule
from jaxtrain.optim.settings import OptimizerSettings
from jaxtrain.systems.neosr.checkpoint_files import NeosrLayout
from jaxtrain.systems.neosr.option_file.optimizers import from_neosr
from tests import tiny

RUN = tiny.RECORDED / "neosr/train_gan"
ADAN_SF = {"type": "adan_sf", "lr": 0.03, "weight_decay": 0.01}


def weights(value):
    return {name: np.full(2, value, np.float32) for name in ("net_g.weight", "net_d.weight")}


def load(path):
    return torch.load(path, weights_only=True)


def export(snapshot, path, layout=None):
    files = (layout or NeosrLayout()).write(snapshot, Path(path))
    write_files(files)
    return [str(path) for path in files]


def test_the_originals_run_comes_back_as_it_was(caplog):
    snapshot, optimizers = NeosrLayout().read(RUN / "10.state"), []
    assert (snapshot.step, snapshot.ema) == (10, {})
    for part, ramp, saved in zip(("net_g", "net_d"), (4, 2), snapshot.optimizers, strict=True):
        tensors = [
            Tensor(name, name, array.shape, tuple(range(array.ndim))[::-1], True)
            for name, array in snapshot.weights.items()
            if name.startswith(part) and not name.endswith(("_u", "_v"))
        ]
        settings = OptimizerSettings.parse(from_neosr(ADAN_SF | {"warmup_steps": ramp}))
        optimizer = create_optimizer(settings, tensors)
        arrays = optimizer_state.from_torch(optimizer, tensors, (), saved)
        assert arrays[optimizer.torch_slots["step"]] == 10
        optimizers.append(optimizer_state.to_torch(optimizer, tensors, arrays, None))
    files = export(replace(snapshot, optimizers=optimizers), "net_g_10.pth")
    assert files == ["net_g_10.pth", "net_d_10.pth", "10.state"]
    for name in files[:2]:
        assert list(load(name)["params"]) == list(load(RUN / name)["params"])
        torch.testing.assert_close(load(name), load(RUN / name), rtol=0, atol=0)
    torch.testing.assert_close(load("10.state"), load(RUN / "10.state"), rtol=0, atol=0)
    assert not caplog.records


@pytest.mark.parametrize(
    "files",
    [
        ["run/models/net_g_7.pth", "run/models/net_d_7.pth", "run/training_states/7.state"],
        ["models/net_g_latest.pth", "models/net_d_latest.pth", "models/latest.state"],
        ["net_g_7.pth", "net_d_7.pth", "7.state"],
        ["models/4x_v1.5.pt", "models/4x_v1.5.net_d.pt", "models/4x_v1.5.state"],
    ],
)
def test_files_find_each_other(files):
    assert export(Snapshot(weights(1), step=7), files[0]) == files
    found = [list(NeosrLayout().read(Path(file)).weights) for file in files]
    assert found == [["net_g.weight"], ["net_d.weight"], list(weights(1))]
    assert list(load(files[2])) == ["epoch", "iter", "optimizers", "schedulers"]


@pytest.mark.parametrize(("ema", "evaluated"), [(2, 2), (None, 3), (2, 1), (2, 3)])
def test_every_set_of_weights_comes_back(ema, evaluated):
    snapshot = Snapshot(weights(1), weights(ema) if ema else {}, weights(evaluated), step=3)
    export(snapshot, "model.pth")
    torch.testing.assert_close(
        load("model.pth"), {"params": {"weight": torch.full((2,), float(evaluated))}}
    )
    assert load("model.state")["iter"] == 3
    found = NeosrLayout().read(Path("model.state"))
    np.testing.assert_equal((found.weights, found.ema), (snapshot.weights, snapshot.ema))


@pytest.mark.parametrize(
    ("table", "create"),
    [
        (
            {"type": "MultiStepLR", "milestones": [2, 4, 4, 6], "gamma": 0.5},
            lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [99]),
        ),
        (
            {"type": "CosineAnnealing", "T_max": 6, "eta_min": 0.01},
            lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 99),
        ),
    ],
)
def test_pytorch_resumes_the_schedule(table, create):
    settings = OptimizerSettings.parse(from_neosr({"type": "adamw", "lr": 0.1}, table))
    tensors = [Tensor("net_g.weight", "w", (2,), (0,), True)]
    arrays = {"count": np.int32(4), "mu/w": np.ones(2, "f"), "nu/w": np.ones(2, "f")}
    saved = optimizer_state.to_torch(create_optimizer(settings, tensors), tensors, arrays, 7.0)
    export(Snapshot(weights(1), optimizers=[saved]), "g.pth", NeosrLayout([settings]))

    state = load("g.state")
    optimizer = torch.optim.AdamW([torch.zeros(2, requires_grad=True)])
    scheduler, rates = create(optimizer), []
    optimizer.load_state_dict(state["optimizers"][0])
    scheduler.load_state_dict(*state["schedulers"])
    for _ in range(6):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(rates, create_schedule(settings, 10)(np.arange(4, 10)), rtol=1e-5)

    # The original's own file has a Counter among its milestones.
    torch.save(state | {"schedulers": [create(optimizer).state_dict()]}, "g.state")
    assert NeosrLayout().read(Path("g.state")).step == 4


def test_the_entry_of_a_generators_file():
    def first(path="g.pth", **options):
        return NeosrLayout(**options).read(Path(path)).weights["net_g.weight"][0]

    keys = ["params-ema", "params_ema", "params", "state_dict"]
    sets = {key: {"module.weight": torch.full((2,), i)} for i, key in enumerate(keys)}
    for i in range(4):
        torch.save({key: sets[key] for key in reversed(keys[i:])}, "g.pth")
        assert (first(), first(param_key="state_dict")) == (i, 3)
    with pytest.raises(UsageError, match=r"'g\.pth' has no weights under 'params'.*state_dict"):
        first(param_key="params")
    for path in ("bare.pth", "bare.safetensors"):
        write_files({Path(path): {"weight": np.full(2, 5, "f")}})
        assert first(path) == 5
    assert list(NeosrLayout().read_network(Path("bare.pth"), "net_d")) == ["net_d.weight"]


@pytest.mark.parametrize(
    "layers",
    [
        "model.0 model.1.sub.0.RDB1.conv1.0 model.1.sub.10.RDB3.conv5.0 model.1.sub.11 "
        "model.3 model.6 model.8 model.10",
        "conv_first RRDB_trunk.0.RDB1.conv1 RRDB_trunk.10.RDB3.conv5 trunk_conv "
        "upconv1 upconv2 HRconv conv_last",
    ],
)
def test_old_esrgan_names(layers):
    def read(layers):
        names = [f"{layer}.{last}" for layer in layers for last in ("weight", "bias")]
        write_files({Path("old.pth"): {name: np.full(1, i) for i, name in enumerate(names)}})
        return NeosrLayout().read(Path("old.pth")).weights

    old = layers.split()
    new = ["conv_first", "body.0.rdb1.conv1", "body.10.rdb3.conv5", "conv_body"]
    new += ["conv_up1", "conv_up2", "conv_hr", "conv_last"]
    np.testing.assert_equal(read(old), read(new))
    with pytest.raises(UsageError, match="old ESRGAN that upscales in 1 stages"):
        read(old[:5] + old[6:])


def test_missing_files_are_named():
    Path("states").mkdir()
    Path("models").mkdir()
    state = shutil.copy(RUN / "10.state", Path("states/renamed.state"))
    with pytest.raises(UsageError, match=r"generator's file.*'models/net_g_renamed\.pth'"):
        NeosrLayout().read(state)
    shutil.copy(RUN / "net_g_10.pth", "models")
    with pytest.raises(UsageError, match=r"'models/net_d_10\.pth' is missing"):
        NeosrLayout().read(state)
    with pytest.raises(UsageError, match="not a training state"):
        NeosrLayout().read(shutil.copy(RUN / "net_g_10.pth", Path("other.state")))


def test_what_the_original_cannot_resume_is_said(caplog):
    saved = {"state": {}, "param_groups": [{"lr": 0.5, "params": [0]}]}
    snapshot = Snapshot(weights(1), optimizers=[saved], step=3)
    export(snapshot, "models/net_g_9.pth", NeosrLayout([OptimizerSettings()]))
    assert "no scheduler for this 'cosine'" in caplog.text
    assert "models/net_g_3.pth" in caplog.text
    assert load("training_states/9.state")["optimizers"][0]["param_groups"][0]["lr"] == 0.5


def test_a_profilers_counters_are_left_out():
    counters = {name: torch.zeros(1) for name in ("total_ops", "input.total_params")}
    torch.save({"input.bias": torch.ones(2)} | counters, "omnisr.pth")
    assert list(NeosrLayout().read(Path("omnisr.pth")).weights) == ["net_g.input.bias"]
