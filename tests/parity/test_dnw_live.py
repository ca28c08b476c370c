"""The DNW models against live PyTorch, and that reference against the original."""

import numpy as np
import pytest
import torch

from jaxtrain.models.registry import find_architecture
from jaxtrain.systems.dnw.option_file import DNWExperiment
from parity.__main__ import main
from parity.recorded import Case
from parity.references import dnw
from parity.report import format_checks
from tests.tiny import RECORDED


@pytest.mark.slow
def test_every_live_check_of_a_static_graph(capsys):
    assert main(["dnw_static", "--updates=5"]) == 0, capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    [
        "static_dnw_train",
        "discrete_dnw_no_update_eval",
        "discrete_reg_td_eval",
        "discrete_td_rho0_train",
        "continuous_dnw_rejected_step_eval",
        "continuous_dnw_frozen_steps_train",
        "mobilenet_cifar_train",
    ],
)
def test_the_reference_matches_the_original(name):
    case = Case(RECORDED / "dnw" / name)
    options = DNWExperiment.parse({"model": case.meta["model"]} | case.meta["options"])
    given = options.to_settings()["model"] | (
        {"freeze_step_sizes": True} if "frozen" in name else {}
    )
    model = dnw.create_model(find_architecture(given.pop("name")).parse(given))
    model.load_state_dict({k: torch.tensor(v) for k, v in case.tensors("state_dict").items()})
    model.double().train(case.meta["training"])

    inputs = case.tensors("inputs")
    logits = model(torch.tensor(inputs["image"]).double())
    torch.nn.functional.cross_entropy(logits, torch.tensor(inputs["label"]).long()).backward()
    np.testing.assert_allclose(logits.detach(), case.expected["logits"], atol=1e-6)
    check = case.check_gradients({name: p.grad for name, p in model.named_parameters()})
    assert check.passed, format_checks([check])
