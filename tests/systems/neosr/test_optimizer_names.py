import pytest

from jaxtrain.errors import UsageError
from jaxtrain.systems.neosr.option_file.optimizers import from_neosr

ADAMW = {"type": "AdamW", "lr": 1e-3}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"foreach": True}, {"name": "adamw", "beta2": 0.999, "weight_decay": 0.01}),
        ({"type": "Adam", "decoupled_weight_decay": True}, {"name": "adamw", "weight_decay": 0}),
        (
            {"type": "AdamW_SF", "schedule_free": True, "warmup_steps": 9, "r": 1},
            {"name": "adamw_sf", "sf_warmup_steps": 9, "sf_step_power": 1, "warmup_steps": None},
        ),
        ({"type": "AdamW_Win", "acceleration_mode": "off"}, {"acceleration": "none"}),
        (
            {"type": "SOAP_SF", "schedule_free": True, "beta": 0.8, "mars_gamma": 0.1},
            {"name": "soap_sf", "beta1": 0.8, "sf_warmup_steps": 1600, "mars_gamma": 0},
        ),
        (
            {"type": "soap_sf", "beta": 0.8, "betas": [0.7, 0.99], "mars": True},
            {"beta1": 0.7, "mars_gamma": 0.0025},
        ),
    ],
)
def test_translation(table, expected):
    values = from_neosr(ADAMW | table)
    assert {key: values[key] for key in expected} == expected
    assert "clip_grad" not in values


@pytest.mark.parametrize(
    ("table", "scheduler", "message"),
    [
        ({"type": "SOAP_SF", "caution": True}, None, "'train.optim_d.caution' is true"),
        ({"type": "SOAP_SF", "betas": 0.9}, None, "'train.optim_d.betas' cannot be 0.9"),
        ({"type": "SOAP_SF", "beta": 1.5}, None, "'train.optim_d.beta' cannot be 1.5"),
        ({"type": "SOAP_SF", "max_precond_dim": 0}, None, "'train.optim_d.max_precond_dim' cannot"),
        ({"type": "adamv"}, None, "'train.optim_d.type' cannot be 'adamv'. Did you mean"),
        ({"maximize": True}, None, "'train.optim_d.maximize' is not supported by AdamW"),
        ({"lr": None}, None, "'train.optim_d.lr' lacks a value"),
        ({"lr": "fast"}, None, "'train.optim_d.lr' cannot be 'fast'"),
        ({"betas": [0.9, 0.9, 0.9]}, None, "adamw takes 2 numbers"),
        ({"betas": [0.9, 1.5]}, None, r"'train.optim_d.betas\[1\]' cannot be 1.5"),
        ({"type": "adan", "no_prox": "false"}, None, "true or false"),
        ({"type": "adan_sf", "warmup_steps": 0.5}, None, "'train.optim_d.warmup_steps' cannot"),
        ({}, {"type": "onecycle"}, "'train.scheduler.type' cannot be 'onecycle'"),
        ({}, {"type": "multisteplr"}, "'train.scheduler.milestones' lacks a value"),
        ({}, {"type": "cosineannealing", "T_max": 0}, "'train.scheduler.T_max' cannot be 0"),
        ({}, {"type": "cosineannealing", "T_max": 5, "eta_min": 1}, "eta_min' cannot be 1"),
    ],
)
def test_problems_have_the_originals_names(table, scheduler, message):
    with pytest.raises(UsageError, match=message):
        from_neosr(ADAMW | table, scheduler, table="train.optim_d")
