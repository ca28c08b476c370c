"""A user's task over named arrays, and callbacks. They are small enough to compile at once."""

import os
import signal

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxtrain

SHAPE = (2, 4, 6)


def write_data(path="pairs.npz", count=24, **more):
    """Later samples are brighter, so that each fold has other statistics."""
    rng = np.random.default_rng(0)
    source = rng.normal(4, 3, (count, *SHAPE)) + np.arange(count).reshape(-1, 1, 1, 1)
    arrays = {"source": source, "target": 100 - 2 * source} | more
    np.savez(path, **arrays)
    return arrays


class Gain(nnx.Module):
    def __init__(self, rngs):
        self.gain = nnx.Param(rngs.params.normal(()))


class Mirror(jaxtrain.ArrayTask):
    """Once normalised, the target is minus the source."""

    def build(self, rngs):
        return Gain(rngs)

    def updates(self, model, length):
        def loss(model, batch, key):
            return self.evaluate(model, batch)["loss"].mean(), {}

        group = jaxtrain.ParamGroup("all", optax.sgd, optax.constant_schedule(0.1))
        return [jaxtrain.Update("model", loss, [group])]

    def evaluate(self, model, batch):
        fake = model.gain[...] * batch["source"]
        loss = jnp.square(fake - batch["target"]).reshape(len(fake), -1).mean(axis=1)
        arrays = {"real_source": batch["source"], "real_target": batch["target"]}
        return arrays | {
            "fake_target": fake,
            "loss": loss,
            "close": loss < 0.5,
            "gain": model.gain[...],
        }


class Boosted(Mirror):
    def updates(self, model, length):
        def loss(model, batch, key):
            return jnp.dot(batch["weight"], self.evaluate(model, batch)["loss"]), {}

        group = jaxtrain.ParamGroup("all", optax.sgd, optax.constant_schedule(0.3))
        return [jaxtrain.Update("model", loss, [group])]

    def hardness(self, model, batch):
        return {"hardness": jnp.tanh(self.evaluate(model, batch)["loss"]) / 2}


class Points:
    def __len__(self):
        return 11

    def load(self, index, rng):
        return {"source": np.float32([index]), "target": np.float32([0])}


class Line(jaxtrain.Task):
    """Nothing but what every task has."""

    build, updates = Mirror.build, Mirror.updates

    def examples(self, split, *, training):
        return Points()

    def evaluate(self, model, batch):
        x = batch["source"][:, 0]
        return {"loss": jnp.square(model.gain[...] * x / 10), "position": x}


def config(data=(), **settings):
    quiet = {"tensorboard": False, "figure_every": 0, "log_every": 1}
    data = {"source": "pairs.npz", "norm": "standard"} | dict(data)
    length = {"batch_size": 4, "epochs": 2}
    return {"task": "tests.ensembles.toys:Mirror", "data": data} | quiet | length | settings


class CrashError(Exception):
    pass


class Crash(jaxtrain.Callback):
    def __init__(self, step):
        self.step = step

    def on_batch_end(self, step, metrics):
        if step == self.step:
            raise CrashError


class Killer(jaxtrain.Callback):
    """kill -9 at the moment FOLD/STEP in the variable KILL_AT."""

    def on_run_start(self, run):
        self.fold = run.task.settings.fold

    def on_batch_end(self, step, metrics):
        if os.environ.get("KILL_AT") == f"{self.fold}/{step}":
            os.kill(os.getpid(), signal.SIGKILL)


class Doubler(jaxtrain.Callback):
    def edit_predictions(self, split, step, predictions):
        return predictions | {"doubled": 2 * predictions["fake_target"], "factor": 2}
