import jax
import numpy as np
import pytest
import torch

from jaxtrain.errors import UsageError
from jaxtrain.optim.schedules import create_schedule
from jaxtrain.optim.settings import OptimizerSettings
from jaxtrain.systems.neosr.option_file.optimizers import from_neosr


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, {0: 0.1, 10: 0.55, 20: 1, 60: 0.55, 100: 0.1}),
        ({"schedule": "constant"}, {0: 0.1, 20: 1, 99: 1}),
        ({"warmup_fraction": 0}, {0: 1, 50: 0.55}),
        ({"warmup_fraction": 1}, {0: 0.1, 50: 0.55}),
        ({"schedule": "multistep", "milestones": (3, 5)}, {10: 0.55, 29: 1, 30: 0.1, 99: 0.01}),
        ({"schedule": "exponential", "gamma": 0.5}, {10: 0.55, 20: 0.25, 39: 0.125}),
        ({"schedule": "linear"}, {10: 0.55, 49: 0.55, 99: 0.1}),
        ({"schedule": "step", "step_size": 3}, {10: 0.55, 29: 1, 30: 0.1, 59: 0.1, 60: 0.01}),
        ({"schedule": "step", "step_size": 25, "schedule_unit": "update"}, {24: 1, 25: 0.1}),
        ({"schedule": "cosine_annealing"}, {10: 0.55, 50: 0.55, 59: 0.55, 100: 0.1}),
        ({"schedule": "constant", "warmup_steps": 4}, {0: 0.25, 2: 0.75, 3: 1, 10: 1}),
        ({"schedule": "cosine_by_epoch"}, {0: 0.5, 9: 0.5, 10: 1, 29: 1, 40: 0.868198, 69: 0.55}),
        ({"schedule": "linear_by_epoch"}, {9: 0.5, 29: 1, 40: 0.775, 99: 0.2125}),
        ({"warmup_steps": 0}, {0: 1, 50: 0.55}),
        (
            {"schedule": "optax:cosine_decay_schedule", "schedule_options": {"decay_steps": 80}},
            {10: 0.55, 40: 0.5, 80: 0},
        ),
    ],
)
def test_rates(options, rates):
    settings = {"lr": 1, "warmup_fraction": 0.2, "min_lr_fraction": 0.1} | options
    schedule = create_schedule(OptimizerSettings.parse(settings), steps=100, steps_per_epoch=10)
    assert {step: float(schedule(step)) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize(
    ("table", "scheduler"),
    [
        ({"type": "multisteplr", "milestones": [2, 8, 8], "gamma": 0.5}, "MultiStepLR"),
        ({"type": "cosineannealing", "T_max": 7, "eta_min": 0.02}, "CosineAnnealingLR"),
    ],
)
def test_neosrs_schedules_are_pytorchs_after_the_warm_up(table, scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    arguments = {key: value for key, value in table.items() if key != "type"}
    theirs, rates = getattr(torch.optim.lr_scheduler, scheduler)(optimizer, **arguments), []
    for i in range(1, 31):
        rates.append(0.1 * i / 4 if i < 4 else theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
    settings = OptimizerSettings.parse(from_neosr({"type": "adam", "lr": 0.1}, table, 4))
    ours = jax.jit(create_schedule(settings, steps=30, steps_per_epoch=10))
    np.testing.assert_allclose(ours(np.arange(30)), rates, rtol=1e-6)


def branching(rate):
    return lambda step: rate if step < 5 else 0


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("step", "needs 'optimizer.step_size'.*number of epochs"),
        ("cosin", "Did you mean 'cosine'"),
        ("optax:cosine_decay_schedule", "decay_steps.*'optimizer.schedule_options'"),
        ("tests.optim.test_schedules:branching", "written with jax.numpy"),
    ],
)
def test_bad_schedules(schedule, message):
    with pytest.raises(UsageError, match=message):
        create_schedule(OptimizerSettings.parse({"schedule": schedule}), 10)
