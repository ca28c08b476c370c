"""The memory, what is fitted to it, and the metrics."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.config.tasks import create_task
from jaxtrain.systems.subspaces import metrics
from jaxtrain.systems.subspaces.memory import EMPTY, Memory
from jaxtrain.systems.subspaces.minterms import fit

A, B, C = [True, False], [False, True], [True, True]


def store(memory, step, steps_per_epoch, size):
    rows = np.full((size, 1), step, np.float32)
    memory.store(step, steps_per_epoch, np.ones((size, 1), bool), rows, rows)


def test_it_holds_the_last_epoch_also_when_the_batch_size_changes():
    memory = Memory(7, labels=1, dim=1)
    for step in range(5):
        store(memory, step, steps_per_epoch=3, size=2)
    assert memory.steps[...].tolist() == [3, 3, 4, 4, 2, 2, EMPTY]
    assert memory.embeddings[...][:6, 0].tolist() == [3, 3, 4, 4, 2, 2]
    store(memory, 5, steps_per_epoch=1, size=4)
    assert memory.steps[...].tolist() == [5] * 4 + [EMPTY] * 3


def test_a_training_batch_is_scored_by_the_minterms_of_its_own_time():
    task = create_task(
        jaxtrain.load_config("configs/subspaces.py", {"train_metrics_every": 2}).to_dict()
    )
    x, y, z = np.eye(3, dtype=np.float32)
    internals = {
        "memory.steps": np.array([0, 0, 1, 1, 2, 2, EMPTY]),
        "memory.labels": np.array([A, B, A, B, C, C, [False, False]]),
        "memory.embeddings": np.array([x, y, x, y, z, z, x]),
        # Step 1 is the one that is due. Its A would be taken for C, had that been fitted by then.
        "memory.evaluated": np.array([0 * x, 0 * x, x + 2 * z, x, 0 * x, 0 * x, 0 * x]),
        "fitted.support": np.zeros((4, 1, 3)),
    }
    new = task.settle(internals)
    assert new["fitted.labels"][new["fitted.is_fitted"]].tolist() == [B, A, C]
    assert np.abs(new["fitted.support"][:, 0]).tolist() == np.array([y, x, z, 0 * x]).tolist()
    assert new["fitted.training_scores"].tolist() == [2, 50, 50]
    assert task.settle(internals | {"memory.steps": np.full(7, EMPTY)}) == {}


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_spare_room_changes_nothing_and_a_far_row_gets_even_odds(kernel):
    rng = np.random.default_rng(0)
    labels = np.array([A, B] * 20)
    rows = (labels + 0.1 * rng.normal(size=(40, 2))).astype(np.float32)
    minterms = fit(rows, labels, kernel, support_size=8, room=11)
    queries = np.array([A, B, [0, 0] if kernel == "linear" else [99, 99]], np.float32)
    truth = np.array([A, B, [False, False]])
    classify = jax.jit(lambda m: m.classify(m.scores(queries, kernel), truth))
    found = jax.device_get(classify(minterms))
    np.testing.assert_allclose(found["probabilities"], [A, B, [0.5, 0.5]], atol=0.05)
    assert metrics.minterm_metrics(found) == {"accuracy": 100, "auprc": 100, "unseen": 1}


def test_the_kernel_means_leave_out_a_row_with_itself():
    rows, labels = np.array([[1.0, 0], [1, 1], [0, 1]]), np.array([A, A, B])
    means = metrics.kernel_means(rows, labels, "linear")
    assert means == pytest.approx({"kernel_within": 0.5, "kernel_between": 0.25})


def test_a_bag_that_lacks_a_minterm_gives_it_no_probability():
    minterms = fit(np.eye(2), np.array([A, C]), "linear", support_size=1, room=3)
    scores = np.array([[0.1, 0.3, 0]], np.float32)
    found = jax.jit(minterms.probabilities_of)(np.array([[False, False], B, A, C]), scores)
    np.testing.assert_allclose(found, [[0, 0, 0.25, 0.75]], rtol=1e-6)


def test_minterms_are_refitted_once_for_a_step():
    def runner(step, embeddings):
        rows = {"embedding": embeddings, "label": np.array([A, B])}
        return SimpleNamespace(step=step, collect=lambda *_: rows)

    config = jaxtrain.load_config("configs/subspaces.py", {"refit_from": "digits"})
    task, clean, noisy = create_task(config.to_dict()), np.eye(2), np.ones((2, 2))
    first = task.minterms(runner(1, clean))
    assert task.minterms(runner(1, noisy)) is first
    assert not np.allclose(task.minterms(runner(2, noisy)).support, first.support)


def test_bags_predict_the_likeliest_of_the_training_splits_minterms():
    config = jaxtrain.load_config("configs/subspaces.py", {"bags": 2, "bag": 2})
    task = create_task(config.to_dict())
    table = np.unique(task.examples("train", training=False).labels, axis=0)
    chances = np.zeros((3, len(table)))
    chances[:, 2], chances[:, 5] = [0.6, 0.4, 0.6], [0.4, 0.6, 0.4]
    averaged = {"minterm_probabilities": chances, "scores": chances @ table}
    elsewhere = config.to_dict() | {"data": {"source": "gone"}}
    stored = create_task(elsewhere, task.describe())
    rows, scores = stored.conclude(averaged | {"real_target": table[[2, 5, 7]]})
    np.testing.assert_array_equal(rows["fake_target"], table[[2, 5, 2]])
    assert (scores["accuracy"], scores["unseen"]) == (100, 1)
