import numpy as np
import pytest

import jaxtrain
from jaxtrain.data.folds import subset
from jaxtrain.training.callbacks import Callbacks
from tests import tiny
from tests.ensembles import toys


class Diary(jaxtrain.Callback):
    def __init__(self):
        self.events, self.losses = [], []

    def on_run_start(self, run):
        self.events.append(f"start {run.step}")

    def on_epoch_start(self, run):
        self.events.append(f"( {run.epoch:g}")

    def on_batch_end(self, step, metrics):
        self.events.append(step)
        self.losses.append(metrics["loss"])

    def on_epoch_end(self, run):
        assert run.model.score(run.splits["val"])["loss"] == run.scores["loss"]
        self.events.append(f") {run.epoch:g}")

    def on_run_end(self, run):
        self.events.append("end")

    def edit_examples(self, split, training, examples):
        return subset(examples, np.arange(8)) if training else examples

    def edit_losses(self, epoch, losses):
        return {"loss": losses["loss"] + epoch}


def test_events_come_in_order_and_edits_reach_the_files():
    toys.write_data()
    diary = Diary()
    config = toys.config(save_losses="npz", save_predictions="npz", eval_first=True)
    config["callbacks"] = "tests.ensembles.toys:Doubler"
    jaxtrain.train(config, "run", callbacks=[diary])
    assert diary.events == ["start 0", "( 0", 1, 2, ") 1", "( 1", 3, 4, ") 2", "end"]
    assert diary.losses == tiny.losses("run")
    assert np.load("run/outputs/losses/epoch-2.npz")["loss"] - 2 == pytest.approx(
        diary.losses[2:], abs=1e-6
    )
    assert [row["step"] for row in tiny.rows("run", "val")] == [0, 2, 4]
    for step in (0, 2, 4):
        found = np.load(f"run/outputs/predictions/val-{step}.npz")
        assert np.array_equal(found["doubled"], 2 * found["fake_target"])


def test_only_what_is_overridden_is_listened_for():
    callbacks = Callbacks([toys.Doubler(), crash := toys.Crash(1)])
    assert callbacks.overriding("on_batch_end") == [crash]
    assert not callbacks.overriding("on_epoch_end")


def test_mistakes_in_a_callback_are_named():
    class Mistyped(jaxtrain.Callback):
        def on_epoch_ends(self, run): ...

    class Forgetful(jaxtrain.Callback):
        on_gpu = False  # no method, and so no mistake

        def edit_examples(self, split, training, examples): ...

    toys.write_data()
    mistakes = {
        Mistyped: "mean 'on_epoch_end'",
        Forgetful: "returned nothing",
        toys.Crash: "'step'",
    }
    for callback, message in mistakes.items():
        with pytest.raises(jaxtrain.UsageError, match=message):
            jaxtrain.train(toys.config(), "run", callbacks=[callback])
