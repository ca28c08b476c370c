import numpy as np
import pytest

from jaxtrain.training.evaluation import Evaluator
from jaxtrain.training.runner import LoadedModel
from tests import tiny


class First:
    def __init__(self, examples, count):
        self.load, self.count = examples.load, count

    def __len__(self):
        return self.count


@pytest.mark.parametrize(
    ("devices", "batch_size", "count"), [(1, 50, 355), (4, 7, 355), (3, 1000, 355), (4, 16, 3)]
)
def test_each_example_counts_once(devices, batch_size, count):
    program = tiny.program(tiny.config(eval_batch_size=batch_size, batch_size=12), devices)
    state, examples = program.init(), program.task.examples("val", training=False)
    evaluator = Evaluator(program.model)
    model = LoadedModel(evaluator, state.params, state.buffers, step=0)
    scores = model.score(First(examples, count))

    loaded = [examples.load(index, None) for index in range(count)]
    images, labels = (np.stack([e[name] for e in loaded]) for name in ("image", "label"))
    p = {path: np.float64(array) for path, array in state.params.items()}
    x = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    logits = np.tanh(x.reshape(count, -1) @ p["fc1.kernel"] / np.sqrt(1 + 1e-5)) @ p["fc2.kernel"]
    loss = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(count), labels]
    assert scores["count"] == count
    assert scores["accuracy"] == pytest.approx(100 * np.mean(logits.argmax(1) == labels))
    assert scores["loss"] == pytest.approx(loss.mean(), rel=1e-5)
