"""A command uses a task's method only if the task inherits the class that declares it."""

import json

import pytest

import jaxtrain
from tests import tiny
from tests.ensembles import toys


class Unrelated(toys.Mirror):
    def report(self, *arguments):
        pytest.fail("This is the user's own method.")

    predict = features = report


def test_a_method_that_merely_has_the_name_is_not_called(capsys):
    toys.write_data()
    jaxtrain.train(toys.config(task=f"{__name__}:Unrelated"), "run")
    assert tiny.command("evaluate", "run") == 0
    assert "loss" in json.loads(capsys.readouterr().out.splitlines()[-1])
    assert tiny.command("predict", "run", ".", "--output=out.csv") == 2
    assert "does not inherit from jaxtrain.Predicts" in capsys.readouterr().err
    assert tiny.command("features", "run", "--output=out.h5") == 2
    assert "does not inherit from jaxtrain.HasFeatures" in capsys.readouterr().err


def test_a_task_on_arrays_checks_its_data(capsys):
    toys.write_data()
    assert tiny.command("check-data", "pairs.npz", f"--config.task={toys.config()['task']}") == 0
    assert "training images a second" in capsys.readouterr().out
